"""Grouped-query attention over a paged KV cache."""

from terrazzo.models.batch import Batch, PagedCache
from terrazzo.models.config import Config
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.rope import Rope, read_rope, rope_settings
from terrazzo.models.weights import Heads, Tensor, Weights, project, view
from terrazzo.ops.attn.gqa.operator import varlen_attention
from terrazzo.ops.rowwise.rotary import rotate_and_store


def head_width(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


class Attention:
    """One layer's GQA, with RoPE, and perhaps a norm on each head of q and k or a sliding window."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        *,
        bias: bool = False,
        output_bias: bool = False,
        qk_norm: type[RMSNorm] | None = None,
        rope: Rope | None = None,
        window: int | None = None,
        scale: float | None = None,
    ) -> None:
        hidden, H, D = config.size("hidden_size"), config.size("num_attention_heads"), head_width(config)
        kv_heads = config.size("num_key_value_heads", H)
        config.check(H % kv_heads == 0, "num_key_value_heads", f"divide the {H} query heads")
        weights = weights.split(Heads(H, {"q_proj": D}, {"o_proj": D}, kv_heads, {"k_proj": D, "v_proj": D}))
        heads = {"q_proj": H, "k_proj": kv_heads, "v_proj": kv_heads}
        self.qkv = [weights.linear(name, count * D, hidden, bias=bias) for name, count in heads.items()]
        self.output = weights.linear("o_proj", hidden, H * D, bias=output_bias)
        eps = config.number("rms_norm_eps")
        self.norms = qk_norm and [qk_norm(weights / name, D, eps) for name in ("q_norm", "k_norm")]
        self.width, self.window, self.scale = D, window, scale

        row = self.qkv[1].out_features // D, D
        self.keys, self.values = (
            PagedCache(name, row, weights.dtype, window, may_be_fp8=True) for name in ("keys", "values")
        )
        self.rope = rope or read_rope(rope_settings(config), D)
        self.needs = self.keys, self.values, self.rope

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (view(each, x.shape[0], -1, self.width) for each in project(self.qkv, x))
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        (keys, table, slots), values = batch.pages(self.keys), batch.pools[self.values]
        q = rotate_and_store((q, k, v), (keys, values), batch.angles(self.rope), slots)
        mixed = varlen_attention(
            q, keys, values, batch.query_indptr, batch.lengths, table, window=self.window, scale=self.scale
        )
        return self.output(view(mixed, x.shape[0], -1))
