"""Runs kernels that count on a load's latency: they read a register's old value after starting its next load.

The emulator's loads take effect when they are issued, so a missing wait changes no result. But where an
instruction reads a register before a load into it can have landed, and the previous load's value has not been
used yet, it is that value which the kernel means, and which a chip gives. It is reported as a missing wait.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from terrazzo.verify.amd.emulator.native import ordering, state
from terrazzo.verify.amd.isa.code_object import Kernel
from terrazzo.verify.amd.isa.costs import Unit, cost_of
from terrazzo.verify.amd.isa.instructions import Instruction, Register, destination_count
from terrazzo.verify.emulation.steps import Lanes, Steps

_LOADING_UNITS = (Unit.LDS, Unit.MEMORY)
# After one of these, any time may have passed.
_PAUSES = (
    "s_wait",
    "s_barrier",
    "s_sleep",
    "s_branch",
    "s_cbranch",
    "s_call",
    "s_swap",
    "s_setpc",
    "s_set_pc",
)


def _vector_rows(kernel: Kernel, instruction: Instruction) -> tuple[set[int], set[int]]:
    """The rows of the vector registers that an instruction writes, and of those that it only reads."""
    starts = {"v": state.VECTOR_ROW, "a": state.VECTOR_ROW + kernel.descriptor.vgprs}
    end = starts["a"] + kernel.descriptor.agprs
    written: set[int] = set()
    read: set[int] = set()
    for part in instruction.halves or (instruction,):
        destinations = destination_count(part)
        for at, operand in enumerate(part.operands):
            if isinstance(operand, Register) and operand.file in starts:
                first = starts[operand.file] + operand.first
                (written if at < destinations else read).update(range(first, min(first + operand.width, end)))
    return written, read - written


def _early_reads(kernel: Kernel, listing: Sequence[Instruction]) -> Iterator[tuple[int, int, int]]:
    """The program counter and the row of each read that comes before a load can land, and that load's."""
    landing: dict[int, tuple[int, int]] = {}  # By row: the cycle at which it lands at best, and its load.
    cycle = matrix_free = 0
    for pc, instruction in enumerate(listing):
        cost = cost_of(instruction, kernel.chip)
        if cost.unit is Unit.MATRIX:
            cycle = max(cycle, matrix_free)
            matrix_free = cycle + cost.busy
        if instruction.opcode.startswith(_PAUSES):
            landing.clear()
        elif landing or cost.unit in _LOADING_UNITS:
            written, read = _vector_rows(kernel, instruction)
            yield from (
                (pc, row, landing[row][1]) for row in read & landing.keys() if cycle < landing[row][0]
            )
            for row in written & landing.keys():
                del landing[row]
            if cost.unit in _LOADING_UNITS:
                landing |= dict.fromkeys(written, (cycle + cost.latency, pc))
        cycle += cost.issue


def _replacing_unused_loads(kernel: Kernel, listing: Sequence[Instruction]) -> set[tuple[int, int]]:
    """Each row and program counter where the row is written, and the code above last names it in a load."""
    found: set[tuple[int, int]] = set()
    unused: set[int] = set()
    for pc, instruction in enumerate(listing):
        written, read = _vector_rows(kernel, instruction)
        found.update((row, pc) for row in written & unused)
        unused -= written | read
        if cost_of(instruction, kernel.chip).unit in _LOADING_UNITS:
            unused |= written
    return found


class EarlyReads:
    """A kernel's reads of old values. Those are kept in `old_rows`, which follow the vector registers."""

    def __init__(self, kernel: Kernel, listing: Sequence[Instruction]) -> None:
        self._loads: dict[int, set[int]] = {}  # By program counter, the rows that a load is to save.
        self._reads: dict[int, list[tuple[int, int]]] = {}  # The rows that are read early, with their loads.
        candidates = sorted(_early_reads(kernel, listing))
        meant = _replacing_unused_loads(kernel, listing) if candidates else set()
        for pc, row, load in candidates:
            if (row, load) in meant:
                self._reads.setdefault(pc, []).append((row, load))
                self._loads.setdefault(load, set()).add(row)
        first = state.VECTOR_ROW + kernel.descriptor.vgprs + kernel.descriptor.agprs
        self.old_rows = {row: at for at, row in enumerate(sorted(set().union(*self._loads.values())), first)}

    @contextmanager
    def around(self, steps: Steps, pc: int) -> Iterator[None]:
        """Adds the steps that go before and after those of the instruction at `pc`."""
        reads = self._reads.get(pc, ())
        loaded = [steps.join(Lanes(steps, row)) for row, _ in reads]
        for row, load in reads:
            steps.do(ordering.undo_load, row, self.old_rows[row], load)
        for row in sorted(self._loads.get(pc, ())):
            steps.apply("copy", "u32", Lanes(steps, row), out=self.old_rows[row])
        yield
        for (row, _), value in zip(reads, loaded, strict=True):
            steps.apply("copy", "u32", value, out=row)
