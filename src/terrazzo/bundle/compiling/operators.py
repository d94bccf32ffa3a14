"""The variants of Terrazzo's own operators that can be compiled by name."""

from typing import Any, NamedTuple

from terrazzo.bundle.compiling.arguments import stand_in
from terrazzo.formats import SCHEMES
from terrazzo.formats.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e8m0fnu,
    float16,
    float32,
)
from terrazzo.ops.gemm.program import linear_program
from terrazzo.ops.packing import SHUFFLED
from terrazzo.runtime.jit.entry_points import Program

_FLOATS = {"f32": float32, "bf16": bfloat16, "f16": float16}
_SCALES = {"f32": float32, "e8m0": float8_e8m0fnu}


class LinearOptions(NamedTuple):
    """As the command line spells them."""

    activations: str = "fp8-group128"
    weights: str = "fp8-block128"
    scales: str = "f32"
    fnuz: bool = False
    preshuffled: bool = False
    bias: str | None = None
    out_dtype: str | None = None


def linear_call(options: LinearOptions) -> tuple[Program, dict[str, Any]]:
    """The program, and stand-ins for its arguments."""
    x = _operand("x", "--activations", options.activations, options)
    w = _operand("w", "--weights", options.weights, options)
    if options.preshuffled and w["w_scheme"] is None:
        raise ValueError(f"--preshuffled needs quantised weights, but --weights is {options.weights}")
    schemes = [SCHEMES[kind] for kind in (options.activations, options.weights) if kind in SCHEMES]
    if (options.fnuz or options.scales != "f32") and not schemes:
        raise ValueError("--fnuz and --scales need a quantised operand, but both are floats")
    if options.fnuz and not any(each.element is float8_e4m3fn for each in schemes):
        raise ValueError("--fnuz needs an operand in an FP8 scheme, but neither is")
    out = _FLOATS.get(options.activations, bfloat16)
    if options.out_dtype is not None:
        out = _float("--out-dtype", options.out_dtype)
    return linear_program, {
        **x,
        **w,
        "rows": 0,
        "depth": 0,
        "bias": None if options.bias is None else stand_in(_float("--bias", options.bias), 1),
        "out": stand_in(out, 2),
        "w_packing": SHUFFLED if options.preshuffled else None,
        "fast": False,
    }


def _float(option: str, kind: str) -> DType:
    if kind not in _FLOATS:
        raise ValueError(f"{option} is {kind!r}; it should be one of {', '.join(_FLOATS)}")
    return _FLOATS[kind]


def _operand(name: str, option: str, kind: str, options: LinearOptions) -> dict[str, Any]:
    if kind in _FLOATS:
        return {name: stand_in(_FLOATS[kind], 2), f"{name}_scale": None, f"{name}_scheme": None}
    if kind not in SCHEMES:
        raise ValueError(f"{option} is {kind!r}; it should be one of {', '.join([*SCHEMES, *_FLOATS])}")
    scheme = SCHEMES[kind]
    codes = float8_e4m3fnuz if options.fnuz and scheme.element is float8_e4m3fn else scheme.storage
    scales = _SCALES[options.scales] if scheme.scale is float32 else scheme.scale
    return {name: stand_in(codes, 2), f"{name}_scale": stand_in(scales, 2), f"{name}_scheme": scheme}
