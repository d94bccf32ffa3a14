"""The loop that times traced waves on one compute unit, instruction by instruction, in cycles.

A wave issues in order, and waits for its unit, for room in a queue, for a counter or at a barrier. A memory
access passes the address unit and then shares of the L2 cache, the fabric and DRAM, each a pipe with a rate.
"""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.verify.amd.isa.costs import Unit
from terrazzo.verify.amd.timing.native.tracer import BUFFER, BYTES, FRESH, MISSES, REQUESTS

# Operations of a queue finish in order.
LOADS, STORES, SHARED, SCALARS, COPIES, TENSORS, QUEUES = range(7)
RING = 64  # No counter holds more.
# An instruction's columns. From WAITS on, what it leaves in flight in each queue: RING for all.
UNIT, ISSUE, BUSY, LDS_BUSY, QUEUE, DIRECTION, ACTION, WAITS = range(8)
INSTRUCTION_WORDS = WAITS + QUEUES
READ, WRITE, ATOMIC, DIRECTIONS = range(4)
# Actions. EXCLUDES_MATRIX is a vector instruction that cannot run beside a matrix one.
BRANCHES, WAITS_FOR_COUNTERS, ARRIVES, DEPARTS, ENDS, SETS_PRIORITY, EXCLUDES_MATRIX = (
    1 << at for at in range(7)
)
# The cycles that a request takes of each pipe, and its latency, by buffer and direction.
L2, FABRIC, DRAM, LATENCY, ROUTE_WORDS = range(5)
# Causes of stalls.
FOR_MATRIX, FOR_ISSUE, FOR_LDS, FOR_MEMORY, FOR_BARRIER, CAUSES = range(6)
# A wave's record. ISSUED has a word for each queue.
PC, BRANCHES_TAKEN, ACCESSES_MADE, ARRIVALS, PRIORITY, ISSUED = range(6)
WAVE_WORDS = ISSUED + QUEUES
# When each shared resource is next free. The pipes come first, then three ports for each SIMD.
ADDRESS_UNIT, LDS_UNIT, LAST_LOAD, LAST_SCALAR, PORTS = range(DRAM + 1, DRAM + 6)
SIMDS = 4
RESOURCES = PORTS + 4 * SIMDS
WINDOW = 1024  # At least as many misses as can be in flight.
OLDEST, NEWEST, IN_FLIGHT, WINDOW_WORDS = range(4)
BLOCKED, ENDED = 1e30, 2e30  # In place of a wave's time.

_SCALAR, _VECTOR, _MATRIX, _LDS, _MEMORY, _SCALAR_MEMORY = (int(unit) for unit in list(Unit)[1:])


class Timing(NamedTuple):
    """A compute unit's rates and latencies, in cycles."""

    bytes_per_cycle: float
    request_cycles: float
    memory_queue: float  # How far a wave may run ahead of the address unit.
    misses_in_flight: float
    l1_latency: float
    l2_latency: float
    scalar_latency: float
    lds_latency: float
    lds_queue: float
    barrier: float
    branch: float
    drain: float
    memory_issue_slots: float
    lds_counter: float
    dispatch: float


class _Unit(NamedTuple):
    timing: Timing
    free: tz.Tensor
    routes: tz.Tensor
    misses: tz.Tensor  # A ring of the accesses in flight: when each ends, and its lines.
    window: tz.Tensor


@tz.function
def _access(unit: _Unit, access: tz.Tensor, direction: tz.Index, now: tz.Scalar) -> tz.Scalar:
    """Sends a vector memory access on its way, and returns when it finishes."""
    timing, free, window = unit.timing, unit.free, unit.window
    misses, fresh = access[MISSES].to(tz.int64), access[FRESH].to(tz.float64)
    start, route = max(now, free[ADDRESS_UNIT]), unit.routes[access[BUFFER], direction]
    lines = misses if direction == READ else (misses + 1) >> 1
    while window[IN_FLIGHT] and window[IN_FLIGHT] + lines > timing.misses_in_flight:
        oldest = unit.misses[window[OLDEST] & WINDOW - 1]
        excess = (window[IN_FLIGHT] + lines - timing.misses_in_flight) / oldest[1]
        start += max(oldest[0] - start, 0.0) * min(excess, 1.0)
        if excess < 1:
            break
        window[OLDEST], window[IN_FLIGHT] = window[OLDEST] + 1, window[IN_FLIGHT] - oldest[1].to(tz.int64)
    cycles = max(access[BYTES].to(tz.float64), 256.0) / timing.bytes_per_cycle
    done = free[ADDRESS_UNIT] = start + max(cycles, access[REQUESTS].to(tz.float64) * timing.request_cycles)
    for pipe in tz.unrolled(DRAM + 1):
        requests = misses.to(tz.float64) if pipe == L2 or direction == ATOMIC else fresh
        if requests:
            free[pipe] = max(free[pipe], start) + requests * route[pipe]
            done = max(done, free[pipe])
    done += route[LATENCY] if fresh else timing.l2_latency if misses else timing.l1_latency
    if direction == READ:
        done = free[LAST_LOAD] = max(done, free[LAST_LOAD])  # A hit returns behind the misses before it.
    if lines:
        unit.misses[window[NEWEST] & WINDOW - 1, 0], unit.misses[window[NEWEST] & WINDOW - 1, 1] = done, lines
        window[NEWEST], window[IN_FLIGHT] = window[NEWEST] + 1, window[IN_FLIGHT] + lines
    return done


@tz.function
def _finish_of(record: tz.Tensor, finishes: tz.Tensor, queue: tz.Index, left: tz.Index) -> tz.Scalar:
    """When a queue is down to `left` operations."""
    return finishes[queue, (record[ISSUED + queue] - 1 - left) & RING - 1]


@tz.function
def _release(
    records: tz.Tensor, times: tz.Tensor, arrived: tz.Tensor, first: tz.Index, waves: tz.Index
) -> None:
    """Wakes the workgroup's waves at a barrier, if none is still on its way there."""
    least = 1 << 62
    for number in range(first, first + waves):
        least = least if times[number] == ENDED else min(least, records[number, ARRIVALS])
    for number in range(first, first + waves):
        if times[number] == BLOCKED and records[number, ARRIVALS] <= least:
            times[number] = arrived[first, records[number, ARRIVALS] & 1]


@tz.function
def _replace(
    records: tz.Tensor, times: tz.Tensor, paused: tz.Tensor, first: tz.Index, waves: tz.Index, timing: Timing
) -> tz.Scalar | bool:
    """Starts a workgroup again, if all of its waves have ended."""
    start = 0.0
    for number in range(first, first + waves):
        if times[number] != ENDED:
            return False
        start = max(start, paused[number] + timing.dispatch)
    for number in range(first, first + waves):
        times[number], paused[number] = start, 0.0
        for field in range(ISSUED):
            records[number, field] = 0
    return True


@tz.kernel
def run(
    code: tz.Tensor,
    paths: tz.Tensor,
    accesses: tz.Tensor,
    routes: tz.Tensor,
    constants: tz.Tensor,
    records: tz.Tensor,
    finishes: tz.Tensor,
    times: tz.Tensor,
    paused: tz.Tensor,
    arrived: tz.Tensor,
    free: tz.Tensor,
    misses: tz.Tensor,
    window: tz.Tensor,
    runs: tz.Tensor,
    stalls: tz.Tensor,
    waiting: int,
) -> None:
    """Runs copies of a traced workgroup side by side, and `waiting` more as those end.

    It leaves in `paused` when each wave ended.
    """
    timing = Timing(*[constants[at] for at in range(len(Timing._fields))])
    code, records, times, free = code.unchecked(), records.unchecked(), times.unchecked(), free.unchecked()
    stalls, runs, paused, arrived = (
        stalls.unchecked(),
        runs.unchecked(),
        paused.unchecked(),
        arrived.unchecked(),
    )
    unit = _Unit(timing, free, routes.unchecked(), misses.unchecked(), window.unchecked())
    waves, group_waves = records.shape[0], paths.shape[0]
    # A wave has to take turns only at the units that it shares.
    first_shared = _SCALAR if waves > SIMDS else _LDS
    while True:
        number, earliest, horizon = 0, BLOCKED, BLOCKED
        for other in range(waves):
            time = times[other] - records[other, PRIORITY] * 0.01
            number = tz.where(time < earliest, other, number)
            earliest, horizon = min(earliest, time), min(horizon, max(earliest, time))
        if earliest == BLOCKED:
            return
        record, finish, now = records[number], finishes.unchecked()[number], times[number]
        member, ports, pc = number % group_waves, PORTS + 4 * (number & SIMDS - 1), record[PC]
        if paused[number]:
            stalls[pc - 1, FOR_BARRIER] += max(now - paused[number], 0.0)
            now, paused[number] = max(now, paused[number]), 0.0
        horizon += 0.05
        while True:
            instruction = code[pc]
            kind, action, queue = instruction[UNIT], instruction[ACTION], instruction[QUEUE]
            if kind >= first_shared and now > horizon:
                break
            ready, cause = now, FOR_ISSUE
            if kind >= _LDS:
                is_lds, room = kind == _LDS, int(timing.lds_counter) if queue == SHARED else RING - 1
                ahead = (
                    free[LDS_UNIT] - timing.lds_queue if is_lds else free[ADDRESS_UNIT] - timing.memory_queue
                )
                ready = max(_finish_of(record, finish, queue, room - 1), 0.0 if queue == SCALARS else ahead)
                cause = tz.where(is_lds, FOR_LDS, FOR_MEMORY)
            elif kind:
                ready = free[ports + min(kind, _VECTOR)]
                idle = free[ports + _MATRIX] + (timing.drain if action & EXCLUDES_MATRIX else 0.0)
                if (kind == _MATRIX or action & EXCLUDES_MATRIX) and idle > ready:
                    ready, cause = idle, FOR_MATRIX
            elif action & WAITS_FOR_COUNTERS:
                for each in range(QUEUES):
                    left = instruction[WAITS + each]
                    if left < RING and _finish_of(record, finish, each, left) > ready:
                        ready = _finish_of(record, finish, each, left)
                        cause = tz.where(each == SHARED, FOR_LDS, FOR_MEMORY)
            if ready > now:
                stalls[pc, cause] += ready - now
                now = ready
                if kind >= first_shared and now > horizon:
                    break
            runs[pc] += 1
            if kind >= _LDS:
                done = now
                if instruction[LDS_BUSY]:
                    free[LDS_UNIT] = max(free[LDS_UNIT], now) + instruction[LDS_BUSY]
                    done = free[LDS_UNIT] + timing.lds_latency
                if kind != _LDS:
                    access = accesses.unchecked()[member, min(record[ACCESSES_MADE], accesses.shape[1] - 1)]
                    record[ACCESSES_MADE] += 1
                    if kind == _MEMORY:
                        done = max(done, _access(unit, access, instruction[DIRECTION], now))
                    else:
                        latency = unit.routes[access[BUFFER], READ, LATENCY] if access[FRESH] else 0.0
                        free[LAST_SCALAR] = max(free[LAST_SCALAR], now + max(latency, timing.scalar_latency))
                        done = free[LAST_SCALAR]
                finish[queue, record[ISSUED + queue] & RING - 1] = max(
                    done, _finish_of(record, finish, queue, 0)
                )
                record[ISSUED + queue] += 1
            elif kind:
                free[ports + min(kind, _VECTOR)] = now + instruction[ISSUE]
                if kind == _MATRIX:
                    free[ports + _MATRIX] = now + instruction[BUSY]
            now, pc = (
                now + instruction[ISSUE] * (timing.memory_issue_slots if kind == _MEMORY else 1.0),
                pc + 1,
            )
            if action & BRANCHES:
                target = paths.unchecked()[member, record[BRANCHES_TAKEN]].to(tz.int64)
                now, pc = now + (timing.branch if target != pc else 0.0), target
                record[BRANCHES_TAKEN] += 1
            elif action & SETS_PRIORITY:
                record[PRIORITY] = instruction[BUSY]
            elif action & (ARRIVES | DEPARTS | ENDS):
                first = number - member
                if action & ARRIVES:
                    record[ARRIVALS] += 1
                    phase = record[ARRIVALS] & 1
                    arrived[first, phase] = max(arrived[first, phase], now + timing.barrier)
                if action & (DEPARTS | ENDS):
                    paused[number], now = now, ENDED if action & ENDS else BLOCKED
                times[number] = now
                _release(records, times, arrived, first, group_waves)
                if action & ENDS and waiting and _replace(records, times, paused, first, group_waves, timing):
                    waiting, pc = waiting - 1, 0
                now = times[number]
                break
        times[number], record[PC] = now, pc
