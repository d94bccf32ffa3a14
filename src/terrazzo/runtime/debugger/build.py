"""Debug builds: programs for the CPU with a probe at each statement, and when a call gets one."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from terrazzo.host.programs import Code, Repeat
from terrazzo.host.provider import chosen_target
from terrazzo.host.scopes import is_diverted
from terrazzo.interrupts import assigned
from terrazzo.lang.core.control import State
from terrazzo.lang.frontend.probes import Probe, probes
from terrazzo.lang.frontend.source import Source, is_ours
from terrazzo.runtime.devices import OnDevice
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.runtime.jit.dependencies import Dependencies
from terrazzo.runtime.jit.specialization import Specialization
from terrazzo.runtime.streams.cpu import python_work
from terrazzo.runtime.streams.queues import Work
from terrazzo.targets.cpu.host import check_runnable, host_target


def runs_on_cpu(key: CompileKey) -> bool:
    return key.place() is None and not isinstance(chosen_target.get(), OnDevice)


def is_watched(key: CompileKey) -> bool:
    """Whether TERRAZZO_DEBUG, or a breakpoint that was set in pdb, asks for a debug build."""
    if is_ours(key.function.python) or not runs_on_cpu(key):
        return False
    if os.environ.get("TERRAZZO_DEBUG", "") not in ("", "0"):
        return True
    places = sys.modules["bdb"].Breakpoint.bplist if "bdb" in sys.modules else ()
    functions = Dependencies((key.function, *key.kinds.items())).functions if places else ()
    return any(_holds(each.source, *place) for each in functions for place in places)


def _holds(source: Source, file: str, line: int) -> bool:
    is_same_file = os.path.realpath(file) == os.path.realpath(source.file)
    return is_same_file and source.tree.lineno <= line <= (source.tree.end_lineno or line)


class DebugBuild(Specialization):
    """A program that runs a statement at a time, with the calling thread's frames on its source lines."""

    is_indexed = False

    def __init__(self, request: CompileKey) -> None:
        self.probes: list[Probe] = []

        def probed(arguments: State) -> None:
            with assigned(probes, self.probes):
                request.body(arguments)

        target = chosen_target.get() or host_target()
        check_runnable(target)
        super().__init__(replace(request, body=probed), target, target)

    def run(self, *slots: Any, tensors: object = None) -> None:
        if is_diverted():
            self._divert(slots, tensors)
        else:
            self._step(slots, tensors)

    def _step(self, slots: Sequence[Any], owner: object) -> None:
        from terrazzo.runtime.debugger.session import Session

        Session(self.probes, self.regions(slots), owner).run(self.address, self.pack(slots))

    def _run_in(self, context: int, slots: Sequence[Any]) -> int:
        self._step(slots, None)
        return 0

    def _work(self, slots: Sequence[Any], owners: Sequence[object]) -> Work:
        return python_work(
            self.name, partial(self._step, slots, owners), partial(self.regions, slots), owners
        )

    def repeater(self, slots: Sequence[Any], address_slots: Sequence[int]) -> Repeat:
        return Code.repeater(self, slots, address_slots)
