"""DeepSeek-V4's attention: over a sliding window, and over rows that each summarise a group of tokens.

All heads share one row a token, which is both key and value. Every cache is paged, the tokens of an
unfinished group included, so a step may end anywhere and no sequence has a state of its own.
"""

from dataclasses import replace

from terrazzo.formats.dtypes import float32
from terrazzo.models.batch import Batch, Need, PagedCache
from terrazzo.models.config import Config
from terrazzo.models.layers.headwise import HeadwiseLinear
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.rope import Rope
from terrazzo.models.weights import Heads, Tensor, Weights, project, view
from terrazzo.ops.attn.compressed.pooling import pool_groups
from terrazzo.ops.attn.compressed.rotary import rotate_trailing, store_rotated
from terrazzo.ops.attn.gqa.operator import store_kv
from terrazzo.ops.attn.indexer.operator import MAX_WIDTH, top_k_rows
from terrazzo.ops.attn.mla.kv_cache import VALUE_WIDTH
from terrazzo.ops.attn.mla.operator import varlen_mla


class RotatedRows:
    """A cache whose rows go through `kv_norm` and RoPE as they are written."""

    def __init__(self, config: Config, weights: Weights, cache: PagedCache, rope: Rope) -> None:
        self.gains, self.eps = weights.tensor("kv_norm.weight", *cache.shape), config.number("rms_norm_eps")
        self.cache, self.rope = cache, rope

    def write(self, rows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Store the batch's rows, and return the pool and its page table."""
        pool, table, slots = batch.pages(self.cache)
        store_rotated(pool, rows, slots, self.gains, batch.angles(self.rope), eps=self.eps)
        return pool, table


class Compressor:
    """Keeps a row of `width` for each `ratio` tokens. With `overlap`, it also draws on the `ratio` before."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        name: str,
        width: int,
        rope: Rope,
        ratio: int,
        *,
        overlap: bool,
    ) -> None:
        groups, hidden, self.overlap = 1 + overlap, config.size("hidden_size"), overlap
        self.pending = {
            PagedCache(f"{name}_{part}", (groups * width,), float32, window=groups * ratio): weights.linear(
                f"{part}_proj", groups * width, hidden
            )
            for part in ("kv", "gate")
        }
        self.bias = weights.tensor("position_bias", ratio, groups * width)
        cache = PagedCache(name, (width,), weights.dtype, ratio=ratio, may_be_fp8=True)
        # A group's last token writes its row, which has the position of its first.
        self.rows = RotatedRows(config, weights, cache, replace(rope, shift=1 - ratio))
        self.needs: list[Need] = [*self.pending, cache, self.rows.rope]

    def __call__(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Compress the groups that the batch completes, and return the pool of rows and its page table."""
        kv, gate = (batch.pages(cache) for cache in self.pending)
        for pages, layer in zip((kv, gate), self.pending.values(), strict=True):
            store_kv(pages.pool, layer(x, float32), pages.slots)
        tokens = kv.table, batch.sequence_ids, batch.indices
        return self.rows.write(
            pool_groups(kv.pool, gate.pool, self.bias, *tokens, overlap=self.overlap), batch
        )


class CompressedIndexer:
    """Picks the `index_topk` compressed rows that each token sees, by narrow keys of its own."""

    def __init__(self, config: Config, weights: Weights, rope: Rope, ratio: int) -> None:
        H, D, self.k = (config.size(key) for key in ("index_n_heads", "index_head_dim", "index_topk"))
        config.limit("index_head_dim", MAX_WIDTH)
        config.check(2 * rope.pairs <= D, "index_head_dim", f"hold the {2 * rope.pairs} features of RoPE")
        self.keys = Compressor(config, weights, "indexer", D, rope, ratio, overlap=True)
        self.query = weights.linear("q_b_proj", H * D, config.size("q_lora_rank"))
        self.head_weights = weights.linear("scorer.weights_proj", H, config.size("hidden_size"))
        self.width, self.rope, self.ratio = D, rope, ratio

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch) -> Tensor | None:
        """Return each token's rows of the pool, or None if no sequence has more than it may see."""
        keys, table = self.keys(x, batch)
        if batch.max_length // self.ratio <= self.k:
            return None
        q = view(self.query(latent), x.shape[0], -1, self.width)
        rotate_trailing(q, batch.angles(self.rope))
        weights, tokens = self.head_weights(x, float32), (table, batch.sequence_ids, batch.indices)
        return top_k_rows(q, keys, weights, *tokens, self.k, ratio=self.ratio)


class CompressedAttention:
    """One layer's attention. Without a `ratio` it sees only the window; `is_sparse` gives it an indexer."""

    def __init__(
        self, config: Config, weights: Weights, rope: Rope, ratio: int | None, *, is_sparse: bool
    ) -> None:
        hidden, H, D = (config.size(key) for key in ("hidden_size", "num_attention_heads", "head_dim"))
        q_rank, G, o_rank = (config.size(key) for key in ("q_lora_rank", "o_groups", "o_lora_rank"))
        config.limit("head_dim", VALUE_WIDTH)
        config.check(H % G == 0, "o_groups", f"divide the {H} heads")
        self.width, self.rope, self.ratio, self.eps = D, rope, ratio, config.number("rms_norm_eps")
        self.down = [weights.linear("q_a_proj", q_rank, hidden), weights.linear("kv_proj", D, hidden)]
        self.query_norm = RMSNorm(weights / "q_a_norm", q_rank, self.eps)

        rows = {"q_b_proj": H // G * D, "sinks": H // G, "o_a_proj": o_rank}
        own = weights.split(Heads(G, rows, {"o_b_proj": o_rank}))
        self.query, self.sinks = own.linear("q_b_proj", H * D, q_rank), own.tensor("sinks", H)
        self.groups = self.query.out_features // rows["q_b_proj"]
        self.grouped = HeadwiseLinear(own, own.matrix("o_a_proj", G * o_rank, H // G * D), self.groups)
        self.output = own.linear("o_b_proj", hidden, G * o_rank)

        cache = PagedCache("window", (D,), weights.dtype, config.size("sliding_window"), may_be_fp8=True)
        self.window = RotatedRows(config, weights, cache, rope)
        self.needs: list[Need] = [cache, rope]
        self.compressor = self.indexer = None
        if ratio is not None:
            weights = weights / "compressor"
            self.compressor = Compressor(config, weights, "compressor", D, rope, ratio, overlap=is_sparse)
            self.needs += self.compressor.needs
            if is_sparse:
                self.indexer = CompressedIndexer(config, weights / "indexer", rope, ratio)
                self.needs += self.indexer.keys.needs

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (latent, kv), T, angles = project(self.down, x), x.shape[0], batch.angles(self.rope)
        latent = self.query_norm(latent)
        q = view(self.query(latent), T, -1, self.width)
        rotate_trailing(q, angles, eps=self.eps)
        extra = {}
        if self.compressor:
            pool, table = self.compressor(x, batch)
            rows = self.indexer(x, latent, batch) if self.indexer else None
            seen = {"extra_table": table, "extra_ratio": self.ratio} if rows is None else {"extra_rows": rows}
            extra = {"extra_kv": pool, **seen}
        recent = *self.window.write(kv, batch), batch.sequence_ids, batch.indices
        mixed = varlen_mla(
            q, *recent, window=self.window.cache.window, sink=self.sinks, value_width=self.width, **extra
        )
        # The values are rotated keys, so this leaves each with its position relative to the query.
        rotate_trailing(mixed, angles, inverse=True)
        return self.output(view(self.grouped(view(mixed, T, self.groups, -1)), T, -1))
