"""Tensors as an operator's body sees them, and the checks on gradients and aliasing that operators share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product
from math import prod
from types import EllipsisType
from typing import Any, Self

from terrazzo.formats.dtypes import DType, bfloat16, float16, float32
from terrazzo.host.binder import TensorView
from terrazzo.host.regions import Region, check_distinct_elements
from terrazzo.host.tensors import Signature, adopt, as_dtype, count_change, like, region_of, signature_of

FLOATS = (float32, bfloat16, float16)


def surely(condition: object) -> bool:
    """Whether a comparison of sizes is known to hold.

    Under `torch.compile` a size may be symbolic, and branching on it would specialise the graph. A check that
    is written with this function is left until the operator runs.
    """
    return condition is True


def either(choices: Iterable[object]) -> str:
    """The choices as "a, b or c"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def wants_gradient(*tensors: Any) -> bool:
    """Whether PyTorch's autograd is on, and is watching any of the tensors, which may be in tuples."""
    for each in tensors:
        if getattr(each, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
        if isinstance(each, (tuple, list)) and wants_gradient(*each):
            return True
    return False


def refuse_gradient(tensor: Any, name: str) -> None:
    """Raise if the tensor requires a gradient, which would otherwise be lost silently."""
    if wants_gradient(tensor):
        raise ValueError(
            f"{name} requires a gradient, which this operator does not have; "
            f"use torch.no_grad() or {name}.detach()"
        )


class Operand(TensorView):
    """A tensor inside the body of a `tz.operator`: its metadata, without its values or its address.

    Pass it to kernels and programs as a tensor, and return it to give the caller a tensor.

    Attributes:
        name: The parameter that it came from, for error messages.
        shape: Its sizes, which may be symbolic under `torch.compile`.
        strides: Its strides, in elements.
        dtype: Its `tz.DType`.
        device: Its GPU, or None on the CPU.
        requires_grad: Whether PyTorch's autograd is on and is watching it.
    """

    # A fake operand stands for a tensor with no memory, while PyTorch traces an operator.
    is_fake = False

    def __init__(self, tensor: Any, name: str) -> None:
        adopted, self._library = adopt(tensor, name)
        self._describe(*self._library.read(adopted, name), adopted)
        self.name, self.given, self.requires_grad = name, tensor, wants_gradient(tensor)
        # For a view or a copy, the argument or the allocation that it was made from.
        self._base: Operand | None = None
        # For an allocation, the argument whose kind of tensor it takes, and what makes another like it.
        self.allocated_by: Operand | None = None
        self.allocate: Callable[[], Any] | None = None
        self.is_copy = self.is_exposed = False

    def _describe(self, signature: Signature, slots: tuple[int, ...], owner: Any) -> None:
        self.signature, self.slots, self.owner = signature, slots, owner
        self.dtype, self.device = signature.dtype, signature.device
        self.shape, self.strides = slots[1 : 1 + signature.ndim], slots[1 + signature.ndim :]

    def _view(self) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self), _base=self.base)
        return view

    @property
    def base(self) -> Operand:
        """The argument or the allocation that this is a view or a copy of, or else this operand."""
        return self._base or self

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def tensor(self) -> Any:
        """The PyTorch or NumPy tensor itself. A call whose body reads this never takes the fast path."""
        self.base.is_exposed = True
        is_whole = tuple(self.owner.shape) == self.shape
        return self.owner if is_whole else self._library.reshape(self.owner, self.shape, self.name)

    def check(self, *shape: int | str | EllipsisType, dtypes: Collection[DType] | None = FLOATS) -> Self:
        """Check the dtype and the shape, and return this operand.

        Args:
            *shape: A size for each axis. A string names an axis of any size, and a leading `...` stands for
                any number of axes.
            dtypes: The dtypes to accept: by default float32, bfloat16 and float16. None accepts any.

        Raises:
            TypeError: If the dtype is another.
            ValueError: If the shape is another.
        """
        if dtypes is not None and self.dtype not in dtypes:
            raise TypeError(f"the dtype of {self.name} is {self.dtype}; it should be {either(dtypes)}")
        is_open = bool(shape) and shape[0] is ...
        sizes = shape[is_open:]
        if is_open and self.ndim < len(sizes):
            axes = {1: "one axis", 2: "two axes"}.get(len(sizes), f"{len(sizes)} axes")
            raise ValueError(f"{self.name} has shape {self.shape}; it should have at least {axes}")
        pairs = zip(reversed(self.shape), reversed(sizes), strict=False)
        if (self.ndim != len(sizes) and not is_open) or any(
            not isinstance(wanted, str) and surely(size != wanted) for size, wanted in pairs
        ):
            text = ", ".join("..." if each is ... else str(each) for each in shape)
            raise ValueError(f"{self.name} has shape {self.shape}; it should be [{text}]")
        return self

    def empty(self, shape: Sequence[int], dtype: Any = None) -> Operand:
        """Allocate a row-major tensor of this operand's library and device, and by default its dtype."""
        dtype = self.dtype if dtype is None else as_dtype(dtype, "dtype")
        allocate = self._library.allocator(tuple(shape), dtype, self.device)
        result = Operand(allocate(), "the result")
        result.allocated_by, result.allocate = self.base.allocated_by or self.base, allocate
        return result

    def flatten(self, keep: int = 1) -> Self:
        """Merge all but the last `keep` axes into one. This is a view, or if there is none a copy."""
        if self.ndim == keep + 1:
            return self
        view, split = self._view(), self.check(..., *["size"] * keep, dtypes=None).ndim - keep
        shape = (prod(self.shape[:split]), *self.shape[split:])
        stride = 0 if self.is_fake else _merged_stride(self.shape[:split], self.strides[:split])
        if self.is_fake:
            view.shape = shape
        elif stride is None:
            copy = self._library.reshape(self.owner, shape, self.name)
            view._describe(*self._library.read(copy, self.name), copy)
            view.is_copy = True
        else:
            strides = (stride, *self.strides[split:])
            has_unit_stride = strides[-1] == 1 or shape[-1] < 2 or 0 in shape
            signature = signature_of(self.dtype, keep + 1, has_unit_stride, self.device)
            view._describe(signature, (self.slots[0], *shape, *strides), self.owner)
        return view

    def as_result(self) -> Any:
        """The tensor for the operator's caller. An allocation takes the kind of its argument."""
        is_whole = not self.is_copy and self.shape == self.base.shape
        if is_whole and self.allocated_by is None:
            return self.given
        tensor = self.owner if is_whole else self.tensor
        return like((self.allocated_by or self).given, tensor)

    def region(self) -> Region:
        return region_of(self.name, self.signature, self.slots, False)

    def __repr__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape}"


def _merged_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that steps through these axes in row-major order, or None if there is none."""
    count, merged = 1, 0
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if count == 1:
            merged = stride
        elif size != 1 and stride != count * merged and 0 not in shape:
            return None
        count *= size
    return merged


def as_operand(value: Any, name: str) -> Operand:
    """An Operand under another name, or a tensor as an Operand. Anything else is a TypeError."""
    if not isinstance(value, Operand):
        return Operand(value, name)
    renamed = value._view()
    renamed.name = name
    return renamed


def operands_in(value: Any) -> Iterator[Operand]:
    """Each Operand in a nest of tuples and lists."""
    if isinstance(value, Operand):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from operands_in(each)


def pairs_to_keep_apart(
    written: Sequence[Operand], read: Sequence[Operand]
) -> Iterator[tuple[Operand, Operand]]:
    """Each written operand beside every other operand on its device."""
    pairs = (*combinations(written, 2), *product(written, read))
    return ((output, other) for output, other in pairs if output.device == other.device)


def check_aliasing(written: Sequence[Operand], read: Sequence[Operand], in_place: Mapping[str, str]) -> None:
    """Refuse outputs that overlap themselves, each other or an input.

    An output may be, element for element, the input that `in_place` gives for its name.
    """
    for each in written:
        check_distinct_elements(each.name, each.shape, each.strides)
    for output, other in pairs_to_keep_apart(written, read):
        starts = [(each.slots[0], each.dtype, each.strides) for each in (output, other)]
        is_in_place = in_place.get(output.name) == other.name and starts[0] == starts[1]
        if not is_in_place and output.region().meets(other.region()):
            raise ValueError(f"{output.name} shares memory with {other.name}; an output should not")


def prepare_writes(written: Mapping[str, Any], read: Mapping[str, Any]) -> None:
    """Do what `tz.operator(mutates=...)` does, for code that writes into tensors by other means.

    It checks the outputs for aliasing and gradients, and moves their version counters. Both mappings hold
    tensors by name, and None for an argument that was not given.
    """
    if outputs := [Operand(each, name) for name, each in written.items() if each is not None]:
        check_aliasing(outputs, [Operand(each, name) for name, each in read.items() if each is not None], {})
        for each in outputs:
            refuse_gradient(each, each.name)
        for each in outputs:
            count_change(each.given)
