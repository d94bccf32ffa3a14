"""Runs one batch of workgroups: `Scheduler` follows control flow, and `Interpreter` performs effects.

The group that is furthest behind runs, and joins any other that it reaches. A group that can only be
waiting, in a polling loop or at a barrier, sleeps until an atomic changes memory or nobody else can run.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple, NoReturn

import numpy as np

from terrazzo.formats.dtypes import DTYPES
from terrazzo.ir.nodes import Op
from terrazzo.runtime.device_kernels import failure_of
from terrazzo.runtime.jit.printing import shown_value
from terrazzo.verify.simulator.accesses import Accesses, AtomRun
from terrazzo.verify.simulator.arithmetic import Array, as_bytes
from terrazzo.verify.simulator.code import Code, Step
from terrazzo.verify.simulator.collectives import WAVE_WIDE, Collectives
from terrazzo.verify.simulator.copies import Copies
from terrazzo.verify.simulator.launches import Batch
from terrazzo.verify.simulator.mbarriers import Mbarriers
from terrazzo.verify.simulator.products import Products
from terrazzo.verify.simulator.tensor_maps import TensorCopies
from terrazzo.verify.simulator.tensor_memory import TensorMemory
from terrazzo.verify.simulator.threads import ThreadGroup

_COLLECTIVES = frozenset({"barrier", "shuffle", *WAVE_WIDE, "atom", "copy", "load_matrix", "store_matrix"})
# A polling loop gives way this often even if it changes memory on each pass.
_PASSES_PER_TURN = 16


def _compact(column: Array) -> Array:
    """A scalar value from one number for each thread. A uniform value takes a single row."""
    return (column[:1] if (column == column[0]).all() else column)[:, None].astype(np.int64)


def _within_role(step: Step, index: Array, threads_each: int = 1) -> Array:
    """A thread's or a wave's index in the step's role, from that in its workgroup."""
    team = step.op.attrs.get("role")
    return index if team is None else index - team.first // threads_each


class Interpreter:
    """Dispatches each step that has an effect to its handler."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        accesses, copies, collectives = Accesses(batch), Copies(batch), Collectives(batch)
        self.accesses, self.copies, self.collectives = accesses, copies, collectives
        products = Products(batch, accesses)
        program_ids, thread_id = list(map(_compact, batch.program_ids)), _compact(batch.thread_ids)
        wave_id = _compact(batch.thread_ids // batch.grid.wave_size)
        self.mbarriers = mbarriers = Mbarriers(accesses, copies)
        tma, wave_size = TensorCopies(mbarriers), batch.grid.wave_size
        tensor_memory = TensorMemory(mbarriers)
        sizes = np.array([batch.grid.sizes], np.int64)
        self.handlers: dict[str, Callable[..., Array | None]] = {
            "thread_id": lambda step, group: _within_role(step, thread_id),
            "wave_id": lambda step, group: _within_role(step, wave_id, wave_size),
            "elect": lambda step, group: _within_role(step, thread_id) == 0,
            "program_id": lambda step, group: program_ids[step.op.attrs["axis"]],
            "num_programs": lambda step, group: sizes[:, [step.op.attrs["axis"]]],
            "alloc": lambda step, group: batch.allocate(step.op),
            "address": lambda step, group, pointer: batch.address(pointer),
            "rebase": lambda step, group, table, address: batch.pointer_to(address),
            "load": accesses.load,
            "load_matrix": accesses.load_matrix,
            "store": accesses.store,
            "store_matrix": accesses.store_matrix,
            "atomic": accesses.atomic,
            "atomic_buffer": accesses.atomic_buffer,
            "gather": accesses.gather,
            "load_buffer": accesses.load_buffer,
            "store_buffer": accesses.store_buffer,
            "load_part": accesses.load_part,
            **dict.fromkeys(("scatter", "store_part"), accesses.scatter),
            **dict.fromkeys(("atom", "copy"), self._run_atom),
            "start_product": products.start,
            "await_products": products.wait,
            "tensor_reserve": tensor_memory.reserve,
            "tensor_free": tensor_memory.free,
            "tensor_product": tensor_memory.multiply,
            "tensor_load": tensor_memory.load,
            "commit_copies": copies.commit,
            "await_copies": copies.wait,
            "tma_load": tma.load,
            "tma_store": tma.store,
            "commit_stores": tma.stores.commit,
            "await_stores": tma.stores.wait,
            "mbarrier_init": mbarriers.init,
            "mbarrier_expect": mbarriers.expect,
            "mbarrier_track": mbarriers.track,
            "mbarrier_arrive": mbarriers.arrive,
            "mbarrier_wait": mbarriers.wait,
            "barrier": collectives.barrier,
            **dict.fromkeys(("shuffle", "wave_shuffle"), collectives.shuffle),
            **dict.fromkeys(
                ("hint", "prefetch", "fence", "proxy_fence", "set_registers"), lambda *ignored: None
            ),
            "print": self._print,
            "fail": self._fail,
            "return": lambda *arguments: None if accesses.atom else collectives.end(*arguments),
        }

    def run(self) -> None:
        launch = self.batch.launch
        Scheduler(launch.code, self).run(self.batch.is_real, launch.arguments)
        self.copies.check_multicasts()
        self.mbarriers.check_all_awaited()

    def perform(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None:
        return self.handlers[step.name](step, group, *operands)

    def must_wait(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None:
        """Which of the group's threads cannot take this step until others have come, if any."""
        if step.name not in _COLLECTIVES or self.batch.grid.wave_size == 1:
            return None
        if self.accesses.atom and group.is_everyone:
            return None
        waiting = self.collectives.must_wait(step, group, operands)
        if waiting is None and step.name == "mbarrier_wait":
            return self.mbarriers.must_wait(step, group, operands)
        return waiting

    def never_ends(self, step: Step, group: ThreadGroup, step_limit: int | None = None) -> NoReturn:
        """Raises the finding for a loop that is past the step limit or, without one, makes no progress."""
        batch = self.batch
        message = "a loop repeats without changing anything, and no other thread can run"
        if step_limit is not None:
            message = f"a loop still runs after {step_limit:,} steps; if it does end, raise step_limit"
        if step.observes and batch.workgroups.stop < batch.grid.workgroups:
            message += (
                f". It may be waiting for a workgroup that has not started: only {len(batch.workgroups):,} "
                f"of the {batch.grid.workgroups:,} run at once here, and no chip promises to run them all"
            )
        batch.findings.stop("endless-loop", message, batch.site("repeats it", group.threads[0], step.op))

    def _run_atom(self, step: Step, group: ThreadGroup, *given: Array) -> Array | None:
        operands, outer = list(given), self.accesses.atom
        run = outer or (self.copies.start(step, group, operands) if step.name == "copy" else AtomRun(step))
        scheduler = Scheduler(self.batch.launch.body_of(step.op.attrs["atom"]), self)
        self.accesses.atom = run
        results = scheduler.run(group.mask, operands)
        self.accesses.atom = outer
        if outer is None:
            self.copies.finish(run)
        return results[0] if results else None

    def _fail(self, step: Step, group: ThreadGroup, *values: Array) -> NoReturn:
        raise failure_of(step.op, [group.own_rows(value)[0, 0].item() for value in values])

    def _print(self, step: Step, group: ThreadGroup, *values: Array) -> None:
        """`tz.print`, for each thread in turn."""
        parts, operands, columns = step.op.attrs["parts"], zip(step.operands, values, strict=True), []
        for part in parts:
            if isinstance(part, str):
                columns.append([part] * len(group.threads))
                continue
            (var, value), (dtype, shape, _) = next(operands), part
            if var.type.is_pointer:
                value = self.accesses.load_bytes(step, group, value, prod(shape) * DTYPES[dtype].itemsize)
            columns.append([shown_value(row.ctypes.data, *part) for row in as_bytes(group.own_rows(value))])
        print("".join(text for line in zip(*columns, strict=True) for text in line), end="", flush=True)


class _Pass(NamedTuple):
    """The state in which a loop last repeated."""

    number: int
    mask: Array
    params: list[Array]
    writes: int
    signals: int


class Scheduler:
    """Runs a kernel's or an atom's steps, and chooses which thread group goes next."""

    def __init__(self, code: Code, interpreter: Interpreter) -> None:
        self.code, self.interpreter, self.accesses = code, interpreter, interpreter.accesses
        self.step_limit = interpreter.batch.launch.step_limit
        self.ready: dict[int, ThreadGroup] = {}
        self.asleep: dict[int, ThreadGroup] = {}
        self.spinning: Step | None = None  # the latch of a loop in which a group is asleep
        self.passes: dict[Op, _Pass] = {}
        self.steps_taken = self.useful_passes = self.signals_seen = 0
        self.last_standstill: object = None
        self.returned: list[Array] = []
        self.jumps: dict[str, Callable[[Step, ThreadGroup, list[Array]], None]] = {
            "if": self._branch,
            "jump": self._jump,
            "loop": self._enter_loop,
            "latch": self._repeat,
            "return": self._end,
        }

    def run(self, mask: Array, arguments: list[Array]) -> list[Array]:
        """Runs the threads of `mask` to the end, and returns the operands of the code's `return`."""
        self.ready[0] = ThreadGroup(0, mask, dict(zip(self.code.params, arguments, strict=True)))
        while self.ready or self.asleep:
            if self.asleep and (not self.ready or self.signals_seen != self.accesses.signals):
                self._wake()
            self._advance(self.ready.pop(min(self.ready)))
        return self.returned

    def _advance(self, group: ThreadGroup) -> None:
        """Runs a thread group up to its next jump."""
        steps, values, interpreter = self.code.steps, group.values, self.interpreter
        first = place = group.place
        while True:
            step = steps[place]
            operands = [values[var] for var in step.operands]
            if step.compute is not None:
                values[step.results[0]] = step.compute(*operands)
            elif step.name in self.jumps:
                break
            else:
                waiting = interpreter.must_wait(step, group, operands)
                if waiting is not None:
                    group.place = place
                    self._hold_back(group, waiting)
                    return
                result = interpreter.perform(step, group, operands)
                if result is not None:
                    values[step.results[0]] = result
            for var in step.last_uses:
                values.pop(var, None)
            place += 1
        for var in step.last_uses:
            values.pop(var, None)
        group.place = place + 1
        self.steps_taken += group.place - first
        self.jumps[step.name](step, group, operands)

    @staticmethod
    def _put(groups: dict[int, ThreadGroup], group: ThreadGroup) -> None:
        other = groups.get(group.place)
        groups[group.place] = group if other is None else group.joined(other)

    def _hold_back(self, group: ThreadGroup, waiting: Array) -> None:
        self._put(self.asleep, group.part(waiting))
        going = group.mask & ~waiting
        if going.any():
            self._put(self.ready, group.part(going))

    def _wake(self) -> None:
        if not self.ready:
            masks = {place: group.mask.tobytes() for place, group in self.asleep.items()}
            standstill = (self.accesses.writes, self.useful_passes, masks)
            if standstill == self.last_standstill:
                self._give_up()
            self.last_standstill = standstill
        self.signals_seen, self.spinning = self.accesses.signals, None
        while self.asleep:
            self._put(self.ready, self.asleep.popitem()[1])

    def _give_up(self) -> NoReturn:
        """Reports a deadlock. It blames a spinning loop, since threads at a barrier may wait for it."""
        if self.spinning is not None:
            self.interpreter.never_ends(self.spinning, self.asleep[self.spinning.destination])
        stuck = [(self.code.steps[place], self.asleep[place]) for place in sorted(self.asleep)]
        for step, group in stuck:
            if step.name in WAVE_WIDE:
                self.interpreter.collectives.check_all_came(step, group)
        if waits := [(step, group) for step, group in stuck if step.name == "mbarrier_wait"]:
            self.interpreter.mbarriers.deadlock(waits)
        self.interpreter.collectives.never_meets(*stuck[0])

    def _branch(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        condition = operands[0][:, 0]
        if len(condition) == 1:
            taken = len(group.threads) if condition[0] else 0
        else:
            condition = condition & group.mask
            taken = int(np.count_nonzero(condition))
        if 0 < taken < len(group.threads):
            self._put(self.ready, group.part(condition))
            group = ThreadGroup(step.destination, group.mask & ~condition, group.values)
        elif not taken:
            group.place = step.destination
        self._put(self.ready, group)

    def _jump(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        group.values.update(zip(step.results, operands, strict=True))
        group.place = step.destination
        self._put(self.ready, group)

    def _enter_loop(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        self.passes.pop(step.op, None)
        group.values.update(zip(step.results, operands, strict=True))
        self._put(self.ready, group)

    def _repeat(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        accesses, last = self.accesses, self.passes.get(step.op)
        if self.steps_taken > self.step_limit:
            self.interpreter.never_ends(step, group, self.step_limit)
        params = [group.values[var] for var in step.op.receivers]
        this = _Pass(last.number + 1 if last else 1, group.mask, params, accesses.writes, accesses.signals)
        self.passes[step.op], group.place = this, step.destination
        is_idle = last is not None and _changed_nothing(last, this, group)
        self.useful_passes += not is_idle
        polls = (
            step.observes and last and (last.signals == this.signals or not this.number % _PASSES_PER_TURN)
        )
        if is_idle or (polls and (self.ready or self.asleep)):
            self.interpreter.collectives.falls_behind(group)
            self.spinning = step
            self.signals_seen = self.signals_seen if self.asleep else accesses.signals
            self._put(self.asleep, group)
        else:
            self._put(self.ready, group)

    def _end(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        self.returned = operands
        self.interpreter.perform(step, group, operands)


def _changed_nothing(last: _Pass, this: _Pass, group: ThreadGroup) -> bool:
    return (
        last.writes == this.writes
        and all(
            before is now or group.own_rows(before).tobytes() == group.own_rows(now).tobytes()
            for before, now in zip(last.params, this.params, strict=True)
        )
        and np.array_equal(last.mask, this.mask)
    )
