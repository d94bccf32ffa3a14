"""Reads and writes an instruction's modifiers and operands, so that semantics see plain numbers.

A *type* is PTX's. A narrow integer is read as an extended word, and a 16-bit float as a float32.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.verify.emulation.steps import Lanes, Unsupported
from terrazzo.verify.nvidia.native import control, ordering, state
from terrazzo.verify.nvidia.special_registers import special_register
from terrazzo.verify.nvidia.storage import Storage
from terrazzo.verify.nvidia.syntax import (
    BITS,
    Float,
    Function,
    Group,
    Instruction,
    Label,
    Malformed,
    Name,
    Operand,
    Register,
    Variable,
)

SPACES = {
    "": state.GENERIC,
    "global": state.GLOBAL,
    "const": state.GLOBAL,
    "param": state.GLOBAL,
    "param::entry": state.GLOBAL,
    "param::func": state.LOCAL,
    "local": state.LOCAL,
    "shared": state.SHARED,
    "shared::cta": state.SHARED,
    "shared::cluster": state.CLUSTER_SHARED,
}
WINDOWS = {
    state.SHARED: state.SHARED_WINDOW,
    state.CLUSTER_SHARED: state.SHARED_WINDOW,
    state.LOCAL: state.LOCAL_WINDOW,
}
_KINDS = {"f32": "f32", "f64": "f64", "s64": "i64", "s32": "i32"}
_CACHE_HINT = re.compile(r"ca|cg|cs|lu|cv|wb|wt|L1::no_allocate|L[12]::evict_\w+|L2::(64|128|256)B")


class Address(NamedTuple):
    """Each lane's address: 32 bits in shared and local memory, and otherwise 64."""

    value: Lanes
    space: int
    slack: int = 0  # A compare-and-swap stands in for narrower atomics, so it may cover a tensor's last word.


def kind_of(type: str) -> str:
    return _KINDS.get(type) or ("u64" if BITS[type] >= 64 else "u32")


def number(bits: Lanes, type: str) -> Lanes:
    """The value of a register's bits. Those above a narrow type's are ignored."""
    if type == "f16":
        return bits.bits.call("from_f16")
    if type == "bf16":
        return (bits.bits << 16).view("f32")
    if BITS[type] < 32:
        return bits.field(0, BITS[type], signed=type[0] == "s")
    return bits.view(kind_of(type))


class Operands:
    """One instruction, while it is translated. A modifier or an operand that nothing takes is refused."""

    def __init__(self, storage: Storage, function: Function, instruction: Instruction, name: str) -> None:
        self.storage, self.steps = storage, storage.steps
        self.function, self.instruction, self.name = function, instruction, name
        self.unread = instruction.opcode[len(name) :].split(".")[1:]
        self.has_unread_operands = bool(instruction.operands)
        self.active = Lanes(self.steps, state.ACTIVE)
        self.uses: dict[int, int] = {}  # Each row that is named, and the queue that may have it in flight.
        self.writes: list[tuple[int, Lanes]] = []  # Deferred, so that all reads see the old values.

    # Modifiers

    def take(self, *options: str) -> str:
        """Takes the first modifier that is among `options`, or returns "" if there is none."""
        for modifier in self.unread:
            if modifier in options:
                self.unread.remove(modifier)
                return modifier
        return ""

    def need(self, *options: str) -> str:
        if not (found := self.take(*options)):
            raise Unsupported(f"it is emulated only with .{' or .'.join(options)}")
        return found

    def type(self, allowed: str) -> str:
        """Takes the next type, which has to be one of those that `allowed` lists."""
        found = next((each for each in self.unread if each in BITS), None)
        if found not in allowed.split():
            raise Unsupported(f"it is emulated only for the types {allowed}")
        return self.take(found)

    def space(self) -> str:
        return self.take(*SPACES)

    def take_cache_hints(self) -> bool:
        """Takes the modifiers that only steer caches. Returns whether a policy is the last operand."""
        self.unread = [each for each in self.unread if not _CACHE_HINT.fullmatch(each)]
        return bool(self.take("L2::cache_hint"))

    # Operands

    def operands(self, least: int, most: int = 0) -> tuple[Operand, ...]:
        operands, self.has_unread_operands = self.instruction.operands, False
        if not least <= len(operands) <= max(least, most):
            wanted = f"{least} to {most}" if most > least else least
            raise Malformed(f"this form of {self.name} takes {wanted} operands, not {len(operands)}")
        return operands

    def vector(self, operand: Operand, count: int) -> tuple[Operand, ...]:
        items = operand.items if isinstance(operand, Group) and operand.opener == "{" else (operand,)
        if len(items) != count:
            raise Malformed(f"a vector has {len(items)} elements, where {count} are needed")
        return items

    def pair(self, operand: Operand) -> tuple[Operand, Operand]:
        """Splits `d|p`. If there is no second destination, it is the sink."""
        is_pair = isinstance(operand, Group) and operand.opener == "|"
        return (operand.items[0], operand.items[1]) if is_pair else (operand, Name("_"))  # type: ignore[union-attr]

    def immediate(self, operand: Operand) -> int:
        if not isinstance(operand, int) or not 0 <= operand < 1 << 31:
            raise Malformed("an operand should be a whole number that is not negative")
        return operand

    def find(self, operand: Operand) -> Register | Variable | Label | Function | None:
        return self.instruction.scope.find(operand.text) if isinstance(operand, Name) else None

    def register(self, operand: Operand, type: str) -> tuple[Lanes, int]:
        """A register that can hold `type`: its rows, and its width in bits."""
        found = self.find(operand)
        if not isinstance(found, Register):
            what = operand.text if isinstance(operand, Name) else "an operand"
            raise Malformed(f"{what} is not a declared register")
        width = BITS[found.type]
        if width < BITS[type] or (found.type != type and {found.type, type} & {"pred", "b128"}):
            raise Malformed(f"{found.name} is a .{found.type}, where a .{type} is needed")
        row = self.storage.row_of(found)
        self.uses.setdefault(row, state.NO_QUEUE)
        return Lanes(self.steps, row, kind_of(type)), width

    def bits(self, operand: Operand, type: str) -> Lanes:
        """An operand's bits. Above those of a narrow type, a word may hold anything."""
        kind = "u64" if BITS[type] >= 64 else "u32"
        if isinstance(operand, Group):
            return self.side_by_side(operand.items, self._part(operand, type)).view(kind)
        if not isinstance(operand, Name):
            return self.steps.constant(_literal(operand, type), kind)
        found = self.find(operand)
        if isinstance(found, Variable):
            value = self.storage.address_of(found).to(kind)
        elif isinstance(found, Function):
            raise Unsupported("the address of a function is not emulated")
        elif found is None and (special := special_register(self.storage, operand.text)) is not None:
            value = special.to(kind)
        else:
            value = self.register(operand, type)[0].view(kind)
        return ~value if operand.negated else value + operand.offset if operand.offset else value

    def side_by_side(self, operands: Sequence[Operand], type: str) -> Lanes:
        """Packs the operands' bits into consecutive rows, the first lowest."""
        values, width = [self.bits(each, type) for each in operands], BITS[type]
        if len(values) == 1:
            return values[0]
        if width >= 32:
            return self.steps.join(*(value.word(at) for value in values for at in range(width // 32)))
        words: dict[int, Lanes] = {}
        for at, value in enumerate(values):
            word, shift = divmod(at * width, 32)
            field = value.field(0, width)
            words[word] = words[word] | field << shift if shift else field
        return words[0] if len(words) == 1 else self.steps.join(*words.values())

    def _part(self, operand: Group, type: str) -> str:
        part = f"b{BITS[type] // max(len(operand.items), 1)}"
        if operand.opener != "{" or len(operand.items) not in (1, 2, 4) or part not in BITS:
            raise Malformed(f"these operands do not make up a .{type}")
        return part

    def read(self, operand: Operand, type: str) -> Lanes:
        return number(self.bits(operand, type), type)

    def write(self, operand: Operand, type: str, value: Lanes) -> None:
        """Writes an integer, or a float's bits. A wider register gets them extended, as `type` says."""
        if isinstance(operand, Group):
            part = self._part(operand, type)
            for at, item in enumerate(operand.items):
                word, shift = divmod(at * BITS[part], 32)
                self.write(item, part, value.word(word) >> shift if shift else value.word(word))
        elif operand != Name("_"):
            register, width = self.register(operand, type)
            if width > BITS[type]:
                value = number(value.word(0), f"{'s' if type[0] == 's' else 'u'}{min(BITS[type], 64)}")
                value = value.to("u64") if width == 64 else value
            self.writes += [(register.row + at, value.word(at)) for at in range(-(-width // 32))]

    def lands_later(self, registers: Sequence[Operand], queue: int) -> None:
        """Makes it a missing wait to use these registers, outside `queue`, before its open group retires."""
        rows = tuple(self.register(each, "b32")[0].row for each in registers)
        self.uses |= dict.fromkeys(rows, queue)
        self.storage.late_rows.update(rows)
        self.steps.do(ordering.mark_pending, self.storage.table_of(rows), len(rows), queue)

    def address(self, operand: Operand, space: str) -> Address:
        """Reads `[base+offset]`, in the state space that the modifier `space` names."""
        if not isinstance(operand, Group) or operand.opener != "[" or len(operand.items) != 1:
            raise Malformed("an address should be in square brackets")
        base, code = operand.items[0], SPACES[space]
        found = self.find(base)
        if isinstance(found, Variable):
            home = self.storage.space_of(found)
            if not space:
                return Address(self.generic(self.bits(base, "u64"), home), code)
            if found.space != space.partition("::")[0] and (space, home) != ("local", state.LOCAL):
                raise Malformed(f"{found.name} is in .{found.space}, not in .{space}")
            code = code if code == state.CLUSTER_SHARED else home
        elif space == "param" and not self.function.is_kernel:
            code = state.LOCAL
        return Address(self.bits(base, "u32" if code in WINDOWS else "u64"), code)

    def generic(self, address: Lanes, space: int) -> Lanes:
        return self.steps.join(address.word(0), WINDOWS[space], kind="u64") if space in WINDOWS else address

    # Convergence

    def converge(self, members: Operand) -> Lanes:
        """Waits for the lanes of a member mask, and returns the mask."""
        mask = self.bits(members, "b32")
        if members not in (-1, state.ALL_LANES):
            is_outside = (mask >> self.steps.lane & 1 == 0) & self.active
            self.steps.fail_if(is_outside, "divergence", "a lane is not in its own member mask, {:#x}", mask)
        self.steps.do(control.converge, mask)
        return mask

    def whole_warp(self) -> None:
        """Takes `.sync.aligned`, and waits for all 32 lanes."""
        self.need("sync")
        self.need("aligned")
        message = "the instruction needs all 32 lanes, and lane {} has exited or was never launched"
        self.steps.do(control.converge_warp, self.steps.fault("divergence", message))


def _literal(operand: int | Float, type: str) -> int:
    """The bits of a literal as a `type`."""
    if isinstance(operand, int):
        if type in ("f32", "f64") and operand:
            raise Malformed(f"{operand} is an integer, where a .{type} is needed")
        return -bool(operand) if type == "pred" else operand
    if operand.width == BITS[type]:
        return operand.bits
    if type not in ("f32", "f64"):
        raise Malformed(f"a float stands where a .{type} is needed")
    return operand.as_width(BITS[type])
