"""Control flow within one instruction, on values that are the same in every lane."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from terrazzo.verify.emulation.arithmetic import trailing_zeros
from terrazzo.verify.emulation.native import stepping
from terrazzo.verify.emulation.steps import Lanes, ballot
from terrazzo.verify.nvidia.native import ordering, state
from terrazzo.verify.nvidia.operands import Operands

_Case = TypeVar("_Case")


@contextmanager
def each_bit(bits: Lanes) -> Iterator[Lanes]:
    """Repeats the block with the index of each set bit, of which there is at least one."""
    steps = bits.steps
    left, start = steps.join(bits), steps.count
    yield trailing_zeros(left)
    left.assign(left & left - 1)
    steps.do(stepping.go_to_step, left, start)


@contextmanager
def each_thread(op: Operands) -> Iterator[Lanes]:
    """Repeats the block for each active lane, for an instruction that a single thread issues."""
    op.steps.do(ordering.tick)
    with each_bit(ballot(op.active).word(0)) as lane:
        yield lane


@contextmanager
def each_chunk(count: Lanes) -> Iterator[tuple[Lanes, Lanes]]:
    """Repeats the block with a number under `count` in each lane, and the mask of those that have one."""
    steps = count.steps
    number, start = steps.join(steps.lane), steps.count
    yield number, number < count
    number.assign(number + state.LANES)
    steps.do(stepping.go_to_step, number < count, start)


def switch(code: Lanes, cases: Mapping[int, _Case], problem: str) -> Iterator[_Case]:
    """Yields each case, such that the steps that are made for it run only if it is that of `code`."""
    steps = code.steps
    steps.fail_if(~is_among(code, *cases), "descriptor", problem, code)
    for key, case in cases.items():
        temporaries = steps.next_temporary
        with steps.unless(code != key):
            yield case
        steps.next_temporary = temporaries


def is_among(code: Lanes, *keys: int) -> Lanes:
    """Whether a code is one of some keys, which are all under 32."""
    return (code < 32) & ((1 << code & sum(1 << key for key in keys)) != 0)


def from_thread(value: Lanes, lane: Lanes) -> Lanes:
    """One lane's value, of 32 or 64 bits, in every lane."""
    if value.width == 32:
        return value.from_lane(lane).view(value.kind)
    return value.steps.join(*(value.word(at).from_lane(lane) for at in (0, 1)), kind=value.kind)
