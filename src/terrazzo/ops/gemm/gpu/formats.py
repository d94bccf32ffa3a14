"""How each scheme's codes and scales reach a GPU's matrix unit."""

from typing import Any

import terrazzo as tz
from terrazzo.ops.decoders import code_values
from terrazzo.ops.gemm.operands import DEPTH, Matrix

_FP8 = (tz.float8_e4m3fn, tz.float8_e4m3fnuz)


@tz.function
def is_fine(matrix: Matrix) -> bool:
    """Whether it has several scales in one DEPTH."""
    return matrix.group() < DEPTH


@tz.function
def _is_native_mx(matrix: Matrix) -> bool:
    atoms = [each for each in tz.target().atoms if isinstance(each, tz.MatrixAtom) and each.is_scaled]
    is_mx = matrix.group() == 32 and matrix.scale.dtype is tz.float8_e8m0fnu and matrix.element().is_float
    return is_mx and matrix.data.dtype in [each.operand_dtype for each in atoms]


@tz.function
def _holding(matrix: Matrix) -> tuple[tz.DType, ...]:
    """The 16-bit floats that hold its values exactly: with fine scales, or without the others."""
    if matrix.scheme is None:
        return (matrix.data.dtype,)
    if not is_fine(matrix):
        return tz.bfloat16, tz.float16
    return (tz.bfloat16,) if matrix.scale.dtype.bits == 8 and not matrix.has_offset() else ()


@tz.function
def product_dtype(x: Matrix, w: Matrix) -> tz.DType:
    """The narrowest type that the chip multiplies, and that holds both exactly or but for a factor of 2."""
    if _is_native_mx(x) and _is_native_mx(w) and x.data.dtype is w.data.dtype:
        return x.data.dtype
    if not (is_fine(x) or is_fine(w)):
        is_fnuz_chip = tz.target().matrix_atom(tz.float8_e4m3fnuz).operand_dtype is tz.float8_e4m3fnuz
        if is_fnuz_chip and x.element() in _FP8 and w.element() in _FP8:
            return tz.float8_e4m3fnuz
        is_integral = x.is_int8_throughout() and w.is_int8_throughout()
        if is_integral or x.element() is w.element() is tz.float8_e4m3fn:
            return x.element()
    return (*[dtype for dtype in _holding(x) if dtype in _holding(w)], tz.float32)[0]


@tz.function
def needs_halving(matrix: Matrix, product: tz.DType) -> bool:
    return matrix.data.dtype is tz.float8_e4m3fn and product is tz.float8_e4m3fnuz


@tz.function
def halved(codes: Any) -> Any:
    """16 e4m3fn codes as e4m3fnuz, in which the same bits are worth half.

    That format's NaN is the code of -0, so zeros lose their sign. A NaN among the codes becomes a NaN in
    the first place: they all lie in one row, and so go into the same sums.
    """
    words: list[Any] = []
    carries = 0
    for word in codes.bitcast(tz.uint32):
        magnitude = word & 0x7F7F7F7F
        # Each addition carries into a byte's top bit: unless the byte is zero, and if it is NaN.
        words = [*words, word & (magnitude + 0x7F7F7F7F) | magnitude]
        carries |= magnitude + 0x01010101
    first = tz.where(carries & 0x80808080 != 0, 0x80, words[0])
    return tz.vector([first, *words[1:]]).bitcast(tz.float8_e4m3fnuz)


@tz.function
def operand(matrix: Matrix, stage: tz.Tensor, fine_scales: Any, product: tz.DType) -> Any:
    """A tile in shared memory, as the matrix unit takes it."""
    rows, columns = stage.shape
    codes = (stage.view(product) if product.bits == 8 else stage)[tz.span(0, rows), tz.span(0, columns)]
    if product.bits == 8:
        return codes
    if not is_fine(matrix):
        return code_values(codes, matrix.element(), product)
    groups = code_values(codes, matrix.element()).reshape(rows, DEPTH // matrix.group(), matrix.group())
    return (groups * fine_scales[:, :, None]).to(product).reshape(rows, DEPTH)
