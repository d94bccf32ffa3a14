"""Turns the profile of a launch into a time: one compute unit is timed, and the grid is rounds of that."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from terrazzo.host.provider import use_target
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.costs import Unit
from terrazzo.verify.amd.timing.devices import FITTED, Constants
from terrazzo.verify.amd.timing.native import pipeline as p
from terrazzo.verify.amd.timing.native import tracer
from terrazzo.verify.amd.timing.report import Estimate, Stall
from terrazzo.verify.amd.timing.tracing import Profile

_REQUEST_BYTES = np.array([1 << tracer.READ_BITS, 1 << tracer.WRITE_BITS, 1 << tracer.WRITE_BITS])
# In cycles. The measurements cannot tell these from the latencies beyond them, so they are not fitted.
_L1_LATENCY, _L2_LATENCY, _SCALAR_LATENCY = 120, 200, 40
_FETCH_BYTES = 64
_MANY_ROUNDS = 16  # From here on, the last round's shape hardly matters.
_STEADY_ROUNDS = 3
_BUSY = 0.6  # The share of the time for which a resource has to be busy to count as the bound.
_CAUSES = ("matrix unit", "issue", "LDS", "memory", "barrier")


class _Round(NamedTuple):
    """The workgroups of one or more rounds, on one compute unit."""

    cycles: float
    workgroups: int
    runs: np.ndarray  # Of each instruction, by all of their waves.
    stalls: np.ndarray
    waves: int


class _Traffic(NamedTuple):
    """For each buffer, shares of the lines that a workgroup is the first of its compute unit to ask for."""

    fabric: np.ndarray  # Those that miss the L2 cache.
    dram: np.ndarray
    bytes: np.ndarray  # All such lines, over the grid.


def _traffic(profile: Profile, work: float, warm: bool) -> _Traffic:
    """A line comes from DRAM once, unless it is `warm`, and stays in L2 if its buffer fits there."""
    device, accesses = profile.device, profile.accesses.reshape(-1, profile.accesses.shape[-1])
    lines = np.bincount(accesses[:, tracer.BUFFER], accesses[:, tracer.FRESH], len(profile.sizes))
    total = np.maximum(lines * work * _REQUEST_BYTES[p.READ], 1.0)
    resident = np.where(profile.sizes <= device.l2_bytes / 2, profile.sizes * device.dies, math.inf)
    fabric = np.minimum(profile.unshared, resident / total)
    dram = np.minimum(profile.unshared_across_dies, profile.sizes / total)
    return _Traffic(fabric, dram * (not warm), total)


def _routes(profile: Profile, traffic: _Traffic, share: float, c: Constants) -> np.ndarray:
    """What a request costs a compute unit that has this share of the chip's bandwidth."""
    device = profile.device
    peak = device.dram_bytes_per_ns / device.gigahertz * share / _REQUEST_BYTES  # In requests a cycle.
    routes = np.zeros((len(profile.sizes), p.DIRECTIONS, p.ROUTE_WORDS))
    routes[..., p.L2] = _REQUEST_BYTES / device.bytes_per_cycle
    routes[:, p.READ, p.FABRIC] = traffic.fabric / (peak[p.READ] * c.fabric_ratio)
    routes[:, p.READ, p.DRAM] = traffic.dram / (peak[p.READ] * c.dram_efficiency)
    routes[:, p.WRITE, p.DRAM] = 1 / (peak[p.WRITE] * c.write_efficiency)
    routes[:, p.ATOMIC, p.FABRIC] = c.atomic_cost / (peak[p.ATOMIC] * c.fabric_ratio)
    # Neighbours that share a line run in step, so all of them wait for its miss.
    beyond = (traffic.fabric * c.fabric_latency_ns + traffic.dram * c.dram_latency_ns) / profile.unshared
    routes[:, p.READ, p.LATENCY] = _L2_LATENCY + beyond * device.gigahertz
    routes[:, p.WRITE :, p.LATENCY] = c.write_latency
    return routes


def _time_round(profile: Profile, traffic: _Traffic, running: float, c: Constants, rounds: int = 1) -> _Round:
    """Times the fullest compute unit, while so many workgroups are running on the chip."""
    device, code = profile.device, profile.listing.code.copy()
    groups = min(math.ceil(running / device.compute_units - 1e-6), profile.occupancy.workgroups_per_unit)
    waves, code[:, p.LDS_BUSY] = groups * len(profile.paths), profile.lds_cycles
    timing = p.Timing(
        bytes_per_cycle=device.bytes_per_cycle,
        request_cycles=c.request_cycles / device.l1_scale,
        memory_queue=c.memory_queue_cycles,
        misses_in_flight=min(c.misses_in_flight * device.l1_scale, p.WINDOW - 1),
        l1_latency=_L1_LATENCY,
        l2_latency=_L2_LATENCY,
        scalar_latency=_SCALAR_LATENCY,
        lds_latency=c.lds_latency,
        lds_queue=c.lds_queue_cycles,
        barrier=c.barrier_cycles,
        branch=c.branch_cycles,
        drain=c.drain_cycles,
        memory_issue_slots=c.memory_issue_slots,
        lds_counter=CHIPS[device.chip].lds_counter,
        dispatch=c.dispatch_cycles,
    )
    finishes, ends = np.zeros((waves, p.QUEUES, p.RING)), np.zeros(waves)
    runs, stalls = np.zeros(len(code), np.int64), np.zeros((len(code), p.CAUSES))
    with use_target(None):
        p.run[1](
            code,
            profile.paths,
            profile.accesses,
            _routes(profile, traffic, min(groups / running, 1.0), c),
            np.array(timing, float),
            records=np.zeros((waves, p.WAVE_WORDS), np.int64),
            finishes=finishes,
            times=np.zeros(waves),
            paused=ends,
            arrived=np.zeros((waves, 2)),
            free=np.zeros(p.RESOURCES),
            misses=np.zeros((p.WINDOW, 2)),
            window=np.zeros(p.WINDOW_WORDS, np.int64),
            runs=runs,
            stalls=stalls,
            waiting=groups * (rounds - 1),
        )
    return _Round(max(ends.max(), finishes.max()) + c.dispatch_cycles, groups * rounds, runs, stalls, waves)


def _counts(profile: Profile) -> np.ndarray:
    """How many workgroups each sample stands for: those that are nearer to it than to another."""
    samples = profile.samples
    return np.diff([0, *((samples[1:] + samples[:-1]) // 2 + 1), profile.workgroups])


def _makespan(durations: np.ndarray, counts: np.ndarray, slots: int) -> float:
    """When the last workgroup ends, if each in turn takes the first slot to be free."""
    if counts.sum() <= slots or durations.min() == durations.max():
        return float(durations.max() * -(-counts.sum() // slots))
    if counts.sum() > _MANY_ROUNDS * slots:
        return float(max(durations @ counts / slots + durations[-1] / 2, durations.max()))
    free = [0.0] * slots
    for duration in np.repeat(durations, counts).tolist():
        heapq.heapreplace(free, free[0] + duration)
    return max(free)


def _time_grid(profile: Profile, traffic: _Traffic, c: Constants) -> tuple[float, _Round]:
    """The cycles of the whole grid, and the round that is typical of it."""
    counts, slots = _counts(profile), profile.occupancy.workgroups_per_unit * profile.device.compute_units
    typical = _time_round(profile, traffic, min(max(profile.lengths @ counts, 1.0), slots), c)
    # However short a workgroup is, it has to be dispatched, and to load something.
    least = min((c.dispatch_cycles + _L2_LATENCY) / typical.cycles, 1.0)
    durations = least + (1 - least) * profile.lengths
    span, (full, rest) = _makespan(durations, counts, slots), divmod(durations @ counts, slots)
    if not full:
        return span * typical.cycles, typical
    first = steady = typical.cycles
    if full > 1 and typical.workgroups > 1:  # They fall out of step, and then hide each other's ends.
        typical = _time_round(profile, traffic, slots, c, _STEADY_ROUNDS)
        steady = (typical.cycles - first) / (_STEADY_ROUNDS - 1)
    last = steady
    if full < _MANY_ROUNDS and span > full:
        last = min(last, _time_round(profile, traffic, max(rest / (span - full), 1.0), c).cycles)
    return first + (full - 1) * steady + (span - full) * last, typical


def _busy_cycles(
    profile: Profile, traffic: _Traffic, one: _Round, work: float, c: Constants
) -> dict[str, float]:
    """The cycles for which each resource is busy, on average over the chip."""
    code, device, accesses = profile.listing.code, profile.device, profile.accesses
    runs = one.runs * (work / one.workgroups / device.compute_units)
    unit, issue = code[:, p.UNIT], runs * code[:, p.ISSUE]
    ports = issue[(unit == Unit.VECTOR) | (unit == Unit.MATRIX)].sum() / p.SIMDS
    peak = device.dram_bytes_per_ns / device.gigahertz
    addressing = np.maximum(
        accesses[..., tracer.BYTES] / device.bytes_per_cycle,
        accesses[..., tracer.REQUESTS] * c.request_cycles / device.l1_scale,
    )
    return {
        "matrix unit": runs @ (code[:, p.BUSY] * (unit == Unit.MATRIX)) / p.SIMDS,
        "issue": max(ports, issue.sum() / one.waves),
        "LDS": runs @ profile.lds_cycles,
        "L1": addressing.sum() * work / device.compute_units,
        "fabric": traffic.bytes @ traffic.fabric / (peak * c.fabric_ratio),
        "DRAM": traffic.bytes @ traffic.dram / (peak * c.dram_efficiency),
    }


class Timed(NamedTuple):
    microseconds: float
    launch_microseconds: float
    gigahertz: float
    busy: dict[str, float]  # Shares of the time after the launch.
    typical: _Round


def time_profile(profile: Profile, warm: bool = False, c: Constants = FITTED) -> Timed:
    device, work = profile.device, float(profile.lengths @ _counts(profile))
    traffic = _traffic(profile, work, warm)
    cycles, typical = _time_grid(profile, traffic, c)
    launch = c.launch_ns * device.gigahertz
    launch += profile.listing.code_bytes @ (typical.runs > 0) / _FETCH_BYTES * c.fetch_cycles
    busy = _busy_cycles(profile, traffic, typical, work, c)
    power = (busy["matrix unit"] + c.memory_power * busy["L1"]) / (cycles + launch) * device.power_share
    gigahertz = device.gigahertz / (1 + (power / c.power_limit) ** 4) ** (c.throttling / 4)
    launch_ns, shares = (
        launch / device.gigahertz,
        {name: min(each / cycles, 1.0) for name, each in busy.items()},
    )
    return Timed((launch_ns + cycles / gigahertz) / 1000, launch_ns / 1000, gigahertz, shares, typical)


def _bound(timed: Timed) -> str:
    busiest = max(timed.busy, key=timed.busy.__getitem__)
    if timed.launch_microseconds > timed.microseconds / 2:
        return "launch"
    if timed.busy[busiest] < _BUSY:  # More waves would have hidden the latencies, or filled the chip.
        return "occupancy"
    return "memory" if busiest in ("L1", "fabric", "DRAM") else busiest


def estimate_profile(profile: Profile, warm: bool = False) -> Estimate:
    timed, device = time_profile(profile, warm), profile.device
    typical, instructions = timed.typical, profile.listing.instructions
    shares = typical.stalls / (typical.waves * typical.cycles)
    stalls = [
        Stall(instructions[pc].address, instructions[pc].text, _CAUSES[cause], float(shares[pc, cause]))
        for pc, cause in zip(*np.nonzero(shares), strict=True)
    ]
    return Estimate(
        microseconds=float(timed.microseconds),
        bound=_bound(timed),
        kernel_name=profile.listing.kernel_name,
        chip=device.chip,
        device=device.name,
        compute_units=device.compute_units,
        is_calibrated=device.is_calibrated,
        gigahertz=float(timed.gigahertz),
        launch_microseconds=float(timed.launch_microseconds),
        workgroups=profile.workgroups,
        workgroups_per_unit=profile.occupancy.workgroups_per_unit,
        occupancy_limit=profile.occupancy.limited_by,
        busy={name: float(share) for name, share in timed.busy.items()},
        stalls=tuple(sorted(stalls, key=lambda stall: -stall.share)),
    )
