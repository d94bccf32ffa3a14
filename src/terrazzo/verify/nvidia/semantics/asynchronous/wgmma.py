"""Hopper's warpgroup matrix instructions. Each of the four warps computes, and waits for, its own 16 rows."""

import re

from terrazzo.verify.emulation.native import products
from terrazzo.verify.emulation.steps import Lanes, Unsupported
from terrazzo.verify.nvidia.native import ordering, state
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics import tensor_cores
from terrazzo.verify.nvidia.semantics.asynchronous.descriptors import Descriptor
from terrazzo.verify.nvidia.semantics.asynchronous.loops import from_thread
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.semantics.tensor_cores import Element
from terrazzo.verify.nvidia.syntax import BITS, Group, Malformed, Operand

_ROWS = 16
_FACTORS = {"f32": "f16 bf16 tf32 e4m3 e5m2", "f16": "f16 e4m3 e5m2", "s32": "s8 u8"}


def _has_fenced(op: Operands) -> Lanes:
    return Lanes(op.steps, op.storage.row_of(op.storage.has_fenced))


@instruction("wgmma.fence")
def _fence(op: Operands) -> None:
    op.whole_warp()
    _has_fenced(op).assign(1)


@instruction("wgmma.commit_group")
def _commit(op: Operands) -> None:
    op.whole_warp()
    op.steps.do(ordering.commit, state.MATRIX)


@instruction("wgmma.wait_group")
def _wait(op: Operands) -> None:
    op.whole_warp()
    op.steps.do(ordering.retire, state.MATRIX, op.immediate(op.operands(1)[0]))


def _unpack_shared(
    op: Operands, operand: Operand, to: int, type: str, first: Lanes, rows: int, transposes: Operand
) -> None:
    steps, bits = op.steps, op.bits(operand, "b64")
    message = "lane {} has another descriptor than lane 0"
    steps.fail_if(bits != from_thread(bits, steps.zero), "divergence", message, steps.lane)
    descriptor = Descriptor.of(bits, is_tcgen05=False)
    descriptor.unpack(
        to, Element.of(type), first, steps.constant(rows), steps.constant(op.immediate(transposes))
    )


@instruction("wgmma.mma_async")
def _multiply(op: Operands) -> None:
    op.whole_warp()
    steps, shape = (
        op.steps,
        op.need(*(each for each in op.unread if re.fullmatch(r"m64n\d{1,3}k\d\d?", each)), "m64nNkK"),
    )
    result = op.type(" ".join(_FACTORS))
    types, (_, n, k) = (
        (op.type(_FACTORS[result]), op.type(_FACTORS[result])),
        map(int, re.findall(r"\d+", shape)),
    )
    bits, step = BITS[types[0]], 16 if result == "s32" and n > 32 else 8
    if (
        k * bits != 256
        or BITS[types[1]] != bits
        or n % step
        or not 0 < n <= 256
        or (bits > 8 and len(set(types)) > 1)
    ):
        raise Unsupported(f"{shape} does not exist for .{types[0]} and .{types[1]}")
    is_in_registers = isinstance(op.operands(4, 8)[1], Group)
    signs, transposes = 2 * (result != "s32"), (2 - is_in_registers) * (bits == 16)
    d, a, b, adds, *options = op.operands(4 + signs + transposes)
    if not (set(options[:signs]) <= {1, -1} and set(options[signs:]) <= {0, 1}):
        raise Malformed("the scales of A and B should be 1 or -1, and their transposes 0 or 1")
    transposes_a, transposes_b = [0, 0, *options[signs:]][-2:]

    warp = Lanes(steps, state.WARP_IN_CTA)
    threads = Lanes(steps, state.BLOCK) * Lanes(steps, state.BLOCK + 1) * Lanes(steps, state.BLOCK + 2)
    steps.fail_if((warp | 3) * state.LANES >= threads, "divergence", "the warp is in no whole warpgroup")
    steps.fail_if(
        _has_fenced(op) != 1, "missing fence", "the warp's first wgmma needs a wgmma.fence before it"
    )
    if is_in_registers:
        tensor_cores.unpack_factor(op, products.A, a, Element.of(types[0]), _ROWS, k)
    else:
        _unpack_shared(op, a, products.A, types[0], (warp & 3) * _ROWS, _ROWS, transposes_a)
    _unpack_shared(op, b, products.B, types[1], steps.zero, n, transposes_b)
    tensor_cores.unpack_accumulator(op, d, result, _ROWS, n)
    product = tensor_cores.rounding(op.storage.module.target.number, True, k, (result, *types))
    negates = options[:signs].count(-1) % 2
    tensor_cores.accumulate(
        steps, product._replace(m=_ROWS, n=n, adds=op.read(adds, "pred"), negates=negates)
    )
    tensor_cores.write_accumulator(op, d, result, _ROWS, n)
    op.lands_later(
        [each for group in (d, a) if isinstance(group, Group) for each in group.items], state.MATRIX
    )
