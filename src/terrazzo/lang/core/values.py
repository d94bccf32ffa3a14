"""Run-time values: scalars, vectors and tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from terrazzo.formats.dtypes import DType
from terrazzo.ir.nodes import Var
from terrazzo.ir.types import Type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.errors import CompileError
from terrazzo.layout import Layout


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Value | int | float):
            if hasattr(other, "__radd__"):  # a span or a tensor, which knows what to do
                return NotImplemented
            raise CompileError(f"a run-time value does not combine with {describe(other)}")
        return arithmetic.OPERATORS[name](*((other, self) if reflected else (self, other)))

    return method


def _refusal(message: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise CompileError(message)

    return method


class Value:
    """A scalar, vector or tile that is known only when the kernel runs. It never changes."""

    __slots__ = ("__weakref__", "var", "weak")
    __array_ufunc__ = None

    def __init__(self, var: Var, weak: bool = False) -> None:
        self.var = var
        # A Python float: float64 on its own, but it takes the type of a typed float beside it.
        self.weak = weak

    @property
    def type(self) -> Type:
        return self.var.type

    @property
    def dtype(self) -> DType:
        return self.var.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.var.type.shape

    @property
    def layout(self) -> Layout | None:
        """The layout that the author named for this tile, if any."""
        return self.var.type.layout

    @property
    def T(self) -> Any:
        return tiles.transpose(self)

    def to(self, dtype: DType) -> Any:
        """The nearest value of another type."""
        return promotion.cast(self, dtype)

    def bitcast(self, dtype: DType) -> Any:
        """The same bits as another type. A vector's lane count changes with the width."""
        return promotion.bitcast(self, dtype)

    def reshape(self, *shape: int) -> Any:
        return tiles.reshape(self, shape)

    def __getitem__(self, index: Any) -> Any:
        if not self.shape:
            raise CompileError(f"{describe(self)} has no elements to index")
        return tiles.add_axes(self, index) if self.type.is_tile else vectors.pick(self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError(f"{describe(self)} has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.type.is_vector:
            raise CompileError(f"cannot iterate over {describe(self)}")
        return iter([self[lane] for lane in range(len(self))])

    def __neg__(self) -> Any:
        return arithmetic.negate(self)

    def __pos__(self) -> Any:
        return self * 1

    def __invert__(self) -> Any:
        return arithmetic.invert(self)

    def __abs__(self) -> Any:
        return arithmetic.absolute(self)

    def __matmul__(self, other: Any) -> Any:
        return dots.dot(self, other)

    def __repr__(self) -> str:
        return f"<run-time {self.type}>"

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__ = _operator("==")
    __ne__ = _operator("!=")
    __hash__ = object.__hash__
    __bool__ = _refusal("this needs a compile-time truth value, but depends on a run-time value")
    __index__ = _refusal(
        "this needs a compile-time integer, but depends on a run-time value; "
        "mark the argument tz.Const[int], or loop with tz.unrolled()"
    )
    __float__ = _refusal(
        "this needs a compile-time number; for run-time values use tz.exp, tz.sqrt and so on"
    )
    __format__ = _refusal("a run-time value can be formatted only by an f-string")


def emit(name: str, operands: tuple[Value, ...] | list[Value], result: Type, **attrs: Any) -> Value:
    """Appends an operation that has a result."""
    return Value(current().emit(name, [operand.var for operand in operands], result, **attrs).result)


def perform(name: str, *operands: Value, **attrs: Any) -> None:
    """Appends an operation that has no result."""
    current().emit(name, [operand.var for operand in operands], **attrs)


def describe(value: object) -> str:
    """Words for an error message."""
    if isinstance(value, Value):
        return f"a run-time {value.type}"
    if value is None or isinstance(value, int | float | str | DType):
        return repr(value)
    modes = getattr(value, "modes", None)
    if isinstance(modes, Layout):  # a Tensor, whose module builds on this one
        return f"a tensor of rank {modes.rank}"
    return f"a {type(value).__name__}"


# Last, because these modules build on Value and its operators lead to them.
from terrazzo.lang.core import arithmetic, promotion  # noqa: E402
from terrazzo.lang.ops import dots, tiles, vectors  # noqa: E402
