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
from terrazzo.ops.quantized_tensor import QuantizedOperand
from terrazzo.runtime.jit.entry_points import Program

_FLOATS = {"f32": float32, "bf16": bfloat16, "f16": float16}
_SCALES = {"f32": float32, "e8m0": float8_e8m0fnu}


class LinearOptions(NamedTuple):
    """The options of `terrazzo compile linear`, as the command line spells them."""

    activations: str = "fp8-group128"
    weights: str = "fp8-block128"
    scales: str = "f32"
    fnuz: bool = False
    preshuffled: bool = False
    bias: str | None = None
    out_dtype: str | None = None


def linear_call(options: LinearOptions) -> tuple[Program, dict[str, Any]]:
    """`linear`'s program, and arguments that compile as the options say."""
    x = _operand("--activations", options.activations, options)
    w = _operand("--weights", options.weights, options)
    if options.preshuffled and w.scheme is None:
        raise ValueError(f"--preshuffled needs quantised weights, but --weights is {options.weights}")
    schemes = [SCHEMES[kind] for kind in (options.activations, options.weights) if kind in SCHEMES]
    if (options.fnuz or options.scales != "f32") and not schemes:
        raise ValueError("--fnuz and --scales need a quantised operand, but both are floats")
    if options.fnuz and not any(each.element is float8_e4m3fn for each in schemes):
        raise ValueError("--fnuz needs an operand in an FP8 scheme, but neither is")
    out = _FLOATS.get(options.activations, bfloat16)
    if options.out_dtype is not None:
        out = _float("--out-dtype", options.out_dtype)
    bias = None if options.bias is None else stand_in(_float("--bias", options.bias), 1)
    w = w._replace(packing=SHUFFLED if options.preshuffled else None, rows=0, columns=0)
    return linear_program, {"x": x, "w": w, "bias": bias, "out": stand_in(out, 2)}


def _float(option: str, kind: str) -> DType:
    if kind not in _FLOATS:
        raise ValueError(f"{option} is {kind!r}; it should be one of {', '.join(_FLOATS)}")
    return _FLOATS[kind]


def _operand(option: str, kind: str, options: LinearOptions) -> QuantizedOperand:
    if kind in _FLOATS:
        return QuantizedOperand(stand_in(_FLOATS[kind], 2))
    if kind not in SCHEMES:
        raise ValueError(f"{option} is {kind!r}; it should be one of {', '.join([*SCHEMES, *_FLOATS])}")
    scheme = SCHEMES[kind]
    codes = float8_e4m3fnuz if options.fnuz and scheme.element is float8_e4m3fn else scheme.storage
    scales = _SCALES[options.scales] if scheme.scale is float32 else scheme.scale
    return QuantizedOperand(stand_in(codes, 2), stand_in(scales, 2), scheme)
