"""Warnings for arguments that send an operator down a slow path. Each is logged once."""

from terrazzo.diagnostics import warn_once
from terrazzo.formats.dtypes import float8_e4m3fn, int16
from terrazzo.formats.schemes import GROUP_WIDTHS
from terrazzo.ops.arguments import Form, Operand
from terrazzo.ops.gemm.gpu.kernel import CHUNK_BYTES
from terrazzo.ops.gemm.operands import DEPTH
from terrazzo.ops.inputs import Input
from terrazzo.runtime.devices import current_target


def warn_of_slow_weights(w: Operand, name: str, *, takes_columns: bool = False) -> None:
    """`takes_columns` says that the operator has a CPU schedule for column-major floats."""
    data, scheme, packing = w.form.data, w.form.scheme, w.form.packing
    if 0 in w.shape:
        return
    width, row_stride = w.slots[data.ndim], w.slots[2 * data.ndim - 1]
    remedy = "make it contiguous" if scheme is None else "call .packed() on it"
    if current_target(data.place).wave_size > 1:
        offsets = w.slots[0], width * data.dtype.itemsize, row_stride * data.dtype.itemsize
        if not data.has_unit_stride or any(each % CHUNK_BYTES for each in offsets):
            warn_once(
                "%s is copied on every call: a GPU needs rows of contiguous, aligned %d-byte chunks; %s",
                name,
                CHUNK_BYTES,
                remedy + ", and pad K" * (scheme is None),
            )
    elif not data.has_unit_stride and not (takes_columns and scheme is None and row_stride == 1):
        warn_once("%s is read an element at a time, since K is not its contiguous axis; %s", name, remedy)
    elif packing is not None and packing.has_nan:
        warn_once("%s has a NaN among its codes or scales, so it takes a slower decoder", name)
    if scheme is not None and (scheme.block[1] or DEPTH) < GROUP_WIDTHS[-1]:
        warn_once(
            "%s is in %s, whose groups are too narrow for the fast GEMM kernels, which need %d or more",
            name,
            scheme,
            GROUP_WIDTHS[-1],
        )


def _lacks_int16_products() -> bool:
    return current_target().matrix_atom(int16).operand_dtype is not int16


def warn_if_fast_is_ignored(w: Form) -> None:
    """Says nothing where the exact schedule is the quicker one: for few tokens, or with bf16 instructions."""
    target = current_target(w.data.place)
    if w.scheme is None or w.data.dtype is not float8_e4m3fn or (w.scheme.block[1] or DEPTH) < DEPTH:
        kind = w.data.dtype if w.scheme is None else f"{w.scheme} ({w.data.dtype})"
        warn_once(
            "precision='fast' is ignored for %s weights: it needs float8_e4m3fn in groups of 128 or more",
            kind,
        )
    elif target.wave_size > 1 or _lacks_int16_products():
        warn_once("precision='fast' is ignored on %s: it needs an x86 CPU with AVX2", target.name)


def warn_of_strided_cache(cache: Input) -> None:
    """For keys, values or latents, which are too large to copy and are read where they lie."""
    if cache.strides[-1] != 1 and cache.shape[-1] > 1 and 0 not in cache.shape:
        warn_once("%s is read an element at a time, since its last axis is not contiguous", cache.name)
