"""x86's instructions on bytes, which no conversion or product of the language becomes."""

from typing import Any

import terrazzo as tz


@tz.function
def _pair_products(unsigned: Any, signed: Any) -> Any:
    products = unsigned.to(tz.int32) * signed.to(tz.int32)
    return tz.clamp(products[0::2] + products[1::2], tz.int16.min, tz.int16.max).to(tz.int16)


@tz.function
def _wide_pair_products(a: Any, b: Any) -> Any:
    products = a.to(tz.int32) * b.to(tz.int32)
    return products[0::2] + products[1::2]


@tz.function
def _look_up(table: Any, indices: Any) -> Any:
    held = tz.private(len(table), tz.uint8)
    held[tz.lanes(0, len(table))] = table
    bases = tz.vector([lane & 0xF0 for lane in range(len(table))], tz.int32)
    return held[tz.where(indices < 128, bases + (indices & 15), -1)]


def _atom(name: str, intrinsic: str, feature: str, size: int, body: Any, *dtypes: tz.DType) -> tz.Atom:
    first, second, result = ((dtype, size // dtype.itemsize) for dtype in dtypes)
    a, b, r = (f"<{lanes} x i{dtype.bits}>" for dtype, lanes in (first, second, result))
    text = f"%r = call {r} @llvm.x86.{intrinsic}({a} %0, {b} %1)\nret {r} %r"
    return tz.Atom(name, (first, second), result, body, text, (feature,))


def _by_size(name: str, narrow: str, wide: str, body: Any, *dtypes: tz.DType) -> dict[int, tz.Atom]:
    return {
        32: _atom(name, f"avx2.{narrow}", "avx2", 32, body, *dtypes),
        64: _atom(name, f"avx512.{wide}.512", "avx512bw", 64, body, *dtypes),
    }


_VPMADDUBSW = _by_size("vpmaddubsw", "pmadd.ub.sw", "pmaddubs.w", _pair_products, tz.uint8, tz.int8, tz.int16)
_VPMADDWD = _by_size("vpmaddwd", "pmadd.wd", "pmaddw.d", _wide_pair_products, tz.int16, tz.int16, tz.int32)
_VPSHUFB = _by_size("vpshufb", "pshuf.b", "pshuf.b", _look_up, tz.uint8, tz.uint8, tz.uint8)


@tz.function
def _unchanged(values: Any) -> Any:
    return values


def _pin(lanes: int, feature: str) -> tz.Atom:
    vector = f"<{lanes} x i16>"
    text = f'%r = call {vector} asm sideeffect "", "=v,0"({vector} %0)\nret {vector} %r'
    return tz.Atom("pin", ((tz.int16, lanes),), (tz.int16, lanes), _unchanged, text, (feature,))


_PINS = {16: _pin(16, "avx2"), 32: _pin(32, "avx512bw")}


@tz.function
def pinned(values: Any) -> Any:
    """No instruction. It stops LLVM from reordering integer sums until they spill."""
    return _PINS[len(values)](values)


@tz.function
def has_byte_products() -> bool:
    return tz.target().vector_bytes in _VPMADDUBSW


@tz.function
def pair_products(unsigned: Any, signed: Any) -> Any:
    """Adjacent products of bytes, added with saturation to int16."""
    return _VPMADDUBSW[len(signed)](unsigned, signed)


@tz.function
def pair_sums(values: Any, factor: int) -> Any:
    """Adjacent int16 lanes, added and multiplied in int32."""
    return _VPMADDWD[2 * len(values)](values, tz.splat(factor, len(values), tz.int16))


@tz.function
def look_up(table: Any, indices: Any) -> Any:
    """Each run of 16 indices, which are below 16, picks from the same run of the table."""
    return _VPSHUFB[len(table)](table, indices)
