"""Conversions that several GPUs do in one instruction."""

from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, float8_e4m3fn, float16, float32
from terrazzo.ir.types import vector_type
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import Atom
from terrazzo.passes import conversions
from terrazzo.targets.llvm.text import type_text


def _in_language(name: str, *arguments: Any) -> Any:
    """The portable conversion itself: `.to()` would find the atom again."""
    return getattr(conversions, name)(*arguments)


@function
def _rounded_to_bfloat16(values: Any) -> Any:
    return _in_language("narrow", values, bfloat16)


def bfloat16_rounding(name: str, feature: str) -> Atom:
    text = """
        %rounded = fptrunc <2 x float> %0 to <2 x bfloat>
        %codes = bitcast <2 x bfloat> %rounded to <2 x i16>
        ret <2 x i16> %codes"""
    return Atom(name, ((float32, 2),), (bfloat16, 2), _rounded_to_bfloat16, text, (feature,))


def e4m3_widening(name: str, dtype: DType, feature: str, low: str, high: str) -> Atom:
    """`low` and `high` call the intrinsic on the halves %half0 and %half1, or on the whole %word."""

    @function
    def body(codes: Any) -> Any:
        values = _in_language("widen", codes)
        return values if dtype is float32 else _in_language("narrow", values, dtype)

    element = {float32: "float", float16: "half", bfloat16: "bfloat"}[dtype]
    result = type_text(vector_type(dtype, 4))
    text = f"""
        %word = bitcast <4 x i8> %0 to i32
        %halves = bitcast i32 %word to <2 x i16>
        %half0 = extractelement <2 x i16> %halves, i32 0
        %half1 = extractelement <2 x i16> %halves, i32 1
        %low = call <2 x {element}> @llvm.{low}
        %high = call <2 x {element}> @llvm.{high}
        %all = shufflevector <2 x {element}> %low, <2 x {element}> %high,
            <4 x i32> <i32 0, i32 1, i32 2, i32 3>
        %result = bitcast <4 x {element}> %all to {result}
        ret {result} %result"""
    return Atom(name, ((float8_e4m3fn, 4),), (dtype, 4), body, text, (feature,))
