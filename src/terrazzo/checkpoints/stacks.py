"""Other layouts of a stack of experts: transposed FP8, and a Linear layer for each expert."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from terrazzo.checkpoints.encodings import Encoding
from terrazzo.checkpoints.tensors import Array
from terrazzo.checkpoints.values import Value
from terrazzo.checkpoints.weights import Weight
from terrazzo.ops import QuantizedTensor


@dataclass(frozen=True)
class TransposedFp8(Weight):
    """A stack whose codes and block scales are stored as [E, K, N], as Qwen3-VL publishes them."""

    is_transposed: bool = True

    @staticmethod
    def can_read(weight: Weight) -> bool:
        parts = weight.first.parts.values()
        return weight.first.tensor.dtype == "F8_E4M3" and all(len(part.shape) == 3 for part in parts)

    @property
    def encoding(self) -> Encoding | None:
        return self._upright().encoding

    def with_data(self, arrays: Mapping[str, Array]) -> Weight:
        return replace(self, members=((self.first.with_data(arrays),),))

    def matrix(self, index: int) -> Sequence[Value]:
        arrays = {part.name: part.read().T for part in self.first.member(index).parts.values()}
        return [self._upright().member(index).with_data(arrays)]

    def stored(self, content: Array | QuantizedTensor) -> dict[str, Array]:
        arrays = Weight(((self._upright(),),), is_interleaved=self.is_interleaved).stored(content)
        return {name: np.ascontiguousarray(array.swapaxes(1, 2)) for name, array in arrays.items()}

    def _upright(self) -> Value:
        """Describe the stack as [E, N, K]. The result's tensors give only a layout, and cannot be read."""
        value = self.first
        assert value.encoding is not None
        parts = {role: replace(part, shape=_swapped(part.shape)) for role, part in value.parts.items()}
        encoding = replace(value.encoding, block=value.encoding.block[::-1])
        return Value(value.name, _swapped(value.shape), encoding, parts)


@dataclass(frozen=True, kw_only=True)
class SplitStack(Weight):
    """A stack of floats, seen as a Linear layer for each projection of each expert."""

    stack: Weight

    @classmethod
    def of(cls, stack: Weight) -> "SplitStack":
        """Split `gate_up_proj` into `0.gate_proj.weight`, `0.up_proj.weight`, `1.gate_proj.weight`..."""
        path, _, name = stack.first.name.rpartition(".")
        names = name.removesuffix("_proj").split("_")
        experts, rows, columns = stack.shape
        shape, tensor = (rows // len(names), columns), stack.first.tensor
        piece = replace(tensor, shape=shape, nbytes=tensor.nbytes // (experts * len(names)))
        members = tuple(
            tuple(
                Value(f"{path}.{expert}.{each}_proj.weight", shape, None, {"codes": piece}) for each in names
            )
            for expert in range(experts)
        )
        return cls(members, is_listed=True, stack=stack)

    def matrix(self, index: int) -> Sequence[Value]:
        (whole,), rows = self.stack.matrix(index), self.first.shape[0]
        return [
            replace(value, parts={"codes": whole.tensor.rows(place * rows, (place + 1) * rows)})
            for place, value in enumerate(self.members[index])
        ]


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], shape[2], shape[1]
