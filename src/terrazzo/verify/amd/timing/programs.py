"""Estimates the launches of Terrazzo's own kernels and programs, in place of running them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from terrazzo.host.provider import target_named
from terrazzo.host.regions import Region
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.devices import WORKSPACE_ALIGNMENT, HostDevice, Launch
from terrazzo.verify.amd.emulator import machine
from terrazzo.verify.amd.isa.costs import Unit
from terrazzo.verify.amd.timing.devices import device_of
from terrazzo.verify.amd.timing.model import estimate_profile
from terrazzo.verify.amd.timing.native import pipeline, tracer
from terrazzo.verify.amd.timing.report import Estimate
from terrazzo.verify.amd.timing.tracing import Profile, profile_launch
from terrazzo.verify.emulation.launches import Buffer, Emulator, Options, aligned_zeros
from terrazzo.verify.emulation.outcomes import MAX_INSTRUCTIONS

# A larger tensor is taken to hold data. The slice is cautious, and would have whole activations computed.
MAX_TABLE_BYTES = 2 << 20


class _Skipped(NamedTuple):
    """A launch of the current call that has not been run."""

    launch: Launch
    takes: set[Region]
    may_write: set[Region]


def _used(launch: Launch, profile: Profile, holds: Callable[[int], object]) -> set[Region]:
    return {region for region, uses in zip(launch.memory, profile.uses.tolist(), strict=False) if holds(uses)}


class Estimator(HostDevice):
    """The device of `tz.verify.estimating`. `estimates` has one for each launch, in order.

    A launch is also emulated if a later one of the same call steers by its result, as a MoE's GEMM does by
    its sort. One with matrix instructions never is.
    """

    def __init__(self, target: str, compute_units: int | None = None) -> None:
        super().__init__(target_named(target))
        self.device = device_of(target, compute_units)
        self.estimates: list[Estimate] = []
        self._emulator = Emulator(target, Options(False, MAX_INSTRUCTIONS), machine.run_launch)
        self._skipped: list[_Skipped] = []

    @property
    def microseconds(self) -> float:
        """The estimated time of all launches so far, one after another."""
        return sum(each.microseconds for each in self.estimates)

    @property
    def title(self) -> str:
        return f"{self.device.name} ({self.device.compute_units} compute units)"

    def seconds_of(self, call: Callable[[], None]) -> float:
        """The estimated time of a call, whose launches are left out of `estimates`."""
        kept, self.estimates = self.estimates, []
        try:
            call()
            return self.microseconds / 1e6
        finally:
            self.estimates = kept

    def __str__(self) -> str:
        total = f"{self.microseconds:,.1f} us in {len(self.estimates)} launches, estimated"
        return "\n".join([total, *map(str, self.estimates)])

    def workers(self) -> int:
        return self.device.compute_units

    def allocate(self, size: int) -> tuple[int, object]:
        memory = aligned_zeros(size + WORKSPACE_ALIGNMENT, WORKSPACE_ALIGNMENT)
        return memory.ctypes.data, memory

    def run(self, launch: Launch) -> None:
        if self._skipped and self._skipped[0].launch.memory[0] is not launch.memory[0]:
            self._skipped.clear()  # They were of an earlier call, whose memory may be gone.
        profile = self._profile(launch)
        while self._run_writers(_used(launch, profile, lambda uses: uses & tracer.STEERS)):
            profile = self._profile(launch)
        self.estimates.append(estimate_profile(profile))
        if not np.any(profile.listing.code[:, pipeline.UNIT] == Unit.MATRIX):
            tables = [each for each in launch.memory if each.is_written and each.size <= MAX_TABLE_BYTES]
            takes = {each for each in tables if _is_passed(each, launch)}
            only_read = _used(
                launch, profile, lambda uses: uses & tracer.IS_READ and not uses & tracer.IS_WRITTEN
            )
            self._skipped.append(_Skipped(launch, takes, takes - only_read))

    def _profile(self, launch: Launch) -> Profile:
        buffers = [Buffer(each.name, each.address, each.size, each.is_written) for each in launch.memory]
        return profile_launch(*machine.unpack_launch(launch), buffers, self.device)

    def _run_writers(self, needed: set[Region]) -> bool:
        """Emulates the skipped launches that lead to these regions' contents, and says if there were any."""
        writers: list[_Skipped] = []
        for skipped in reversed(self._skipped[:]):
            if skipped.may_write & needed:
                needed |= skipped.takes
                writers.append(skipped)
                self._skipped.remove(skipped)
        for launch, _, _ in reversed(writers):
            self._emulate(
                launch.kernel, launch.slots[:-1], launch.memory[: -2 if launch.kernel.prints else -1]
            )
        return bool(writers)

    def _emulate(self, kernel: DeviceKernel, slots: tuple[int, ...], memory: tuple[Region, ...]) -> None:
        self._emulator.launch(kernel, slots, lambda: memory)


def _is_passed(region: Region, launch: Launch) -> bool:
    return any(region.address <= slot < region.address + region.size for slot in launch.arguments)
