"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5, which differ only in their projections."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from terrazzo.formats.dtypes import float32
from terrazzo.models.batch import Batch, StateCache
from terrazzo.models.config import Config
from terrazzo.models.layers.mlp import check_silu
from terrazzo.models.layers.norm import RMSNorm
from terrazzo.models.weights import Heads, Tensor, Weights, project, view
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH
from terrazzo.ops.recurrent.conv import MAX_TAPS, short_conv
from terrazzo.ops.recurrent.delta_rule import gated_delta_rule
from terrazzo.ops.rowwise.activations import silu_mul


class GatedDeltaNet(ABC):
    """A short convolution of q, k and v, the gated delta rule, and a norm that the SiLU of z gates.

    Attributes:
        group: The value heads of each key head.
        widths: The features of q, of k and of v for each key head. The convolution's channels are those of
            q for all heads, then of k, then of v.
    """

    def __init__(self, config: Config, weights: Weights) -> None:
        hidden, W = config.size("hidden_size"), config.size("linear_conv_kernel_dim")
        key_heads, H = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
        Dk, Dv = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
        config.check(H % key_heads == 0, "linear_num_key_heads", f"divide the {H} value heads")
        check_silu(config)
        config.choice("output_gate_type", ["silu", "swish"], "silu")
        config.limit("linear_key_head_dim", MAX_WIDTH)
        config.limit("linear_conv_kernel_dim", MAX_TAPS)
        self.group = H // key_heads
        self.widths = Dk, Dk, self.group * Dv

        projections = self.projection_rows()
        rows: dict[str, int | tuple[int, ...]] = {**projections, "conv1d": self.widths}
        rows |= {"A_log": self.group, "dt_bias": self.group}
        weights = weights.split(Heads(key_heads, rows, {"out_proj": self.group * Dv}))
        self.inputs = [
            weights.linear(name, key_heads * sum(sections), hidden) for name, sections in projections.items()
        ]
        self.taps = weights.tensor("conv1d.weight", key_heads * sum(self.widths), 1, W)[:, 0]
        self.rates = weights.tensor("A_log", H), weights.tensor("dt_bias", H)
        self.norm = RMSNorm(weights / "norm", Dv, config.number("rms_norm_eps"))
        self.output = weights.linear("out_proj", hidden, H * Dv)

        self.key_heads = self.rates[0].shape[0] // self.group  # this rank's
        # W - 1 rows would do, but transformers' cache has W.
        self.conv_state = StateCache("conv", (W, self.taps.shape[0]), weights.dtype)
        self.state = StateCache("recurrent", (self.key_heads * self.group, Dk, Dv), float32)
        self.needs = self.conv_state, self.state

    @abstractmethod
    def projection_rows(self) -> dict[str, tuple[int, ...]]:
        """Name the layers of `inputs`, each with the rows of one key head in each of its sections."""

    @abstractmethod
    def features(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        """Return q, k and v after the convolution, z, a and b, each with the tokens on its first axis."""

    def convolve(self, x: Tensor, batch: Batch, channels: slice) -> Tensor:
        state = batch.pools[self.conv_state][:, :, channels]
        return short_conv(x, self.taps[channels], state, batch.state_slots, batch.query_indptr, batch.lengths)

    def sections(self) -> list[slice]:
        """Return the convolution's channels of q, of k and of v."""
        keys = self.key_heads * self.widths[0]
        return [slice(keys), slice(keys, 2 * keys), slice(2 * keys, None)]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (q, k, v, z, a, b), T, (_, Dk, Dv) = self.features(x, batch), x.shape[0], self.state.shape
        qkv = view(q, T, -1, Dk), view(k, T, -1, Dk), view(v, T, -1, Dv)
        sequences = batch.state_slots, batch.query_indptr, batch.lengths
        mixed = gated_delta_rule(*qkv, a, b, *self.rates, batch.pools[self.state], *sequences)
        return self.output(view(silu_mul(z, view(self.norm(mixed), *z.shape)), T, -1))


class InterleavedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's: one projection has q, k, v and z for each key head in turn, and another b and a."""

    def projection_rows(self) -> dict[str, tuple[int, ...]]:
        return {"in_proj_qkvz": (sum(self.widths) + self.widths[2],), "in_proj_ba": (2 * self.group,)}

    def features(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        qkvz, ba = (view(each, x.shape[0], self.key_heads, -1) for each in project(self.inputs, x))
        qkv, start = [], 0
        for width, channels in zip(self.widths, self.sections(), strict=True):
            qkv.append(self.convolve(qkvz[:, :, start : start + width], batch, channels))
            start += width
        return *qkv, qkvz[:, :, start:], ba[:, :, self.group :], ba[:, :, : self.group]


class SplitDeltaNet(GatedDeltaNet):
    """Qwen3.5's: one projection has the convolution's channels, and z, a and b have one each."""

    def projection_rows(self) -> dict[str, tuple[int, ...]]:
        gates = dict.fromkeys(("in_proj_a", "in_proj_b"), (self.group,))
        return {"in_proj_qkv": self.widths, "in_proj_z": self.widths[2:], **gates}

    def features(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        # Checkpoints quantise the first two but not the gates, and only matrices of one format fuse.
        (qkv, z), (a, b) = project(self.inputs[:2], x), project(self.inputs[2:], x)
        qkv = self.convolve(qkv, batch, slice(None))
        return *(qkv[:, channels] for channels in self.sections()), z, a, b
