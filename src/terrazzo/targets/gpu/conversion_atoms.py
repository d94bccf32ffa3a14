"""Conversions that several GPUs do in one instruction."""

from typing import Any

from terrazzo.formats.dtypes import bfloat16, float32
from terrazzo.lang.atoms import Atom
from terrazzo.lang.functions import function
from terrazzo.passes import conversions


def _in_language(name: str, *arguments: Any) -> Any:
    """The portable conversion itself: `.to()` would find the atom again."""
    return getattr(conversions, name)(*arguments)


@function
def widened(codes: Any) -> Any:
    return _in_language("widen", codes)


@function
def _rounded_to_bfloat16(values: Any) -> Any:
    return _in_language("narrow", values, bfloat16)


def bfloat16_rounding(name: str, feature: str) -> Atom:
    text = """
        %rounded = fptrunc <2 x float> %0 to <2 x bfloat>
        %codes = bitcast <2 x bfloat> %rounded to <2 x i16>
        ret <2 x i16> %codes"""
    return Atom(name, ((float32, 2),), (bfloat16, 2), _rounded_to_bfloat16, text, (feature,))
