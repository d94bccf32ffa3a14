"""Terrazzo: a Python kernel language, and low-precision LLM operators written in it."""

from functools import cache as _cache
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from terrazzo import formats, layout, moves
from terrazzo.formats.dtypes import (
    DType,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from terrazzo.host import provider as _provider
from terrazzo.lang import triton_names as _triton_names
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.values import Index, Scalar, Tile, Value, Vector
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.builtins import unrolled
from terrazzo.lang.frontend.functions import Const, function
from terrazzo.lang.hardware.atoms import Atom, CopyAtom, MatrixAtom
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.dots import dot, dot_mx
from terrazzo.lang.ops.grid import (
    barrier,
    barrier_arrive,
    barrier_wait,
    lane_id,
    num_programs,
    num_workers,
    program_id,
    set_workgroup,
    shuffle,
    target,
    thread_id,
    wave_id,
    wave_shuffle,
)
from terrazzo.lang.ops.indices import Lanes, Span, lanes, span
from terrazzo.lang.ops.instructions import (
    await_copies,
    commit_copies,
    schedule_fence,
    schedule_group,
    set_priority,
)
from terrazzo.lang.ops.maths import (
    abs,
    acos,
    arccos,
    arcsin,
    arctan,
    arctan2,
    asin,
    atan,
    atan2,
    cdiv,
    ceil,
    clamp,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    pow,
    power,
    rint,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tan,
    tanh,
)
from terrazzo.lang.ops.memory import (
    atomic_add,
    atomic_and,
    atomic_compare_exchange,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    prefetch,
    private,
    shared,
    workspace,
)
from terrazzo.lang.ops.messages import print, require
from terrazzo.lang.ops.pipeline import Feed, Pipeline, can_feed
from terrazzo.lang.ops.random import rand, rand4x, randint, randint4x, randn, randn4x
from terrazzo.lang.ops.reductions import all, any, argmax, argmin, max, min, reduce, sum
from terrazzo.lang.ops.scans import cumprod, cumsum, histogram, scan
from terrazzo.lang.ops.slices import concatenate, flip, split, stack, take_along_axis
from terrazzo.lang.ops.sorting import argsort, sort, topk
from terrazzo.lang.ops.tiles import broadcast_to, convert, full, transpose, zeros
from terrazzo.lang.ops.vectors import concat, permute, splat, vector
from terrazzo.lang.ops.views import Tensor
from terrazzo.lang.warps.buffers import swizzled_shared
from terrazzo.lang.warps.mbarriers import Mbarrier, mbarriers
from terrazzo.lang.warps.ring import Ring
from terrazzo.lang.warps.roles import Role, run_roles
from terrazzo.lang.warps.scheduler import TileScheduler, persistent_grid
from terrazzo.lang.warps.tensor_maps import RowGather, TensorMap, await_stores, can_map
from terrazzo.lang.warps.tensor_memory import Accumulator, scale_layout, tensor_memory
from terrazzo.layout import Layout

# The rest is imported on first use, so that a program pays only for the parts that it takes.
if TYPE_CHECKING:
    from terrazzo import verify
    from terrazzo.engine.engine import Engine
    from terrazzo.engine.sampling import SamplingParams
    from terrazzo.host.operands import Operand
    from terrazzo.host.operator import operator
    from terrazzo.integrations.transformers import load_model
    from terrazzo.runtime import get_num_threads, kernel, program, set_num_threads, synchronize
    from terrazzo.runtime.streams.dispatch import copy
    from terrazzo.runtime.streams.graph import Graph
    from terrazzo.runtime.streams.profiles import profile
    from terrazzo.runtime.streams.races import RaceError, check_streams
    from terrazzo.runtime.streams.stream import Event, Stream
    from terrazzo.runtime.tables import Table
    from terrazzo.runtime.tuning import autotune
    from terrazzo.verify.binaries import emulate
    from terrazzo.verify.simulator import simulate

    # isort: split
    # Operators are written with the names above, and a bundle runs these imports in this order.
    from terrazzo import ops
    from terrazzo.ops import QuantizedOperand, QuantizedTensor, quantize
else:
    _HOMES = {
        "engine.engine": ("Engine",),
        "engine.sampling": ("SamplingParams",),
        "host.operands": ("Operand",),
        "host.operator": ("operator",),
        "integrations.transformers": ("load_model",),
        "ops": ("QuantizedOperand", "QuantizedTensor", "quantize"),
        "runtime": ("get_num_threads", "kernel", "program", "set_num_threads", "synchronize"),
        "runtime.streams.dispatch": ("copy",),
        "runtime.streams.graph": ("Graph",),
        "runtime.streams.profiles": ("profile",),
        "runtime.streams.races": ("RaceError", "check_streams"),
        "runtime.streams.stream": ("Event", "Stream"),
        "runtime.tables": ("Table",),
        "runtime.tuning": ("autotune",),
        "verify.binaries": ("emulate",),
        "verify.simulator": ("simulate",),
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(_import_module(f"terrazzo.{home}"), name)
                return globals()[name]
        if advice := _triton_names.for_name(name):
            raise AttributeError(f"module 'terrazzo' has no attribute {name!r}{advice}")
        return moves.submodule(__name__, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


moves.install()
_provider.install(_cache(lambda: _import_module("terrazzo.runtime.provider").JIT))

__all__ = [
    "Accumulator",
    "Atom",
    "CompileError",
    "Const",
    "CopyAtom",
    "DType",
    "Engine",
    "Event",
    "Feed",
    "Graph",
    "Index",
    "Lanes",
    "Layout",
    "MatrixAtom",
    "Mbarrier",
    "Operand",
    "Pipeline",
    "QuantizedOperand",
    "QuantizedTensor",
    "RaceError",
    "Ring",
    "Role",
    "RowGather",
    "SamplingParams",
    "Scalar",
    "Span",
    "Stream",
    "Table",
    "Target",
    "Tensor",
    "TensorMap",
    "Tile",
    "TileScheduler",
    "Value",
    "Vector",
    "abs",
    "acos",
    "all",
    "any",
    "arccos",
    "arcsin",
    "arctan",
    "arctan2",
    "argmax",
    "argmin",
    "argsort",
    "asin",
    "atan",
    "atan2",
    "atomic_add",
    "atomic_and",
    "atomic_compare_exchange",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "autotune",
    "await_copies",
    "await_stores",
    "barrier",
    "barrier_arrive",
    "barrier_wait",
    "bfloat16",
    "bool_",
    "broadcast_to",
    "can_feed",
    "can_map",
    "cdiv",
    "ceil",
    "check_streams",
    "clamp",
    "commit_copies",
    "concat",
    "concatenate",
    "convert",
    "copy",
    "cos",
    "cumprod",
    "cumsum",
    "dot",
    "dot_mx",
    "emulate",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "flip",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "floor",
    "fma",
    "formats",
    "full",
    "function",
    "get_num_threads",
    "histogram",
    "int8",
    "int16",
    "int32",
    "int64",
    "isnan",
    "kernel",
    "lane_id",
    "lanes",
    "layout",
    "load_model",
    "log",
    "log1p",
    "log2",
    "max",
    "maximum",
    "mbarriers",
    "min",
    "minimum",
    "num_programs",
    "num_workers",
    "operator",
    "ops",
    "permute",
    "persistent_grid",
    "pow",
    "power",
    "prefetch",
    "print",
    "private",
    "profile",
    "program",
    "program_id",
    "quantize",
    "rand",
    "rand4x",
    "randint",
    "randint4x",
    "randn",
    "randn4x",
    "reduce",
    "require",
    "rint",
    "rsqrt",
    "run_roles",
    "scale_layout",
    "scan",
    "schedule_fence",
    "schedule_group",
    "set_num_threads",
    "set_priority",
    "set_workgroup",
    "shared",
    "shuffle",
    "sigmoid",
    "simulate",
    "sin",
    "sort",
    "span",
    "splat",
    "split",
    "sqrt",
    "stack",
    "sum",
    "swizzled_shared",
    "synchronize",
    "take_along_axis",
    "tan",
    "tanh",
    "target",
    "tensor_memory",
    "thread_id",
    "topk",
    "transpose",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unrolled",
    "vector",
    "verify",
    "wave_id",
    "wave_shuffle",
    "where",
    "workspace",
    "zeros",
]
