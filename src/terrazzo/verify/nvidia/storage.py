"""Gives a kernel's registers their rows, and its variables their addresses, when they are first named.

Functions do not recurse, so each has one set of registers and one frame in local memory.
"""

from collections.abc import Sequence

import numpy as np

from terrazzo.verify.emulation.native.rows import POISON
from terrazzo.verify.emulation.steps import Lanes, Steps, Unsupported
from terrazzo.verify.nvidia.native import interpreter, state
from terrazzo.verify.nvidia.syntax import BITS, Function, Module, Name, Register, Variable

_GAP = 16  # Between the variables of the image, so that an overrun is no access to the next.


def _words(numbers: Sequence[int]) -> np.ndarray:
    return np.array(numbers, np.uint32)


class Storage:
    """The state that one kernel's instructions share while they are translated into steps."""

    def __init__(self, module: Module, kernel: Function, entries: dict[Function, int]) -> None:
        """`entries` has the program counter at which the kernel starts, and each function that it calls."""
        self.module, self.kernel, self.entries = module, kernel, entries
        self.steps = Steps(interpreter.STEPS, state.LANES, state.LANES, state.FIRST_TEMPORARY)
        self.pc = 0  # Of the instruction that is being translated.
        self.rows: dict[Register, int] = {}
        self.late_rows: set[int] = set()  # Those that an asynchronous instruction holds.
        self.has_tensor_memory = False
        self.has_fenced = Register("whether there was a wgmma.fence", "pred")
        self.carry = Register("the carry flag", "pred")
        self.return_addresses = {each: Register("a return address", "b32") for each in entries}
        # The addresses of compare-and-swaps. Their loops start from a plain load, which is only a guess.
        swaps = ((function, each) for function in entries for each in function.body if ".cas." in each.opcode)
        self.swapped = {(function, operand) for function, each in swaps for operand in each.operands[1:2]}
        self.offsets: dict[Variable, int] = {}
        self.ends = {state.GLOBAL: 0, state.SHARED: state.FIRST_SHARED, state.LOCAL: 0}
        self._dynamic_row, self._dynamic_alignment = self._new_rows(1), 1
        for parameter in kernel.parameters:
            assert isinstance(parameter, Variable)
            self.offset_of(parameter)

    def _new_rows(self, count: int) -> int:
        self.steps.constants += [POISON] * count
        return self.steps.first_constant + len(self.steps.constants) - count

    def row_of(self, register: Register) -> int:
        if register not in self.rows:
            self.rows[register] = self._new_rows(-(-BITS[register.type] // 32))
        return self.rows[register]

    def table_of(self, numbers: tuple[int, ...]) -> int:
        return self.steps.table(_words, numbers)

    def space_of(self, variable: Variable) -> int:
        if variable.space == "param":
            return state.GLOBAL if variable in self.kernel.parameters else state.LOCAL
        return {"shared": state.SHARED, "local": state.LOCAL}.get(variable.space, state.GLOBAL)

    def offset_of(self, variable: Variable) -> int:
        """A variable's offset in its space. Those that its initialiser points to get theirs too."""
        waiting = [variable]
        for each in waiting:
            if each in self.offsets:
                continue
            if each.is_extern and each.space != "shared":
                raise Unsupported(f"{each.name} is defined in another module")
            space = self.space_of(each)
            self.offsets[each] = offset = self.ends[space] + -self.ends[space] % each.alignment
            self.ends[space] = offset + each.size + _GAP * (space == state.GLOBAL)
            for name in (value for value in each.initial if isinstance(value, Name)):
                if not isinstance(found := self.module.scope.find(name.text), Variable):
                    raise Unsupported(f"{each.name} holds the address of {name.text}, which is no variable")
                waiting.append(found)
        return self.offsets[variable]

    def address_of(self, variable: Variable) -> Lanes:
        steps, space = self.steps, self.space_of(variable)
        if space == state.GLOBAL:
            return Lanes(steps, state.IMAGE, "u64") + self.offset_of(variable)
        if space == state.LOCAL:
            return steps.constant(self.offset_of(variable))
        window = Lanes(steps, state.RANK) << state.RANK_SHIFT
        if not variable.is_extern:
            return window + self.offset_of(variable)
        self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
        return window + Lanes(steps, self._dynamic_row)

    def place_dynamic_shared(self) -> int:
        """Puts dynamic shared memory after the static variables, and returns its offset."""
        offset = self.ends[state.SHARED] + -self.ends[state.SHARED] % self._dynamic_alignment
        self.steps.constants[self._dynamic_row - self.steps.first_constant] = offset & 0xFFFFFFFF
        return offset
