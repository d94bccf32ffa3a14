"""DeepSeek's multi-head latent attention (MLA), over all earlier tokens or over an indexer's choice."""

from terrazzo.models.batch import Batch, PagedCache
from terrazzo.models.config import Config
from terrazzo.models.layers.headwise import HeadwiseLinear
from terrazzo.models.layers.indexer import Indexer, SharedIndexer
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.rope import head_rope, rope_settings, yarn_magnitude
from terrazzo.models.weights import Heads, Tensor, Weights, project, view
from terrazzo.ops.attn.mla.kv_cache import VALUE_WIDTH, WIDTHS
from terrazzo.ops.attn.mla.operator import sparse_mla, varlen_mla
from terrazzo.ops.rowwise.rotary import rotate_and_store

# transformers gives the norms of the latents this, whatever `rms_norm_eps` is.
_NORM_EPS = 1e-6


class LatentAttention:
    """One layer's MLA. A token's row in the cache is its latent, and then its rotated key.

    Expanding the cache to keys and values would cost a GEMM for every past token. Instead the up-projection
    is absorbed: its key half multiplies the query, its value half the result, and all heads share the cache.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        *,
        interleaved: bool = True,
        indexer: Indexer | SharedIndexer | None = None,
    ) -> None:
        hidden, H, latent = map(config.size, ("hidden_size", "num_attention_heads", "kv_lora_rank"))
        plain, rotated, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        config.limit("kv_lora_rank", VALUE_WIDTH)
        config.limit("qk_rope_head_dim", WIDTHS[-1] - latent)
        bias, key = config.flag("attention_bias"), plain + rotated
        rows = {"q_proj": key, "q_b_proj": key, "kv_b_proj": plain + value}
        weights = weights.split(Heads(H, rows, {"o_proj": value}))

        self.query_up = None
        if "q_lora_rank" in config:
            rank = config.size("q_lora_rank")
            query = weights.linear("q_a_proj", rank, hidden, bias=bias)
            self.query_norm = RMSNorm(weights / "q_a_layernorm", rank, _NORM_EPS)
            self.query_up = weights.linear("q_b_proj", H * key, rank)
        else:
            query = weights.linear("q_proj", H * key, hidden)
        self.down = query, weights.linear("kv_a_proj_with_mqa", latent + rotated, hidden, bias=bias)
        self.latent_norm = RMSNorm(weights / "kv_a_layernorm", latent, _NORM_EPS)
        up = weights.matrix("kv_b_proj", H * (plain + value), latent)
        self.heads = up.shape[0] // (plain + value)
        self.to_latent = HeadwiseLinear(weights, up, self.heads, slice(plain), transposed=True)
        self.to_values = HeadwiseLinear(weights, up, self.heads, slice(plain, None))
        self.output = weights.linear("o_proj", hidden, H * value, bias=bias)

        self.widths, self.interleaved, self.indexer = (plain, latent), interleaved, indexer
        settings = rope_settings(config)
        self.rope, self.scale = head_rope(settings, rotated), key**-0.5 * _yarn_gain(settings) ** 2
        self.latents = PagedCache("latents", (1, latent + rotated), weights.dtype, may_be_fp8=True)
        self.needs = tuple(dict.fromkeys((self.latents, self.rope, *(indexer.needs if indexer else ()))))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        T, (plain, latent) = x.shape[0], self.widths
        q, kv = project(self.down, x)
        rows = None
        if self.query_up:
            query_latent = self.query_norm(q)
            q = self.query_up(query_latent)
            rows = self.indexer(x, query_latent, batch) if self.indexer else None
        q, (pool, table, slots) = view(q, T, self.heads, -1), batch.pages(self.latents)
        q = rotate_and_store(
            (q[:, :, plain:], kv[:, None, latent:], self.latent_norm(kv[:, :latent])[:, None]),
            (pool[..., latent:], pool[..., :latent]),
            batch.angles(self.rope),
            slots,
            interleaved=self.interleaved,
            prefix=self.to_latent(q[:, :, :plain]),
        )
        if rows is None:
            places = table, batch.sequence_ids, batch.indices
            mixed = varlen_mla(q, pool[:, :, 0], *places, scale=self.scale, value_width=latent)
        else:
            mixed = sparse_mla(q, pool[:, :, 0], rows, scale=self.scale, value_width=latent)
        return self.output(view(self.to_values(mixed), T, -1))


def _yarn_gain(settings: Config) -> float:
    """What a stretched context multiplies all the features of q and of k by, rotated or not."""
    strength = settings.number("mscale_all_dim", 0, is_positive=False)
    is_stretched = settings.settings["rope_type"] not in (None, "default")
    return yarn_magnitude(settings.number("factor"), strength) if strength and is_stretched else 1.0
