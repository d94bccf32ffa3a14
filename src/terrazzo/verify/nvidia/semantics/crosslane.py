"""Instructions that exchange values among a warp's lanes: shuffles, votes, matches and reductions."""

import operator
from collections.abc import Callable

from terrazzo.verify.emulation.arithmetic import largest, smallest, trailing_zeros
from terrazzo.verify.emulation.native.rows import POISON
from terrazzo.verify.emulation.steps import Lanes, ballot, where
from terrazzo.verify.nvidia.native.state import LANES
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.syntax import Operand

_REDUCTIONS: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": Lanes.minimum,
    "max": Lanes.maximum,
}


def _present(op: Operands, members: Operand) -> Lanes:
    """Waits for the members, and returns the set of those that have not exited."""
    return op.converge(members) & ballot(op.active).word(0)


def _of_lane(x: Lanes, lane: Lanes) -> Lanes:
    words = [x.word(at).from_lane(lane) for at in range(x.width // 32)]
    return (words[0] if len(words) == 1 else x.steps.join(*words)).view(x.kind)


@instruction("activemask")
def _active_mask(op: Operands) -> None:
    op.write(op.operands(1)[0], op.type("b32"), ballot(op.active).word(0))


@instruction("elect.sync")
def _elect(op: Operands) -> None:
    d, members = op.operands(2)
    (number, is_leader), leader = op.pair(d), trailing_zeros(_present(op, members))
    op.write(number, "b32", leader)
    op.write(is_leader, "pred", leader == op.steps.lane)


@instruction("shfl.sync")
def _shuffle(op: Operands) -> None:
    mode, type, (d, a, b, c, members) = op.need("up", "down", "bfly", "idx"), op.type("b32"), op.operands(5)
    present, lane = _present(op, members), op.steps.lane.view("i32")
    offset, bounds = op.bits(b, type) & 31, op.bits(c, type)
    segment = bounds >> 8 & 31
    first = lane & segment
    limit = first | bounds & 31 & ~segment
    if mode == "idx":
        source = first | offset & ~segment
    else:
        source = {"up": operator.sub, "down": operator.add, "bfly": operator.xor}[mode](lane, offset)
    is_valid = source >= limit if mode == "up" else source <= limit
    source = where(is_valid, source, lane)
    value, valid = op.pair(d)
    op.write(value, type, where(present >> source & 1 == 0, POISON, op.bits(a, type).from_lane(source)))
    op.write(valid, "pred", is_valid)


@instruction("vote.sync")
def _vote(op: Operands) -> None:
    mode, (d, a, members) = op.need("ballot", "all", "any", "uni"), op.operands(3)
    present = _present(op, members)
    yes = ballot(op.read(a, "pred")).word(0) & present
    if mode == "ballot":
        op.write(d, op.type("b32"), yes)
    else:
        everyone, anyone = yes == present, yes != 0
        op.write(
            d, op.type("pred"), everyone if mode == "all" else anyone if mode == "any" else everyone | ~anyone
        )


@instruction("match")
def _match(op: Operands) -> None:
    op.need("sync")
    mode, type, (d, a, members) = op.need("any", "all"), op.type("b32 b64"), op.operands(3)
    present, x, same = _present(op, members), op.bits(a, type), op.steps.zero
    for lane in range(LANES):
        same |= (x == _of_lane(x, op.steps.constant(lane))) & 1 << lane
    same, (mask, agree) = same & present, op.pair(d)
    op.write(mask, "b32", same if mode == "any" else present & (same == present))
    op.write(agree, "pred", same == present)


@instruction("redux.sync")
def _reduce(op: Operands) -> None:
    name, (d, a, members) = op.need(*_REDUCTIONS), op.operands(3)
    type = op.type({"add": "s32 u32", "min": "s32 u32 f32", "max": "s32 u32 f32"}.get(name, "b32"))
    present, x, combine = _present(op, members), op.read(a, type), _REDUCTIONS[name]
    if type == "f32":
        x = abs(x) if op.take("abs") else x
        combine = combine if op.take("NaN") else smallest if name == "min" else largest
    total = x
    for distance in range(1, LANES):
        other = op.steps.lane ^ distance
        total = where(present >> other & 1 == 0, total, combine(total, _of_lane(x, other)))
    op.write(d, type, total)
