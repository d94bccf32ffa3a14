"""Placeholder arguments from text: `x=bf16[:,:] block=128` for any kernel, and the options of `linear`."""

import ast
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from terrazzo.formats import SCHEMES
from terrazzo.formats.dtypes import DTYPES, DType, float8_e4m3fn, float8_e4m3fnuz, float32
from terrazzo.host.tensors import numpy_dtype
from terrazzo.lang.frontend.functions import EntryPoint, Parameter
from terrazzo.lang.ops.views import Tensor
from terrazzo.ops.gemm.program import linear_program
from terrazzo.ops.packing import SHUFFLED, shuffled_shape
from terrazzo.ops.quantized_tensor import QuantizedOperand
from terrazzo.runtime.jit.entry_points import Kernel, Program
from terrazzo.verify.emulation.launches import aligned_zeros

# A kernel or a program, and its arguments by name.
Call = tuple[Kernel | Program, dict[str, Any]]

_SHORT_NAMES = {
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
}
_DTYPES = DTYPES | {short: DTYPES[name] for short, name in _SHORT_NAMES.items()}
_SCALARS = {"int": 0, "float": 0.0, "bool": False}
_FLOATS = ("f32", "bf16", "f16")
_MAX_AXES, _MAX_ELEMENTS = 16, 1 << 31


def parse_dtype(text: str, name: str, choices: Collection[str] = ()) -> DType:
    """The dtype that has this short or full name, which should be one of `choices` if there are any."""
    if text not in (choices or _DTYPES):
        listed = ", ".join(choices or ["bool", *_SHORT_NAMES])
        raise ValueError(f"{name} is {text!r}; it should be one of {listed}")
    return _DTYPES[text]


def _stand_in(dtype: DType, axes: int, *, is_strided: bool = False) -> Any:
    """Make a placeholder tensor, which compiles like any other of this dtype, rank and contiguity."""
    if is_strided:
        return np.empty((1,) * (axes - 1) + (4,), numpy_dtype(dtype))[..., ::2]
    return np.empty((1,) * axes, numpy_dtype(dtype))


def split_assignments(texts: Sequence[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name.isidentifier() or not value:
            raise ValueError(f"{text!r} should be NAME=VALUE, such as 'x=bf16[:,:]' or block=128")
        if name in given:
            raise ValueError(f"{name} is given twice")
        given[name] = value
    return given


def bind_arguments(
    function: EntryPoint, given: Mapping[str, str], seen: Mapping[str, Any], names: Mapping[str, Any]
) -> dict[str, Any]:
    """Choose each parameter's value: the one `given`, else the one `seen` in a call, else its default.

    A constant may be one of the `names` of the kernel's file.
    """
    title, parameters = function.python.__name__, {each.name: each for each in function.parameters}
    if unknown := [name for name in given if name not in parameters]:
        raise ValueError(f"{title} has no argument {unknown[0]}; it has {', '.join(parameters) or 'none'}")
    values = {
        each.name: each.kind()
        for each in function.parameters
        if each.kind in (int, float, bool) and each.kind and not each.is_constant
    }
    declared = function.signature.parameters.values()
    values |= {each.name: each.default for each in declared if each.default is not each.empty}
    values |= seen
    values |= {name: _parse(parameters[name], text, names) for name, text in given.items()}
    if missing := [each for each in function.parameters if each.name not in values]:
        example = " ".join(f"{p.name}=VALUE" if p.is_constant else f"'{p.name}=f32[:,:]'" for p in missing)
        raise ValueError(f"{title} needs {', '.join(each.name for each in missing)}; add, say, {example}")
    return values


def _parse(parameter: Parameter, text: str, names: Mapping[str, Any]) -> Any:
    name = parameter.name
    if not parameter.is_constant:
        if tensor := re.fullmatch(r"(\w+)\[(.*)\]", text):
            return _tensor(name, tensor[1], tensor[2])
        if text in _SCALARS:
            return _SCALARS[text]
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    if not parameter.is_constant:
        scalars = "" if parameter.kind is Tensor else ", or int, float or bool"
        raise ValueError(f"{name} is {text!r}; it should be a tensor's type, such as bf16[:,:]{scalars}")
    with suppress(ValueError):
        return float(text)  # inf and nan
    first, *attributes = text.split(".")
    with suppress(KeyError, AttributeError):
        value = _DTYPES[text] if text in _DTYPES else names[first]
        for attribute in attributes:
            value = getattr(value, attribute)
        return value
    raise ValueError(
        f"{name} is {text!r}; it should be a Python literal, a dtype, or a name in the kernel's file "
        f"(a string needs quotes that reach us: \"{name}='{text}'\")"
    )


def _tensor(name: str, dtype: str, listed: str) -> Any:
    axes = [axis.strip() for axis in listed.split(",")] if listed.strip() else []
    if len(axes) > _MAX_AXES or not set(axes) <= {":", "::"}:
        raise ValueError(
            f"{name} has the axes [{listed:.80}]; sizes are run-time values, so write ':' for each of "
            f"at most {_MAX_AXES} axes, and '::' for a last one whose stride may not be 1"
        )
    return _stand_in(parse_dtype(dtype, f"the dtype of {name}"), len(axes), is_strided=axes[-1:] == ["::"])


def launch_arguments(text: str) -> list[Any]:
    """A binary's arguments, from words such as `bf16[4096,7168] i32=4096 null`. Tensors hold zeros."""
    arguments: list[Any] = []
    for word in text.split():
        if tensor := re.fullmatch(r"(\w+)\[(\d{1,10}(?:,\d{1,10}){0,15})\]", word):
            shape = [int(size) for size in tensor[2].split(",")]
            if math.prod(shape) > _MAX_ELEMENTS:
                raise ValueError(f"--args has {word}; the limit is {_MAX_ELEMENTS} elements")
            arguments.append(_unwritten(parse_dtype(tensor[1], "a dtype of --args"), *shape))
        elif scalar := re.fullmatch(r"(\w+)=(.+)", word):
            dtype = parse_dtype(scalar[1], "a dtype of --args")
            try:
                arguments.append(numpy_dtype(dtype).type((float if dtype.is_float else int)(scalar[2])))
            except (ValueError, OverflowError):
                raise ValueError(f"--args has {word!r:.80}, whose value is no {dtype}") from None
        elif word == "null":
            arguments.append(None)
        else:
            raise ValueError(f"--args has {word!r:.80}; each should be like bf16[64,128], i32=64 or null")
    return arguments


class LinearOptions(NamedTuple):
    """The options of `terrazzo compile linear`, as the command line spells them."""

    activations: str = "fp8-group128"
    weights: str = "fp8-block128"
    scales: str = "f32"
    fnuz: bool = False
    preshuffled: bool = False
    bias: str | None = None
    out_dtype: str | None = None
    shape: str = "4096x4096x7168"


def _parse_shape(text: str) -> list[int]:
    sizes = [int(size) for size in text.split("x")] if re.fullmatch(r"\d{1,9}x\d{1,9}x\d{1,9}", text) else [0]
    if min(sizes) < 1 or math.prod(sizes) > min(sizes) * _MAX_ELEMENTS or sizes[2] % 32:
        raise ValueError(
            f"--shape is {text!r:.80}; it should be MxNxK, such as 16x4096x7168, "
            f"with K a multiple of 32 and at most {_MAX_ELEMENTS} elements in a matrix"
        )
    return sizes


def _unwritten(dtype: DType, *shape: int) -> Any:
    """A tensor whose memory is never touched, aligned as on a GPU."""
    return aligned_zeros(math.prod(shape) * dtype.itemsize).view(numpy_dtype(dtype)).reshape(shape)


def linear_call(options: LinearOptions) -> Call:
    """`linear`'s program, and arguments that compile as the options say."""
    m, n, k = _parse_shape(options.shape)
    x = _operand("--activations", options.activations, options, (m, k))
    w = _operand("--weights", options.weights, options, (n, k))
    if options.preshuffled and w.scheme is None:
        raise ValueError(f"--preshuffled needs quantised weights, but --weights is {options.weights}")
    schemes = [SCHEMES[kind] for kind in (options.activations, options.weights) if kind in SCHEMES]
    if (options.fnuz or options.scales != "f32") and not schemes:
        raise ValueError("--fnuz and --scales need a quantised operand, but both are floats")
    if options.fnuz and not any(each.element is float8_e4m3fn for each in schemes):
        raise ValueError("--fnuz needs an operand in an FP8 scheme, but neither is")
    out = _DTYPES[options.activations if options.activations in _FLOATS else "bf16"]
    if options.out_dtype is not None:
        out = parse_dtype(options.out_dtype, "--out-dtype", _FLOATS)
    bias = None if options.bias is None else _unwritten(parse_dtype(options.bias, "--bias", _FLOATS), n)
    if options.preshuffled:
        w = w._replace(
            data=_unwritten(DTYPES[w.data.dtype.name], *shuffled_shape(w.data.shape)), packing=SHUFFLED
        )
    w = w._replace(rows=n, columns=k)
    return linear_program, {"x": x, "w": w, "bias": bias, "out": _unwritten(out, m, n)}


def _operand(option: str, kind: str, options: LinearOptions, shape: tuple[int, int]) -> QuantizedOperand:
    if kind not in SCHEMES:
        return QuantizedOperand(_unwritten(parse_dtype(kind, option, [*SCHEMES, *_FLOATS]), *shape))
    scheme = SCHEMES[kind]
    codes = float8_e4m3fnuz if options.fnuz and scheme.element is float8_e4m3fn else scheme.storage
    scales = _DTYPES[options.scales] if scheme.scale is float32 else scheme.scale
    data = _unwritten(codes, *scheme.data_shape(shape))
    return QuantizedOperand(data, _unwritten(scales, *scheme.scale_shape(shape)), scheme)
