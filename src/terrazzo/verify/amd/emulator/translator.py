"""The state that one kernel's instructions share while they are translated into steps."""

from collections.abc import Mapping

from terrazzo.verify.amd.emulator.native import ordering, state
from terrazzo.verify.amd.emulator.steps import Lanes, Steps, Unsupported, spread
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.code_object import Kernel
from terrazzo.verify.amd.isa.instructions import EXEC, NULL, Register


class Undeclared(Unsupported):
    """A register beyond those that the descriptor gives the wave."""


class Translator:
    def __init__(self, kernel: Kernel, index_at: Mapping[int, int], changes_mode: bool) -> None:
        descriptor = kernel.descriptor
        self.kernel, self.chip, self.index_at = kernel, CHIPS[kernel.chip], index_at
        self.steps = Steps(descriptor.wave_size, descriptor.vgprs + descriptor.agprs)
        self.files = {
            "s": (0, state.SCALAR_ROWS),
            # There is one vector file: hand-written kernels reach the accumulators by their v names too.
            "v": (state.VECTOR_ROW, descriptor.vgprs + descriptor.agprs),
            "a": (state.VECTOR_ROW + descriptor.vgprs, descriptor.agprs),
        }
        self.initial_mode = (descriptor.rsrc1 >> 12 & 0xFF) | (descriptor.rsrc1 >> 26 & 1) << 23
        # Most kernels keep subnormals, never saturate, and so need no steps that look at the mode.
        self.heeds_mode = self.initial_mode != 0xF0 or changes_mode
        self.indexed_slots = 0  # Between s_set_gpr_idx_on and _off: a bit for each source, then the result.
        self.uses: list[int] = []
        self.loaded: set[int] = set()  # The half registers that any load writes.
        self._writes: list[tuple[int, Lanes, Lanes | None]] = []

    def row_of(self, register: Register) -> int:
        first, size = self.files[register.file]
        if register.first + register.width > size:
            name = f"{register.file}{register.first + register.width - 1}"
            raise Undeclared(f"{name} is beyond the {size} registers that the kernel's descriptor declares")
        return first + register.first

    def use(self, halves: range, queue: int = state.NO_QUEUE) -> None:
        """Records that no load may be in flight to these half registers, except those of `queue`."""
        self.uses += range(halves.start * state.QUEUES + queue, halves.stop * state.QUEUES, state.QUEUES)

    def scalar(self, number: int, kind: str = "u32", words: int = 1) -> Lanes:
        """A scalar register that the instruction reads without naming it."""
        self.use(range(2 * number, 2 * (number + words)))
        return Lanes(self.steps, number, kind)

    def write(self, row: int, value: Lanes, mask: Lanes | None = None) -> None:
        """Defers a register write to the instruction's end, so that its reads all see the old values."""
        if row != NULL:
            self._writes.append((row, value, mask))

    def issue(self, queue: int, counted: Lanes, loading: Lanes, halves: range = range(0)) -> None:
        capacity = {state.LDS: self.chip.lds_counter, state.SCALAR: 1 << 30}.get(queue, 63)
        self.use(halves, state.NO_QUEUE if queue == state.SCALAR else queue)
        self.loaded.update(halves)
        self.steps.do(ordering.issue, queue, capacity, counted, loading, halves.start, len(halves))

    def commit(self) -> None:
        steps, rows = self.steps, [row for row, _, _ in self._writes]
        writes = [
            (row, steps.join(value.word(0)) if value.row in rows[:at] else value.word(0), mask)
            for at, (row, value, mask) in enumerate(self._writes)
        ]
        for row, value, mask in writes:
            if mask is None:
                steps.apply("copy", "u32", value, out=row)
            else:
                steps.apply("select", "u32", mask, value, Lanes(steps, row, "u32"), out=row)
        if EXEC in rows or EXEC + 1 in rows:
            steps.active.assign(spread(Lanes(steps, EXEC, "u32")))
        self.forget()

    def forget(self) -> None:
        self._writes.clear()
        self.steps.next_temporary = self.steps.first_temporary
