"""Advice for those who know Triton: our spelling of each of its names that we lack.

docs/guides/from-triton.md shows these tables, and a test keeps the two alike.
"""

import re
from collections.abc import Mapping

# Each key lists names, and each value completes "for Triton's NAME, ...".
NAMES = {
    "jit": "use `@tz.kernel`, or `@tz.function` for a helper",
    "constexpr const constexpr_type": "annotate with `tz.Const[int]`; globals are constants already",
    "arange": "use `tz.span(start, size)`",
    "load load_tensor_descriptor": "index the tensor: `x[rows, cols]`, or `x.load(index, fill, mask)`",
    "store store_tensor_descriptor": "assign: `x[rows, cols] = tile`, or `x.store(index, tile, mask)`",
    "make_block_ptr advance make_tensor_descriptor tensor_descriptor": (
        "index the tensor, which knows its shape and strides, with a `tz.span` on each axis"
    ),
    "range": "use Python's `range`",
    "static_range": "use `tz.unrolled`",
    "condition slice tuple to_tensor add sub mul fdiv div_rn": "use plain Python, such as `a / b`",
    "logical_and logical_or": "use `&` or `|`",
    "cast": "use `t.to(dtype)`, or `t.bitcast(dtype)`",
    "trans": "use `t.T`, or `tz.transpose(t, axes)`",
    "reshape view ravel squeeze": "use `t.reshape(*shape)`",
    "expand_dims unsqueeze": "use `t[:, None]`",
    "broadcast": "use `tz.broadcast_to(t, shape)`",
    "zeros_like": "use `tz.zeros(t.shape, t.dtype)`",
    "cat": "use `tz.concatenate(tiles, axis)`",
    "join interleave": "use `tz.stack((a, b), axis=-1)`, reshaped to interleave",
    "gather": "use `tz.take_along_axis(t, indices, axis)`",
    "associative_scan": "use `tz.scan(combine, t, axis)`",
    "reduce_or xor_sum": "use `tz.any`, or `tz.reduce(combine, t, axis)`",
    "bitonic_merge": "use `tz.sort`",
    "softmax": "divide `tz.exp(t - tz.max(t, axis, keepdims=True))` by its `tz.sum`",
    "dot_scaled": "use `tz.dot_mx`",
    "sqrt_rn": "use `tz.sqrt`",
    "umulhi": "use `a.to(tz.uint64) * b >> 32`, for `uint32`",
    "math extra": "use `tz.erf`, `tz.pow` and so on directly",
    "philox philox_impl uint_to_uniform_float pair_uniform_to_normal": "use `tz.randint` or `tz.randn`",
    "atomic_cas": "use `tz.atomic_compare_exchange(x, index, expected, value)`",
    "atomic_xchg atomic_store": "use `tz.atomic_exchange(x, index, value)`",
    "atomic_load atomic_poll": 'use `tz.atomic_add(x, index, 0, order="acquire")`, in a `while` to poll',
    "debug_barrier": "use `tz.barrier()`",
    "device_assert static_assert expect_zero": "use `assert`",
    "device_print static_print": "use `tz.print`, or `breakpoint()`",
    "inline_asm_elementwise": "declare a `tz.Atom`",
    "map_elementwise": "use `tz.where` in place of branches",
    "multiple_of max_contiguous max_constancy assume": "leave it out: launches are specialised on alignment",
    "swizzle2d": "compute the tile's place from `tz.program_id` with `divmod`",
    "target_info": "use `tz.target()`",
    "tensor block_type": "annotate with `tz.Tile`",
    "pointer_type pi32_t": "pass a `tz.Tensor`, or a `tz.Table` of them",
    "dtype void": "use `tz.DType`, or `None`",
    "element_ty": "use `x.dtype`, which is the elements'",
    "int1": "use `tz.bool_`",
    "float8e4nv": "use `tz.float8_e4m3fn`",
    "float8e4b8": "use `tz.float8_e4m3fnuz`",
    "float8e5": "use `tz.float8_e5m2`",
    "float8e4b15 float8e5b16": "load `tz.uint8` and decode it: there is no such dtype",
    "PropagateNan": "leave it out: NaN propagates, unless the kernel has `fast_math=True`",
    "TRITON_MAX_TENSOR_NUMEL": "keep a tile to 2**20 elements",
    "next_power_of_2": "use `1 << (n - 1).bit_length()`; a tile may have any size",
    "Config heuristics": "give `tz.autotune` dicts of constants, or compute them in a `@tz.program`",
    "language": "use `tz` itself",
}
KEYWORDS = {
    "num_warps": "call `tz.set_workgroup(threads)` as the kernel's first statement",
    "num_ctas": "call `tz.set_workgroup(threads, cluster)` as the kernel's first statement",
    "num_stages": "leave it out: the compiler pipelines loops, and `tz.Pipeline` takes `stages`",
    "maxnreg waves_per_eu matrix_instr_nonkdim kpack": "leave it out: the compiler chooses",
    "allow_tf32 input_precision max_num_imprecise_acc": "leave it out: there is no TF32",
    "acc out_dtype": "pass `accumulator=`, and convert the result with `.to(dtype)`",
    "other padding_option boundary_check": "pass `fill=` to `x.load`; the tensor's bounds are always checked",
    "cache_modifier eviction_policy volatile": "leave it out: there are no cache hints; poll with an atomic",
    "keep_dims": "pass `keepdims=`",
    "dim": "pass `axis=`",
    "return_indices": "call `tz.argmax` or `tz.argmin` too",
    "tie_break_left": "leave it out: the first of equal elements wins",
    "dtype": "convert the operand with `.to(dtype)`",
    "n_rounds": "leave it out: Philox has 10 rounds",
    "sem": "pass `order=`",
    "propagate_nan": "leave it out: NaN propagates, unless the kernel has `fast_math=True`",
    "bitcast": "use `t.bitcast(dtype)`",
}
# Triton's methods of a tile that are our functions of the same name.
_FUNCTIONS = """abs argmax argmin atomic_add atomic_and atomic_max atomic_min atomic_or atomic_xor
    broadcast_to cdiv ceil cos cumprod cumsum erf exp exp2 flip floor histogram log log2 max min reduce rsqrt
    sigmoid sin sort split sqrt sum"""


def _advice(table: Mapping[str, str], name: str) -> str:
    return next(
        (f"; for Triton's {name}, {text}" for names, text in table.items() if name in names.split()), ""
    )


def for_name(name: str) -> str:
    """Return a clause to end a message about this missing name, or nothing if it is not Triton's."""
    return _advice(NAMES, name)


def for_method(name: str) -> str:
    """As `for_name`, for a missing attribute of a tile."""
    return _advice({_FUNCTIONS: f"use the function `tz.{name}`", "permute": NAMES["trans"], **NAMES}, name)


def for_call(error: TypeError) -> str:
    """As `for_name`, for the error of a call that may have been given one of Triton's keywords."""
    keyword = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    return _advice(KEYWORDS, keyword[1]) if keyword else ""
