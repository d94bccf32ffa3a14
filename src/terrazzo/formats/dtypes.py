"""Element types."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one object for each, named as NumPy and PyTorch name it."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    mantissa_bits: int = 0
    has_infinity: bool = True
    # In a format without -0.0, the code of -0.0 is the only NaN, and the bias is one higher.
    has_negative_zero: bool = True
    has_nan: bool = True

    @property
    def itemsize(self) -> int:
        """The size of one element, in bytes."""
        return max(1, self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def exponent_bias(self) -> int:
        exponent_bits = self.bits - self.mantissa_bits - (not self.is_power_of_two)
        return (1 << (exponent_bits - 1)) - self.has_negative_zero

    @property
    def is_power_of_two(self) -> bool:
        """Whether the type is only an exponent, with no sign and no zero, as E8M0 is."""
        return self.is_float and not self.mantissa_bits

    @property
    def max(self) -> int | float:
        """The largest finite value."""
        if not self.is_float:
            return (1 << (self.bits - (self.kind == "int"))) - 1
        step = 2.0**-self.mantissa_bits
        if not self.has_nan:
            return (2 - step) * 2.0 ** (self.exponent_bias + 1)
        if self.has_infinity or self.is_power_of_two or not self.has_negative_zero:
            return (2 - step) * 2.0 ** (self.exponent_bias - (not self.has_negative_zero))
        # Without infinities the top exponent holds numbers too, all but the last, which is NaN.
        return (2 - 2 * step) * 2.0 ** (self.exponent_bias + 1)

    @property
    def min(self) -> int | float:
        """The lowest finite value."""
        if self.is_power_of_two:
            return 2.0**-self.exponent_bias
        return {"float": -self.max, "int": -self.max - 1}.get(self.kind, 0)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _named, (self.name,)


bool_ = DType("bool", "bool", 1)
int8, int16, int32, int64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
float8_e4m3fn = DType("float8_e4m3fn", "float", 8, 3, has_infinity=False)
float8_e4m3fnuz = DType("float8_e4m3fnuz", "float", 8, 3, has_infinity=False, has_negative_zero=False)
float8_e5m2 = DType("float8_e5m2", "float", 8, 2)
float8_e8m0fnu = DType("float8_e8m0fnu", "float", 8, 0, has_infinity=False)
bfloat16 = DType("bfloat16", "float", 16, 7)
float16 = DType("float16", "float", 16, 10)
float32 = DType("float32", "float", 32, 23)
float64 = DType("float64", "float", 64, 52)

DTYPES = {dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)}

# Only schemes have these, two to a byte. No tensor or kernel value does.
int4 = DType("int4", "int", 4)
float4_e2m1fn = DType("float4_e2m1fn", "float", 4, 1, has_infinity=False, has_nan=False)


def integer_dtype(bits: int, *, signed: bool) -> DType:
    return DTYPES[f"int{bits}" if signed else f"uint{bits}"]


def _named(name: str) -> DType:
    return {**DTYPES, int4.name: int4, float4_e2m1fn.name: float4_e2m1fn}[name]
