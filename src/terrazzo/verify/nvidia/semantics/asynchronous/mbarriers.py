"""`mbarrier`. In shared memory, a barrier's 8 bytes hold the number of its slot, and a mark."""

from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.steps import Lanes, Steps, Unsupported
from terrazzo.verify.nvidia.native import mbarriers, memory, state
from terrazzo.verify.nvidia.operands import Address, Operands
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.special_registers import cluster_size
from terrazzo.verify.nvidia.syntax import Name, Operand

_MARK = 0x7FBA551E


def _fault(steps: Steps) -> int:
    first, *_ = [steps.fault(*problem) for problem in mbarriers.PROBLEMS]
    return first


def shared_address(op: Operands, operand: Operand, space: str) -> Address:
    """Reads an address that has to be in shared memory, though it may be generic."""
    address = op.address(operand, space)
    if space:
        return address
    is_outside = (address.value.word(1) != state.SHARED_WINDOW) & op.active
    op.steps.fail_if(is_outside, "wild address", "lane {}'s address is not in shared memory", op.steps.lane)
    return Address(address.value.word(0), state.SHARED)


def barrier_address(op: Operands, operand: Operand, may_be_remote: bool = False) -> Address:
    """Takes an mbarrier instruction's space, type, order and scope. Every order counts as the strongest."""
    op.take("release", "acquire", "relaxed")
    op.take("cta", "cluster")
    op.type("b64")
    space = op.take("shared", "shared::cta", *["shared::cluster"] * may_be_remote)
    address = shared_address(op, operand, space)
    return address._replace(space=state.CLUSTER_SHARED) if may_be_remote and not space else address


def slots_at(address: Address, lanes: Lanes) -> Lanes:
    """Locates the barriers of some lanes, and gives their slots."""
    steps, counts = lanes.steps, lanes & 8
    steps.do(memory.locate, address.value, counts, 8, address.space, 0, 0)
    found = steps.make(transfers.load, counts, 2, rows=2)
    is_unknown = (found.word(1) != _MARK) | (found >= state.SPARE_STREAMS * cluster_size(steps))
    message = "there is no mbarrier at {:#x}: it was never initialised, or was invalidated or overwritten"
    steps.fail_if(is_unknown & lanes, "mbarrier", message, address.value)
    return found


def update(
    slots: Lanes,
    lanes: Lanes,
    arrivals: Lanes | int = 0,
    drops: Lanes | int = 0,
    due: Lanes | int = 0,
    queue: int = state.THREAD,
) -> Lanes:
    steps = slots.steps
    return steps.make(mbarriers.update, slots, steps.join(lanes, arrivals, drops, due), queue, _fault(steps))


def _count(op: Operands, operand: Operand, least: int) -> Lanes:
    count = op.read(operand, "u32")
    is_wrong = ((count < least) | (count > mbarriers.MAX_COUNT)) & op.active
    op.steps.fail_if(is_wrong, "mbarrier", f"its count is {{}}, not {least} to {mbarriers.MAX_COUNT}", count)
    return count


@instruction("mbarrier.init")
def _initialize(op: Operands) -> None:
    steps, (a, count), counts = op.steps, op.operands(2), op.active & 8
    address = barrier_address(op, a)
    steps.do(memory.locate, address.value, counts, 8, address.space, 1, 0)
    slots = steps.make(mbarriers.initialize, address.value, _count(op, count, 1), _fault(steps))
    steps.do(transfers.store, steps.join(slots, _MARK), counts)


@instruction("mbarrier.inval")
def _invalidate(op: Operands) -> None:
    slots_at(barrier_address(op, op.operands(1)[0]), op.active)
    op.steps.do(transfers.store, op.steps.join(0, 0), op.active & 8)


@instruction("mbarrier.expect_tx mbarrier.complete_tx")
def _expect(op: Operands) -> None:
    a, size = op.operands(2)
    slots, due = slots_at(barrier_address(op, a, may_be_remote=True), op.active), _count(op, size, 0)
    update(slots, op.active, due=due if op.name.endswith("expect_tx") else -due)


@instruction("mbarrier.arrive mbarrier.arrive_drop")
def _arrive(op: Operands) -> None:
    expects = op.take("expect_tx")
    token, a, *rest = op.operands(3) if expects or op.take("noComplete") else op.operands(2, 3)
    if "shared::cluster" in op.unread and token != Name("_"):
        raise Unsupported("an arrival in .shared::cluster has no result")
    slots = slots_at(barrier_address(op, a, may_be_remote=True), op.active)
    arrivals = _count(op, rest[0], 1) if rest and not expects else 1
    due = _count(op, rest[0], 0) if expects else 0
    phase = update(slots, op.active, arrivals, arrivals if op.name.endswith("drop") else 0, due)
    op.write(token, "b64", phase.to("u64"))


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(op: Operands) -> None:
    slots = slots_at(barrier_address(op, op.operands(1)[0]), op.active)
    update(slots, op.active, int(bool(op.take("noinc"))), queue=state.COPY)


@instruction("mbarrier.test_wait mbarrier.try_wait")
def _wait(op: Operands) -> None:
    d, a, phase, *_ = op.operands(3, 3 + op.name.endswith("try_wait"))
    slots = slots_at(barrier_address(op, a), op.active)
    parity = op.bits(phase, "u32" if op.take("parity") else "b64")
    op.write(d, "pred", op.steps.make(mbarriers.test, slots, parity, _fault(op.steps)))
