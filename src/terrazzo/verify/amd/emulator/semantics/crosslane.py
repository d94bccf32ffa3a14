"""Instructions that move values between lanes, or pick a register at run time."""

from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.emulator.semantics.table import alu, instruction
from terrazzo.verify.amd.isa.instructions import M0
from terrazzo.verify.emulation.arithmetic import trailing_zeros
from terrazzo.verify.emulation.native import crosslane
from terrazzo.verify.emulation.steps import Lanes, Unsupported, ballot, where


def _read_lane(x: Lanes, lane: Lanes) -> Lanes:
    return x.from_lane(lane & x.steps.lanes - 1)


def _read_active_lane(x: Lanes, lane: Lanes) -> Lanes:
    return _read_lane(x & Lanes(x.steps, state.ACTIVE), lane)


def _first_active_lane(x: Lanes) -> Lanes:
    return _read_lane(x, trailing_zeros(ballot(Lanes(x.steps, state.ACTIVE))).view("i32").maximum(0))


alu("v_readlane_b32", "T T -> T", _read_lane)
alu("v_readfirstlane_b32", "T -> T", _first_active_lane)
alu("v_permlane64_b32", "T -> T", lambda x: _read_lane(x, x.steps.lane ^ 32))


@instruction("v_writelane_b32")
def _write_lane(op: Operands) -> None:
    op.mask = op.steps.lane == op.read(2, "u32") & op.steps.lanes - 1
    op.put(0, op.read(1, "u32"))


@instruction("v_permlane{,x}16{,_var}_b32")
def _permute_in_rows(op: Operands) -> None:
    steps, opcode, value, picks = op.steps, op.instruction.opcode, op.read(1, "u32"), op.read(2, "u32")
    if "var" not in opcode:
        picks = where(steps.lane & 8 == 0, picks, op.read(3, "u32")) >> steps.lane * 4
    source = (steps.lane & ~15) ^ (16 if "x16" in opcode else 0) | picks & 15
    fetches_inactive, reads_zero = op.selector("op_sel", 0), op.selector("op_sel", 1)
    valid = steps.all if fetches_inactive else steps.active.from_lane(source)
    op.mask = op.mask if reads_zero else op.mask & valid
    op.put(0, value.from_lane(source) & valid)


@instruction("v_permlane{16,32}_swap_b32")
def _swap_rows(op: Operands) -> None:
    """`v_permlane*_swap`: swaps the first register's odd rows of lanes with the second's even rows."""
    distance = 16 if "lane16" in op.instruction.opcode else 32
    first, second = op.rows(0, 1), op.rows(1, 1)
    is_even, partner = op.steps.lane & distance == 0, op.steps.lane ^ distance
    for name in ("fi", "bound_ctrl"):
        op.modifier(name)
    # Each write covers only the rows that move, since both operands may name one register.
    for index, lanes, value in ((0, ~is_even, second), (1, is_even, first)):
        op.mask = op.steps.active & lanes
        op.put(index, _read_lane(value, partner))


def _returns_through_lds(op: Operands, value: Lanes) -> None:
    op.put(0, value, loads=True)
    op.translator.issue(state.LDS, op.steps.all, op.mask, op.halves(0))


def _addressed_lane(op: Operands) -> Lanes:
    return op.rows(1, 1) + op.offset >> 2 & op.steps.lanes - 1


@instruction("ds_bpermute{,_fi}_b32")
def _pull(op: Operands) -> None:
    read = _read_lane if "_fi_" in op.instruction.opcode else _read_active_lane
    _returns_through_lds(op, read(op.rows(2, 1), _addressed_lane(op)))


@instruction("ds_permute_b32")
def _push(op: Operands) -> None:
    result = op.steps.join(0)
    op.steps.do(crosslane.scatter, result, _addressed_lane(op), op.rows(2, 1), op.mask)
    _returns_through_lds(op, result)


def _swizzled(lane: int, pattern: int) -> int:
    if pattern < 0x8000:
        return lane & 32 | (lane & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10 & 31
    if pattern < 0xC000:
        return lane & ~3 | pattern >> 2 * (lane & 3) & 3
    if pattern < 0xE000:
        kept, distance = pattern & 31 | 32, (pattern >> 5 & 31) * (-1 if pattern & 0x400 else 1)
        return lane & kept | lane + distance & ~kept & 31
    raise Unsupported("the FFT swizzles are not emulated")


@instruction("ds_swizzle_b32")
def _swizzle(op: Operands) -> None:
    op.modifier("offset")  # Printed as a macro, so it is read from the encoding.
    sources = [_swizzled(lane, op.instruction.immediate) for lane in range(op.steps.lanes)]
    _returns_through_lds(op, _read_active_lane(op.rows(1, 1), op.steps.per_lane(sources)))


@instruction("v_movrel{s,d,sd}_b32 s_movrel{s,d}_b{32,64}")
def _move_relative(op: Operands) -> None:
    moved, words = op.instruction.opcode.split("_")[1].removeprefix("movrel"), op.register(0).width
    distance, value = op.translator.scalar(M0), op.bits(1, f"u{32 * words}")
    if "s" in moved:
        indices = op.relative(op.register(1), distance)
        value = op.steps.join(*(value.word(at).from_lane(indices) for at in range(words)))
    if "d" not in moved:
        op.put(0, value, words)
        return
    indices = op.relative(op.register(0), distance)
    mask = op.steps.all if op.register(0).file == "s" else op.mask
    for at in range(words):
        op.steps.do(crosslane.scatter, op.rows(0).word(at), indices, value.word(at), mask)


@instruction("s_set_gpr_idx_{on,idx}")
def _set_index(op: Operands) -> None:
    m0 = where(op.steps.constant(0xFF), op.read(0, "u32"), op.translator.scalar(M0))
    if op.instruction.opcode.endswith("on"):
        op.translator.indexed_slots = op.instruction.words[0] >> 8 & 15
        m0 = m0 & ~0xF000 | op.translator.indexed_slots << 12
    op.translator.write(M0, m0)


@instruction("s_set_gpr_idx_off")
def _end_indexing(op: Operands) -> None:
    op.translator.indexed_slots = 0
