"""Runs one batch of workgroups, dispatching each step that has an effect to its handler."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NoReturn

import numpy as np

from terrazzo.formats.dtypes import DTYPES
from terrazzo.runtime.device_kernels import failure_of
from terrazzo.runtime.jit.printing import shown_value
from terrazzo.verify.simulator.accesses import Accesses, AtomRun
from terrazzo.verify.simulator.arithmetic import Array, as_bytes
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.collectives import Collectives
from terrazzo.verify.simulator.copies import Copies
from terrazzo.verify.simulator.launches import Batch
from terrazzo.verify.simulator.scheduler import Scheduler
from terrazzo.verify.simulator.thread_groups import ThreadGroup

_MEETINGS = frozenset({"barrier", "shuffle", "wave_shuffle", "atom", "copy"})


def _compact(column: Array) -> Array:
    """A scalar value from one number for each thread. A uniform value takes a single row."""
    return (column[:1] if (column == column[0]).all() else column)[:, None].astype(np.int64)


class Interpreter:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        accesses, copies, collectives = Accesses(batch), Copies(batch), Collectives(batch)
        self.accesses, self.copies, self.collectives = accesses, copies, collectives
        program_ids, thread_id = list(map(_compact, batch.program_ids)), _compact(batch.thread_ids)
        wave_id = _compact(batch.thread_ids // batch.grid.wave_size)
        sizes = np.array([batch.grid.sizes], np.int64)
        self.handlers: dict[str, Callable[..., Array | None]] = {
            "thread_id": lambda step, group: thread_id,
            "wave_id": lambda step, group: wave_id,
            "program_id": lambda step, group: program_ids[step.op.attrs["axis"]],
            "num_programs": lambda step, group: sizes[:, [step.op.attrs["axis"]]],
            "alloc": lambda step, group: batch.allocate(step.op),
            "address": lambda step, group, pointer: batch.address(pointer),
            "load": accesses.load,
            "store": accesses.store,
            "atomic": accesses.atomic,
            "gather": accesses.gather,
            "load_part": accesses.load_part,
            **dict.fromkeys(("scatter", "store_part"), accesses.scatter),
            **dict.fromkeys(("atom", "copy"), self._run_atom),
            "commit_copies": copies.commit,
            "await_copies": copies.wait,
            "barrier": collectives.barrier,
            **dict.fromkeys(("shuffle", "wave_shuffle"), collectives.shuffle),
            **dict.fromkeys(("hint", "prefetch"), lambda *ignored: None),
            "print": self._print,
            "fail": self._fail,
            "return": lambda *arguments: None if accesses.atom else collectives.end(*arguments),
        }

    def run(self) -> None:
        launch = self.batch.launch
        Scheduler(launch.code, self, launch.step_limit).run(np.ones(self.batch.size, bool), launch.arguments)
        self.copies.check_multicasts()

    # What the scheduler needs

    @property
    def writes(self) -> int:
        return self.accesses.writes

    @property
    def signals(self) -> int:
        return self.accesses.signals

    def perform(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None:
        return self.handlers[step.name](step, group, *operands)

    def must_wait(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None:
        if step.name not in _MEETINGS or self.batch.grid.wave_size == 1:
            return None
        if self.accesses.atom and group.is_everyone:
            return None
        return self.collectives.must_wait(step, group, operands)

    def falls_behind(self, group: ThreadGroup) -> None:
        self.collectives.falls_behind(group)

    def never_ends(self, step: Step, group: ThreadGroup, step_limit: int | None) -> NoReturn:
        if step.name != "latch":
            self.collectives.never_meets(step, group)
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

    # Operations

    def _run_atom(self, step: Step, group: ThreadGroup, *given: Array) -> Array | None:
        operands, outer = list(given), self.accesses.atom
        run = outer or (self.copies.start(step, group, operands) if step.name == "copy" else AtomRun(step))
        launch = self.batch.launch
        scheduler = Scheduler(launch.body_of(step.op.attrs["atom"]), self, launch.step_limit)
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
