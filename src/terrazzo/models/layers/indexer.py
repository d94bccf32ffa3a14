"""The indexer of DeepSeek's sparse attention, which picks the keys that each token attends to."""

from weakref import WeakKeyDictionary

from terrazzo.formats.dtypes import float32
from terrazzo.models.batch import Batch, Need, PagedCache
from terrazzo.models.config import Config
from terrazzo.models.rope import head_rope, rope_settings
from terrazzo.models.weights import Tensor, Weights, view
from terrazzo.ops.attn.indexer.operator import MAX_WIDTH, top_k_rows
from terrazzo.ops.rowwise.layer_norm import layer_norm
from terrazzo.ops.rowwise.rotary import rotate_and_store

_NORM_EPS = 1e-6


class Indexer:
    """Scores all earlier tokens with a few small heads on one key, and keeps the best `index_topk`.

    Its cache has the page table of the attention's, so the rows that it gives are those of both. Under tensor
    parallelism every rank has all its heads.

    Attributes:
        followers: How many later layers reuse its choice, each through a `SharedIndexer`.
        chosen: That choice in each running step, until the last of them has read it.
    """

    def __init__(self, config: Config, weights: Weights, *, interleaved: bool) -> None:
        hidden, rotated = config.size("hidden_size"), config.size("qk_rope_head_dim")
        H, D = config.size("index_n_heads"), config.size("index_head_dim")
        config.check(rotated <= D, "index_head_dim", f"be at least qk_rope_head_dim, {rotated}")
        config.limit("index_head_dim", MAX_WIDTH)
        self.query = weights.linear("wq_b", H * D, config.size("q_lora_rank"))
        self.key, self.head_weights = (
            weights.linear("wk", D, hidden),
            weights.linear("weights_proj", H, hidden),
        )
        self.norm = weights.tensor("k_norm.weight", D), weights.tensor("k_norm.bias", D)
        self.width, self.k, self.interleaved = D, config.size("index_topk"), interleaved
        self.keys = PagedCache("index_keys", (1, D), weights.dtype, may_be_fp8=True)
        self.rope = head_rope(rope_settings(config), rotated)
        self.needs: tuple[Need, ...] = self.keys, self.rope
        self.followers, self.chosen = 0, WeakKeyDictionary[Batch, Tensor]()

    def __call__(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Tensor:
        """Cache the tokens' keys, and return the rows that each token picks, [T, k], padded with -1."""
        q = view(self.query(query_latent), x.shape[0], -1, self.width)
        k = layer_norm(self.key(x), *self.norm, _NORM_EPS)[:, None]
        pool, table, slots = batch.pages(self.keys)
        q = rotate_and_store((q, k), (pool,), batch.angles(self.rope), slots, interleaved=self.interleaved)
        # The scores' constant factors are left out, since they do not change the order.
        weights = self.head_weights(x, float32)
        rows = top_k_rows(q, pool[:, :, 0], weights, table, batch.sequence_ids, batch.indices, self.k)
        if self.followers:
            self.chosen[batch] = rows
        return rows


class SharedIndexer:
    """Stands for an earlier layer's indexer, and gives the rows which that one picked in this step."""

    needs: tuple[Need, ...] = ()

    def __init__(self, leader: Indexer) -> None:
        leader.followers += 1
        self.leader, self.number = leader, leader.followers

    def __call__(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Tensor:
        is_last = self.number == self.leader.followers
        return self.leader.chosen.pop(batch) if is_last else self.leader.chosen[batch]
