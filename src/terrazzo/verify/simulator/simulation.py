"""`tz.simulate`: the simulator as a device."""

from __future__ import annotations

from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

import numpy as np

from terrazzo.host.provider import target_named
from terrazzo.host.regions import Region
from terrazzo.host.runtime import default_float_mode
from terrazzo.runtime.device_kernels import AnyTarget
from terrazzo.runtime.devices import HostDevice, Launch, use_device
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.banks import BankConflicts, BankCounter
from terrazzo.verify.simulator.findings import Finding, SimulationError

DEFAULT_STEP_LIMIT = 5_000_000
_KEPT_BYTES = 30 << 20


class Simulation(HostDevice):
    """The device of `tz.simulate`, with the `findings` and bank conflicts of its launches so far."""

    def __init__(self, target: AnyTarget, *, raises: bool, step_limit: int) -> None:
        super().__init__(target)
        self.findings: list[Finding] = []
        self._raises, self._step_limit = raises, step_limit
        self._banks = BankCounter(target.banks, target.wave_size) if target.banks else None
        self._initialised: WeakKeyDictionary[Region, Array] = WeakKeyDictionary()
        # Once glibc has freed such a block it keeps smaller ones, so temporaries take no page faults.
        np.empty(_KEPT_BYTES, np.uint8)

    @property
    def bank_conflicts(self) -> list[BankConflicts]:
        """The source lines that lost cycles in shared memory, the worst first."""
        return self._banks.by_line() if self._banks else []

    @default_float_mode()
    def run(self, launch: Launch) -> None:
        # Here, so that `import terrazzo` stays quick.
        from terrazzo.verify.simulator.interpreter import Interpreter
        from terrazzo.verify.simulator.launches import Batch, LaunchState

        state = LaunchState(launch, self._initialised, self._banks, self._step_limit)
        stopped: Exception | None = None
        try:
            with np.errstate(all="ignore"):
                for workgroups in state.batches():
                    Interpreter(Batch(state, workgroups)).run()
        except Exception as error:
            stopped = error
        findings = state.findings.all
        self.findings += findings
        # A kernel that raises after a finding has most likely failed because of it.
        if isinstance(stopped, SimulationError) or (findings and self._raises):
            raise SimulationError(findings) from (None if isinstance(stopped, SimulationError) else stopped)
        if stopped is not None:
            raise stopped


def simulate(
    target: str, *, raises: bool = True, step_limit: int = DEFAULT_STEP_LIMIT
) -> AbstractContextManager[Simulation]:
    """Inside `with tz.simulate("gfx950") as run:`, kernels are compiled for that target and interpreted.

    A launch with findings raises `tz.verify.SimulationError` when it ends. With `raises=False` they are only
    added to `run.findings`, unless the launch cannot go on. A loop counts as endless once the workgroups that
    run together have taken `step_limit` operations.
    """
    if type(step_limit) is not int or step_limit < 1:
        raise ValueError(f"step_limit is {step_limit!r}; it should be a positive integer")
    return use_device(Simulation(target_named(target), raises=raises, step_limit=step_limit))
