"""The GEMM operators: `linear`, its batched and grouped forms, and `linear_transposed` for its gradient."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import terrazzo as tz
from terrazzo.diagnostics import warn_once
from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float8_e4m3fnuz, int8, int16
from terrazzo.formats.schemes import GROUP_WIDTHS
from terrazzo.host.operands import FLOATS, Operand, either, surely
from terrazzo.host.programs import BoundCall, is_dry_run
from terrazzo.host.provider import can_compile, current_target, fastest, tunes_operators
from terrazzo.ops.checks import INDICES, DTypeLike, one_of, result_dtype
from terrazzo.ops.gemm.cpu.dispatch import CpuOverride
from terrazzo.ops.gemm.gpu.configs import overrides_for
from terrazzo.ops.gemm.gpu.mainloop import CHUNK_BYTES
from terrazzo.ops.gemm.operands import BLOCK_K
from terrazzo.ops.gemm.program import linear_program, stacked_linear_program, transposed_program
from terrazzo.ops.packing import check_packed_for
from terrazzo.ops.quantized_tensor import QuantizedOperand, refuse_hidden_gradient

# Above this M, a CPU has no GEMV to choose instead of the blocked GEMM.
_MAX_TUNED_CPU_M = 32
PRECISIONS = "exact", "fast", "int8"
# By `linear_program`'s `fast`: how far results may differ, since one schedule rounds and the other may not.
_TUNING_TOLERANCES = {True: 1e-2, "int8": 5e-2}


def _with_gradient(x: Any, w: Any, bias: Any, out_dtype: Any, precision: str) -> Any:
    if can_compile():
        from terrazzo.ops.gemm.autograd import Linear

        refuse_hidden_gradient(x, "x")
        forward = partial(linear, out_dtype=out_dtype, precision=precision)
        return Linear.apply(x, w, bias, forward, linear_transposed)  # type: ignore[no-untyped-call]
    raise ValueError("an argument requires a gradient, which a bundle does not have; use torch.no_grad()")


@tz.operator(autograd=_with_gradient)
def linear(
    x: Operand | QuantizedOperand,
    w: Operand | QuantizedOperand,
    bias: Operand | None = None,
    out_dtype: DTypeLike | None = None,
    precision: str = "exact",
) -> Operand:
    """`x @ w.T + bias`, summed in float32. Under PyTorch's autograd, each float tensor has a gradient.

    Args:
        x: The activations, [..., K]: a float32, bfloat16 or float16 tensor, or a `QuantizedTensor`.
        w: The weights, [N, K]: a float tensor or a `QuantizedTensor`, which is fastest when packed.
        bias: A float tensor [N].
        out_dtype: The result's dtype; by default x's, or bfloat16 if x is quantised.
        precision: "exact"; or, where that is quicker, "fast" to allow a CPU's 16-bit integer arithmetic and
            a GPU's short FP8 sums, or "int8" to let a CPU round x and 8-bit weights to int8 in groups of 32.

    Returns:
        A new tensor [..., N], of x's library and on its device.
    """
    one_of(precision, "precision", PRECISIONS)
    x, w = check_activations(x), check_weights(w)
    if len(w.shape) != 2:
        raise ValueError(f"w has shape {w.shape}; it should be a matrix, [N, K]")
    if bias is not None and bias.check(...).ndim != 1:
        raise ValueError(f"bias has shape {bias.shape}; it should have one axis, [N]")
    rows = _as_rows(x)
    out = x.empty((*x.shape[:-1], w.rows), product_dtype(x, out_dtype))
    warn_of_slow_weights(w, takes_columns=True)
    precision = precision_for(w, precision)
    fast = {"exact": False, "fast": True}.get(precision, precision)
    if tunes_operators() and not is_dry_run():
        _tuned_linear(rows, w, bias, out.flatten(), fast).run()
    else:
        linear_program(rows, w, bias, out.flatten(), fast)
    return out


@tz.operator
def batched_linear(
    x: Operand | QuantizedOperand,
    w: Operand | QuantizedOperand,
    bias: Operand | None = None,
    out_dtype: DTypeLike | None = None,
) -> Operand:
    """A batched GEMM: `x[b] @ w[b].T + bias[b]` for each b. It has no gradient.

    Args:
        x: [B, M, K]: a float32, bfloat16 or float16 tensor, or a `QuantizedTensor`.
        w: [B, N, K]: a float tensor or a `QuantizedTensor`.
        bias: A float tensor, [B, N] or [N].
        out_dtype: The result's dtype; by default x's, or bfloat16 if x is quantised.

    Returns:
        A new tensor [B, M, N].
    """
    return _stacked_linear(check_activations(x), check_weights(w), None, bias, out_dtype)


@tz.operator
def grouped_linear(
    x: Operand | QuantizedOperand,
    w: Operand | QuantizedOperand,
    group_sizes: Operand,
    bias: Operand | None = None,
    out_dtype: DTypeLike | None = None,
) -> Operand:
    """A grouped GEMM: for each g, the next `group_sizes[g]` rows of x times `w[g].T`. It has no gradient.

    Args:
        x: [M, K]: a float32, bfloat16 or float16 tensor, or a `QuantizedTensor`.
        w: [G, N, K]: a float tensor or a `QuantizedTensor`.
        group_sizes: The number of rows in each group, [G], in int32 or int64 and on x's device.
        bias: A float tensor, [G, N] or [N].
        out_dtype: The result's dtype; by default x's, or bfloat16 if x is quantised.

    Returns:
        A new tensor [M, N]. Its rows after the last group are zeros.
    """
    return _stacked_linear(check_activations(x), check_weights(w), group_sizes, bias, out_dtype)


@tz.operator
def linear_transposed(
    x: Operand, w: Operand | QuantizedOperand, out_dtype: DTypeLike | None = None
) -> Operand:
    """`x @ w`, for floats x of shape [..., N], and w of shape [N, K] in any form that `linear` takes."""
    N, w = x.check(..., "N").shape[-1], check_weights(w)
    if len(w.shape) != 2 or surely(w.rows != N):
        raise ValueError(f"w has shape {w.shape}; it should be [{N}, K]")
    out = x.empty((*x.shape[:-1], w.columns), result_dtype(out_dtype, x.dtype))
    transposed_program(x.flatten(), w, out.flatten())
    return out


def _stacked_linear(
    x: QuantizedOperand,
    w: QuantizedOperand,
    group_sizes: Operand | None,
    bias: Operand | None,
    out_dtype: DTypeLike | None,
) -> Operand:
    if len(w.shape) != 3:
        raise ValueError(f"w has shape {w.shape}; it should be a stack of matrices, with three axes")
    count, N, K = w.shape
    batch = (count,) if group_sizes is None else ()
    if len(x.shape) != len(batch) + 2 or _differ((*x.shape[:-2], x.shape[-1]), (*batch, K)):
        wanted = ", ".join(map(str, (*batch, "M", K)))
        raise ValueError(f"x has shape {x.shape}; for w of shape {w.shape} it should be [{wanted}]")
    if bias is not None and _differ(bias.check(...).shape, (N,)) and _differ(bias.shape, (count, N)):
        raise ValueError(f"bias has shape {bias.shape}; it should be {(count, N)} or {(N,)}")
    if group_sizes is not None:
        group_sizes.check(count, dtypes=INDICES)
    out = x.empty((*x.shape[:-1], N), product_dtype(x, out_dtype))
    warn_of_slow_weights(w, takes_columns=True)
    stacked_linear_program(x, w, group_sizes, bias, out)
    return out


def _differ(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(shape) != len(wanted) or any(surely(a != b) for a, b in zip(shape, wanted, strict=True))


def _overrides(target: tz.Target, M: int) -> Sequence[object]:
    """The departures from a target's shipped schedule that the tuner tries."""
    if can_compile():
        on_cpu = [CpuOverride(0), CpuOverride(_MAX_TUNED_CPU_M)] if M <= _MAX_TUNED_CPU_M else []
        return overrides_for(target.name) if target.is_gpu else on_cpu
    return []


def _tuned_linear(
    x: QuantizedOperand, w: QuantizedOperand, bias: Operand | None, out: Operand, fast: bool | str
) -> BoundCall:
    """The call of `linear_program` with the fastest override for these sizes. No override wins ties."""

    def prepare(candidate: Mapping[str, Any]) -> BoundCall:
        return linear_program.prepare(x, w, bias, out, fast, **candidate)

    (M, N), overrides = out.shape, _overrides(current_target(out.device), out.shape[0])
    if not overrides or not M * N:
        return prepare({})
    candidates = [{"configs": each} for each in (None, *overrides)]
    sizes = M, f"N={N}", f"K={w.columns}"
    return fastest("linear", candidates, prepare, sizes, _TUNING_TOLERANCES.get(fast))


# Checks of a GEMM's operands, which the MoE shares


def check_weights(w: Operand | QuantizedOperand) -> QuantizedOperand:
    """Check that an operand is floats or quantised, and is packed for this target if it is packed."""
    if isinstance(w, QuantizedOperand):
        if w.packing is not None and not w.data.is_fake:
            check_packed_for(w.packing, w.data.device)
        return QuantizedOperand._make(w)
    if w.dtype not in FLOATS:
        hint = f", or {w.name} should be a QuantizedTensor" * (w.dtype.bits == 8)
        raise TypeError(f"the dtype of {w.name} is {w.dtype}; it should be {either(FLOATS)}{hint}")
    rows, columns = (1, 1, *w.shape)[-2:]
    return QuantizedOperand(w, rows=rows, columns=columns)


def check_activations(x: Operand | QuantizedOperand) -> QuantizedOperand:
    """Check that an operand is floats, or is quantised and hides no gradient. Packed codes are unpacked."""
    refuse_hidden_gradient(x, "x")
    return check_weights(x.unpacked() if isinstance(x, QuantizedOperand) else x)


def product_dtype(x: QuantizedOperand, out_dtype: DTypeLike | None) -> tz.DType:
    """The dtype of a product whose left operand is x."""
    return result_dtype(out_dtype, x.data.dtype if x.scheme is None else bfloat16)


def _as_rows(x: QuantizedOperand) -> QuantizedOperand:
    """Activations with their leading axes merged."""
    if x.scheme is None:
        return QuantizedOperand(x.data.flatten())
    has_tensor_scale = x.extra is not None and x.scheme.extra == "tensor_scale"
    if len(x.shape) > 2 and (x.scheme.block[0] != 1 or has_tensor_scale):
        raise ValueError(
            f"x has shape {x.shape}; in {x.scheme}, whose scales span rows, it should be a matrix"
        )
    return QuantizedOperand(x.data.flatten(), x.scale.flatten(), x.scheme, x.extra and x.extra.flatten())


def warn_of_slow_weights(w: QuantizedOperand, *, takes_columns: bool = False) -> None:
    """Warn once of weights that take a slow path. With `takes_columns`, column-major floats do not."""
    data, scheme, name = w.data, w.scheme, w.name
    if data.is_fake or 0 in w.shape:
        return
    is_contiguous, row_stride = data.signature.has_unit_stride, data.strides[-2]
    remedy = "make it contiguous" if scheme is None else "call .packed() on it"
    if current_target(data.device).is_gpu:
        offsets = data.slots[0], data.shape[-1] * data.dtype.itemsize, row_stride * data.dtype.itemsize
        if not is_contiguous or any(each % CHUNK_BYTES for each in offsets):
            warn_once(
                "%s is copied on every call: a GPU needs rows of contiguous, aligned %d-byte chunks; %s",
                name,
                CHUNK_BYTES,
                remedy + ", and pad K" * (scheme is None),
            )
    elif not is_contiguous and not (takes_columns and scheme is None and row_stride == 1):
        warn_once("%s is read an element at a time, since K is not its contiguous axis; %s", name, remedy)
    elif w.packing is not None and w.packing.has_nan:
        warn_once("%s has a NaN among its codes or scales, so it takes a slower decoder", name)
    if scheme is not None and (scheme.block[1] or BLOCK_K) < GROUP_WIDTHS[-1]:
        warn_once(
            "%s is in %s, whose groups are too narrow for the fast GEMM kernels, which need %d or more",
            name,
            scheme,
            GROUP_WIDTHS[-1],
        )


def precision_for(w: QuantizedOperand, precision: str) -> str:
    """The precision to compile for. Warns once if these weights or this target have no schedule for it."""
    if precision == "exact" or w.data.is_fake:
        return precision
    target, dtype = current_target(w.data.device), w.data.dtype
    group = 0 if w.scheme is None else w.scheme.block[1] or BLOCK_K
    if precision == "fast":
        suits, needs = dtype is float8_e4m3fn and group >= BLOCK_K, "float8_e4m3fn in groups of 128 or more"
    else:
        suits = dtype is not float8_e4m3fnuz and group >= GROUP_WIDTHS[-1]
        needs = f"float8_e4m3fn, int8 or 4-bit codes, in groups of {GROUP_WIDTHS[-1]} or more"
    if not suits:
        form = dtype if w.scheme is None else f"{w.scheme} ({dtype})"
        warn_once("precision=%r is ignored for %s weights: it needs %s", precision, form, needs)
    # A bundle's target does not list its atoms.
    elif (target.is_gpu and precision == "int8") or (can_compile() and not _serves(target, precision)):
        other = "an Arm CPU with dotprod" if precision == "int8" else "a GPU with short FP8 sums"
        warn_once(
            "precision=%r is ignored on %s: it needs an x86 CPU with AVX2, or %s",
            precision,
            target.name,
            other,
        )
    # Released bundles have a variant for "fast" with any float8_e4m3fn weights, on any target.
    is_kept = dtype is float8_e4m3fn if precision == "fast" else suits and not target.is_gpu
    return precision if is_kept else "exact"


def _serves(target: tz.Target, precision: str) -> bool:
    """Whether a target has a schedule for a lower precision."""
    if target.is_gpu:
        return has_short_fp8_sums(target)
    return not matrix_dtypes(target).isdisjoint((int16, int8) if precision == "int8" else (int16,))


def has_short_fp8_sums(target: tz.Target) -> bool:
    """Whether a GPU's fastest FP8 instruction sums with fewer bits than float32 has."""
    atoms = [each for each in target.atoms if isinstance(each, tz.MatrixAtom)]
    return any(each.promotes_every for each in target.warpgroup_atoms) or not all(a.is_exact for a in atoms)


def matrix_dtypes(target: tz.Target) -> set[tz.DType]:
    """The operand types that a target has matrix atoms for. With int16, x86 has byte products too."""
    return {each.operand_dtype for each in target.atoms if isinstance(each, tz.MatrixAtom)}
