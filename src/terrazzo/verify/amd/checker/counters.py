"""Each chip's wait counters, and the registers that an operation holds until its counter retires it.

A counter counts several queues. Within an ordered queue, operations finish in the order of their issue, so a
wait for `n` finishes every operation that has `n` later ones behind it, whatever the other queues hold.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

from terrazzo.verify.amd.checker import kinds as k
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.findings import Rule
from terrazzo.verify.amd.checker.modes import EXPERT, REPLAY
from terrazzo.verify.amd.checker.registers import VECTORS

__all__ = ["HOLDS", "QUEUES", "Hold", "Queue"]


@dataclass(frozen=True, eq=False)
class Queue:
    counter: str
    capacity: int  # Of the counter.
    members: int  # Any of these kinds...
    unless: int = 0  # ...and none of these.
    ordered: bool = True
    stalls: bool = True  # Issue waits at a full counter, which finishes the oldest (RDNA4 ISA, 5.7.1).
    drained_by: int = 0  # Kinds of instruction before which the hardware empties it.
    mode: int = 0  # It counts only in this mode.
    behind: int = 0  # Kinds in the counter's other queues that cannot finish before an earlier member.

    def is_aged_by(self, kind: int) -> bool:
        return bool(kind & (self.members | self.behind)) and not kind & self.unless


# CDNA's manuals promise no stall at a full counter, and LLVM counts on none.
_GFX9 = (
    Queue("vmcnt", 63, k.VMEM, unless=k.FLAT, stalls=False),
    Queue("vmcnt", 63, k.FLAT, ordered=False),
    Queue("lgkmcnt", 15, k.DS, stalls=False),
    Queue("lgkmcnt", 15, k.SMEM | k.FLAT, ordered=False),
)
_GFX11 = (
    Queue("vmcnt", 63, k.LOAD),
    Queue("vscnt", 63, k.STORE),
    Queue("lgkmcnt", 63, k.DS | k.FLAT),
    Queue("lgkmcnt", 63, k.SMEM | k.MESSAGE, ordered=False),
)
_GFX12 = (
    Queue("loadcnt", 63, k.LOAD),
    Queue("storecnt", 63, k.STORE),
    Queue("dscnt", 63, k.DS | k.FLAT),
    Queue("kmcnt", 31, k.SMEM | k.MESSAGE, ordered=False),
    *(
        Queue("va_vdst", 15, pipe, stalls=False, mode=EXPERT)
        for pipe in (k.PLAIN | k.DOT | k.NOP, k.TRANSCENDENTAL, k.DOUBLE, k.WMMA)
    ),
    # No wait names this one. At most 15 VALU instructions are in flight, and at most 9 overtake a WMMA.
    Queue("valu", 15 + 9, k.VALU, mode=EXPERT),
    *(Queue("vm_vsrc", 7, path, stalls=False, mode=EXPERT) for path in (k.DS, k.GLOBAL, k.BUFFER)),
)
_GFX1250 = (
    # A wide WMMA leaves va_vdst after all earlier VALU instructions (LLVM PR 218326).
    *(replace(queue, behind=k.RETIRES_LAST) if queue.counter == "va_vdst" else queue for queue in _GFX12),
    Queue("asynccnt", 63, k.ASYNC),
    Queue("tensorcnt", 63, k.TENSOR),
    Queue("xcnt", 63, k.LOAD | k.STORE, drained_by=k.SMEM | k.DRAINS_XCNT, mode=REPLAY),
    Queue("xcnt", 63, k.SMEM, ordered=False, drained_by=k.LOAD | k.STORE | k.DRAINS_XCNT, mode=REPLAY),
)
QUEUES = {
    **dict.fromkeys(("gfx942", "gfx950"), _GFX9),
    **dict.fromkeys(("gfx1100", "gfx1151"), _GFX11),
    **dict.fromkeys(("gfx1200", "gfx1201"), _GFX12),
    "gfx1250": _GFX1250,
}


@functools.cache
def queues_of(chip: str, kind: int, mode: int) -> tuple[Queue, ...]:
    return tuple(queue for queue in queues_aged_by(chip, kind, mode) if kind & queue.members)


@functools.cache
def queues_aged_by(chip: str, kind: int, mode: int) -> tuple[Queue, ...]:
    return tuple(
        queue for queue in QUEUES[chip] if queue.is_aged_by(kind) and mode & queue.mode == queue.mode
    )


def is_finished(queue: Queue, age: int, left: int | None = None) -> bool:
    """Whether an operation `age` places back in `queue` has retired, after a wait that leaves `left`."""
    if left is None:
        return queue.ordered and queue.stalls and age >= queue.capacity
    return left == 0 or (queue.ordered and age >= left)


@dataclass(frozen=True, eq=False)
class Hold:
    """A rule that an operation counted by `counters` holds the registers `takes` until it retires."""

    rule: Rule
    counters: tuple[str, ...]
    takes: Callable[[Effects], int]
    broken_by: Callable[[Effects], int]
    message: str
    implied_by: tuple[str, ...] = ()  # Counters of a later stage of the same operation.
    ordered_before: Callable[[Effects], int] | None = None  # What another pipe must touch, to wait for it.
    waited_by: int = 0  # Kinds of instruction that the hardware itself holds back.


_WAITCNTS = "LLVM, SIInsertWaitcnts"
_LOAD = Rule("load-in-flight", f"{_WAITCNTS}: generateWaitcntInstBefore; RDNA4 ISA, 5.7.1")
_REPLAY = Rule("replay-source", f"{_WAITCNTS}: X_CNT")
_ALU = Rule("expert-alu-in-flight", f"{_WAITCNTS}: VA_VDST (PRs 170319, 201619)")
_SOURCE = Rule("expert-source-unread", f"{_WAITCNTS}: VM_VSRC (PR 170319)")

_LOADING = "{registers} may still be loading"
_FINISHED = ("loadcnt", "storecnt", "dscnt", "kmcnt", "asynccnt")
_reads, _writes, _touches = attrgetter("reads"), attrgetter("writes"), attrgetter("touches")


def _touches_unless_behind(kind: int) -> Callable[[Effects], int]:
    """The registers that conflict with a load. A later load of the same in-order queue may overwrite them."""
    return lambda effects: effects.reads if effects.kind & (kind | k.FLAT) == kind else effects.touches


def _of(kind: int, part: Callable[[Effects], int]) -> Callable[[Effects], int]:
    return lambda effects: part(effects) if effects.kind & kind and not effects.kind & k.PREFETCH else 0


HOLDS = (
    Hold(_LOAD, ("vmcnt",), _writes, _touches_unless_behind(k.VMEM), _LOADING),
    Hold(_LOAD, ("loadcnt", "kmcnt"), _writes, _touches, _LOADING),
    Hold(_LOAD, ("lgkmcnt", "dscnt"), _of(k.DS, _writes), _touches_unless_behind(k.DS), _LOADING),
    Hold(_LOAD, ("lgkmcnt", "dscnt"), _of(k.SMEM | k.FLAT | k.MESSAGE, _writes), _touches, _LOADING),
    Hold(
        _REPLAY,
        ("xcnt",),
        _of(k.LOAD | k.STORE | k.SMEM, _reads),
        _writes,
        "{registers} is overwritten while a page fault may still replay the access that reads it",
        implied_by=_FINISHED,
        waited_by=k.LOAD | k.STORE,
    ),
    Hold(
        _ALU,
        ("va_vdst",),
        lambda effects: effects.writes & VECTORS,
        _of(k.MEMORY, _touches),
        "in expert scheduling mode, {registers} may not be written yet",
        implied_by=("valu",),
        ordered_before=_of(k.VALU, _touches),
    ),
    Hold(
        _ALU,
        ("va_vdst",),
        lambda effects: effects.reads & VECTORS,
        _of(k.MEMORY, _writes),
        "in expert scheduling mode, the load may land in {registers} before the ALU reads it",
        implied_by=("valu",),
        ordered_before=_of(k.VALU, _writes),
    ),
    Hold(
        _SOURCE,
        ("vm_vsrc",),
        _of(k.MEMORY, lambda effects: effects.reads & VECTORS),
        _writes,
        "in expert scheduling mode, {registers} may be overwritten before the memory instruction reads it",
        implied_by=_FINISHED,
    ),
)
