"""Grouped-query attention over a paged KV cache."""

from terrazzo.formats.dtypes import float8_e4m3fn
from terrazzo.host.tensors import as_dtype
from terrazzo.models.batch import Batch, Need, PagedCache
from terrazzo.models.config import Config, Unsupported
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.rope import Rope, head_rope, rope_settings
from terrazzo.models.weights import Heads, Tensor, Weights, project, view
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH
from terrazzo.ops.attn.gqa.operator import varlen_attention
from terrazzo.ops.rowwise.pointwise import multiply_add
from terrazzo.ops.rowwise.rotary import rotate_and_store

_LAYER_TYPES = "full_attention", "sliding_attention"
_UNSCALED = 1.0, 1.0


def head_width(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def layer_window(config: Config, index: int, is_sliding: bool) -> int | None:
    """Return a layer's sliding window, if it has one. `layer_types`, if set, overrides `is_sliding`."""
    if "layer_types" in config:
        is_sliding = config.per_layer("layer_types", _LAYER_TYPES, [])[index] == "sliding_attention"
    return config.size("sliding_window") if is_sliding else None


class Attention:
    """One layer's GQA, with RoPE. `window` and `scale` are those of `tz.ops.varlen_attention`.

    Args:
        bias: Whether q, k and v have biases.
        qk_norm: The norm on each head of q and k.
        rope: By default the config's.
        partial_rope: Whether the config's `partial_rotary_factor` may leave part of a head unrotated.
        sinks: Whether there is a tensor `sinks`.
        gated: Whether each head of `q_proj` is a query and then a gate, whose sigmoid weighs the result.
    """

    can_split = True

    def __init__(
        self,
        config: Config,
        weights: Weights,
        *,
        bias: bool = False,
        output_bias: bool = False,
        qk_norm: type[RMSNorm] | None = None,
        rope: Rope | None = None,
        partial_rope: bool = False,
        window: int | None = None,
        scale: float | None = None,
        sinks: bool = False,
        gated: bool = False,
    ) -> None:
        hidden, H, D = config.size("hidden_size"), config.size("num_attention_heads"), head_width(config)
        kv_heads = config.size("num_key_value_heads", H)
        config.check(H % kv_heads == 0, "num_key_value_heads", f"divide the {H} query heads")
        if D > MAX_WIDTH:
            raise Unsupported(f"{config.source}: heads are {D} wide; at most {MAX_WIDTH} is supported")
        self.width, self.query_width = D, 2 * D if gated else D
        self.window, self.scale = window, scale

        by_head = {"q_proj": self.query_width} | ({"sinks": 1} if sinks else {})
        if self.can_split:
            weights = weights.split(Heads(H, by_head, {"o_proj": D}, kv_heads, {"k_proj": D, "v_proj": D}))
        sizes = {"q_proj": H * self.query_width, "k_proj": kv_heads * D, "v_proj": kv_heads * D}
        self.qkv = [weights.linear(name, N, hidden, bias=bias) for name, N in sizes.items()]
        self.output = weights.linear("o_proj", hidden, H * D, bias=output_bias)
        self.sinks = weights.tensor("sinks", H) if sinks else None
        eps = config.number("rms_norm_eps")
        self.norms = [qk_norm(weights / name, D, eps) for name in ("q_norm", "k_norm") if qk_norm]

        row = self.qkv[1].out_features // D, D
        self.keys, self.values = (
            PagedCache(name, row, weights.dtype, window, may_be_fp8=True, may_be_half=True)
            for name in ("keys", "values")
        )
        self.kv_scales = weights.kv_scales()
        self.rope = rope or head_rope(rope_settings(config), D, is_partial=partial_rope)
        self.needs: tuple[Need, ...] = self.keys, self.values, self.rope
        self.query_rope: Rope | None = None  # if it differs from the keys'

    def heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return q, k and v before RoPE, and any gate, each [T, heads, D]."""
        (q, k, v), T, D = project(self.qkv, x), x.shape[0], self.width
        q, k, v, gate = view(q, T, -1, self.query_width), view(k, T, -1, D), view(v, T, -1, D), None
        if self.query_width > D:
            q, gate = q[:, :, :D], q[:, :, D:]
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        return q, k, v, gate

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v, gate = self.heads(x)
        (keys, table, slots), values = batch.pages(self.keys), batch.pools[self.values]
        q_angles = self.query_rope and batch.angles(self.query_rope)
        is_scaled = self.kv_scales != _UNSCALED and as_dtype(keys.dtype, "keys") is float8_e4m3fn
        scales, angles = self.kv_scales if is_scaled else _UNSCALED, batch.angles(self.rope)
        q = rotate_and_store((q, k, v), (keys, values), angles, slots, q_angles=q_angles, scales=scales)
        cache = keys, values, batch.query_indptr, batch.lengths, table
        mixed = varlen_attention(
            q,
            *cache,
            window=self.window,
            sinks=self.sinks,
            scale=self.scale,
            k_scale=scales[0],
            v_scale=scales[1],
        )
        if gate is not None:
            mixed = multiply_add(mixed, gate=gate)
        return self.output(view(mixed, x.shape[0], -1))
