"""Run-time values: scalars, vectors and tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

from terrazzo.formats.dtypes import DType
from terrazzo.ir.nodes import Var
from terrazzo.ir.types import Type
from terrazzo.lang.core.builder import current
from terrazzo.lang.errors import CompileError
from terrazzo.lang.semantics import SEMANTICS
from terrazzo.layout import Layout


def _operator(symbol: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._operate(symbol, other, reflected)


class BinaryOperators:
    """Python's binary operators for values, spans and tensors. Each calls `_operate` with its symbol."""

    __slots__ = ()

    def _operate(self, symbol: str, other: Any, reflected: bool) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __divmod__, __rdivmod__ = _operator("divmod"), _operator("divmod", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__ = _operator("==")
    __ne__ = _operator("!=")


def _refusal(message: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise CompileError(message)

    return method


class Value(BinaryOperators):
    """An immutable value that is known only when the kernel runs: a `Scalar`, a `Vector` or a `Tile`.

    Python's arithmetic, bitwise and comparison operators apply elementwise, with broadcasting.
    """

    __slots__ = ("__weakref__", "var", "weak")
    __array_ufunc__ = None

    def __new__(cls, var: Var, weak: bool = False) -> Any:
        return object.__new__(Tile if var.type.is_tile else Vector if var.type.shape else Scalar)

    def __init__(self, var: Var, weak: bool = False) -> None:
        self.var = var
        # A Python float: float64 on its own, but it takes the type of a typed float beside it.
        self.weak = weak

    @property
    def type(self) -> Type:
        return self.var.type

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.var.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The compile-time shape: `()` for a scalar, and `(lanes,)` for a vector."""
        return self.var.type.shape

    @property
    def layout(self) -> Layout | None:
        """The layout that the author named for this tile, if any."""
        return self.var.type.layout

    @property
    def T(self) -> Any:
        """A tile with its axes reversed."""
        return SEMANTICS["transpose"](self)

    def to(self, dtype: DType) -> Any:
        """Converts to `dtype`: a float rounds, or truncates and saturates to an integer; an integer wraps."""
        return SEMANTICS["to"](self, dtype)

    def bitcast(self, dtype: DType) -> Any:
        """Reinterprets the bits as `dtype`. A vector's lane count changes with the width."""
        return SEMANTICS["bitcast"](self, dtype)

    def reshape(self, *shape: int) -> Any:
        """A tile with the same row-major elements in another shape."""
        return SEMANTICS["reshape"](self, shape)

    def __getitem__(self, index: Any) -> Any:
        if not self.shape:
            raise CompileError(f"{describe(self)} has no elements to index")
        return SEMANTICS["tile[]" if self.type.is_tile else "vector[]"](self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError(f"{describe(self)} has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.type.is_vector:
            raise CompileError(f"cannot iterate over {describe(self)}")
        return iter([self[lane] for lane in range(len(self))])

    def __neg__(self) -> Any:
        return SEMANTICS["neg"](self)

    def __pos__(self) -> Any:
        return self * 1

    def __invert__(self) -> Any:
        return SEMANTICS["~"](self)

    def __abs__(self) -> Any:
        return SEMANTICS["abs"](self)

    def __matmul__(self, other: Any) -> Any:
        return SEMANTICS["@"](self, other)

    def __repr__(self) -> str:
        return f"<run-time {self.type}>"

    def _operate(self, symbol: str, other: Any, reflected: bool) -> Any:
        if not isinstance(other, Value | int | float):
            if hasattr(other, "__radd__"):  # a span or a tensor, which knows what to do
                return NotImplemented
            raise CompileError(f"a run-time value does not combine with {describe(other)}")
        return SEMANTICS[symbol](*((other, self) if reflected else (self, other)))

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


class Scalar(Value):
    """A run-time number, such as `tz.program_id(0)` or one element of a tensor."""

    __slots__ = ()


class _Shaped(Value):
    __slots__ = ()

    if TYPE_CHECKING:  # Elementwise operations on a vector or a tile give another of its kind.

        def _unary(self) -> Self: ...
        def _binary(self, other: Any) -> Self: ...

        def to(self, dtype: DType) -> Self: ...
        def bitcast(self, dtype: DType) -> Self: ...

        __neg__ = __pos__ = __invert__ = __abs__ = _unary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary


class Vector(_Shaped):
    """A short vector in one thread's registers, such as `x[tz.lanes(i, 8)]`. Index it to get its lanes."""

    __slots__ = ()


class Tile(_Shaped):
    """An array that is spread over a workgroup's threads, such as `x[tz.span(i, 64), tz.span(j, 32)]`.

    Its sizes are compile-time constants. It takes NumPy's indices, but cannot be assigned into.
    """

    __slots__ = ()


Index: TypeAlias = int | Scalar
"""An integer that is either a compile-time constant or a run-time scalar: a size, an index or an offset."""


def as_tile(value: object) -> Tile:
    assert isinstance(value, Tile)
    return value


def as_vector(value: object) -> Vector:
    assert isinstance(value, Vector)
    return value


def emit(name: str, operands: tuple[Value, ...] | list[Value], result: Type, **attrs: Any) -> Value:
    """Appends an operation that has a result."""
    return Value(current().emit(name, [operand.var for operand in operands], result, **attrs).result)


def perform(name: str, *operands: Value, **attrs: Any) -> None:
    """Appends an operation that has no result."""
    current().emit(name, [operand.var for operand in operands], **attrs)


def describe(value: object) -> str:
    """Names a value and its type, for an error message."""
    if isinstance(value, Value):
        return f"a run-time {value.type}"
    if value is None or isinstance(value, int | float | str | DType):
        return repr(value)
    modes = getattr(value, "modes", None)
    if isinstance(modes, Layout):  # a Tensor, whose module builds on this one
        return f"a tensor of rank {modes.rank}"
    return f"a {type(value).__name__}"
