"""Hopper's warpgroup matrix instructions. Each of the four warps computes, and waits for, its own 16 rows."""

import re

from terrazzo.verify.emulation.steps import Lanes, Unsupported
from terrazzo.verify.nvidia.native import ordering, panels, resources, state
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics import tensor_cores
from terrazzo.verify.nvidia.semantics.asynchronous.descriptors import Descriptor, Rows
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


def _descriptor(op: Operands, operand: Operand) -> Descriptor:
    steps, bits = op.steps, op.bits(operand, "b64")
    message = "lane {} has another descriptor than lane 0"
    steps.fail_if(bits != from_thread(bits, steps.zero), "divergence", message, steps.lane)
    return Descriptor.of(bits, Lanes(steps, state.RANK), is_tcgen05=False)


def _form(op: Operands) -> tuple[int, int, tuple[str, str, str]]:
    """Takes the shape and the types. Returns N, K, and the types of D, A and B."""
    shapes = [each for each in op.unread if re.fullmatch(r"m64n\d{1,3}k\d\d?", each)]
    shape, d = op.need(*shapes or ["m64n8k16"]), op.type(" ".join(_FACTORS))
    (_, n, k), a, b = map(int, re.findall(r"\d+", shape)), op.type(_FACTORS[d]), op.type(_FACTORS[d])
    are_alike = a == b or BITS[a] == BITS[b] == 8
    if k * BITS[a] != 256 or not are_alike or not 0 < n <= 256 or n % (16 if d == "s32" and n > 32 else 8):
        raise Unsupported(f"{shape} does not exist for .{a} and .{b}")
    return n, k, (d, a, b)


def _check_warp(op: Operands) -> None:
    op.whole_warp()
    steps, (x, y, z) = op.steps, (Lanes(op.steps, state.BLOCK + axis) for axis in range(3))
    is_alone = (Lanes(steps, state.WARP_IN_CTA) | 3) * state.LANES >= x * y * z
    steps.fail_if(is_alone, "divergence", "the warp is in no whole warpgroup")
    steps.fail_if(_has_fenced(op) != 1, "missing fence", "a warp's first wgmma needs a wgmma.fence before it")
    steps.do(resources.note_wgmma)


@instruction("wgmma.mma_async")
def _multiply(op: Operands) -> None:
    _check_warp(op)
    steps, (n, k, types) = op.steps, _form(op)
    is_in_registers, signs = isinstance(op.operands(4, 8)[1], Group), 2 * (types[0] != "s32")
    d, a, b, adds, *options = op.operands(4 + signs + (2 - is_in_registers) * (k == 16))
    if not (set(options[:signs]) <= {1, -1} and set(options[signs:]) <= {0, 1}):
        raise Malformed("the scales of A and B should be 1 or -1, and their transposes 0 or 1")
    transposes_a, transposes_b = (op.read(each, "u32") for each in [0, 0, *options[signs:]][-2:])

    if is_in_registers:
        tensor_cores.unpack_factor(op, panels.A, a, Element.of(types[1]), _ROWS, k)
    else:
        rows = Rows(steps.constant(_ROWS), (Lanes(steps, state.WARP_IN_CTA) & 3) * _ROWS)
        _descriptor(op, a).unpack(panels.A, Element.of(types[1]), rows, transposes_a)
    rows = Rows(steps.constant(n))
    _descriptor(op, b).unpack(panels.B, Element.of(types[2]), rows, transposes_b)
    tensor_cores.unpack_accumulator(op, d, types[0], _ROWS, n)
    product, negates = tensor_cores.rounding(90, True, k, types), options[:signs].count(-1) % 2
    product = product._replace(m=_ROWS, n=n, negates=negates, saturates=tensor_cores.saturates(op, types[0]))
    tensor_cores.accumulate(steps, product._replace(adds=op.read(adds, "pred")))
    tensor_cores.write_accumulator(op, d, types[0], _ROWS, n)
    held = [each for group in (d, a) if isinstance(group, Group) for each in group.items]
    op.lands_later(held, state.MATRIX)
