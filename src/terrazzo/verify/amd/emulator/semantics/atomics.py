"""Atomic instructions. Lanes that share an address are serialised, lowest first."""

import operator
from collections.abc import Callable
from functools import partial

from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.emulator.semantics.spaces import SPACES, Request, data_and_address
from terrazzo.verify.amd.emulator.semantics.table import expand, instruction, type_in
from terrazzo.verify.emulation.arithmetic import largest, pack, smallest
from terrazzo.verify.emulation.native import stepping
from terrazzo.verify.emulation.native.memory import first_at_each_place, load, store
from terrazzo.verify.emulation.steps import WORDS, Lanes, where

Combine = Callable[..., Lanes]


def _add_halves(type: str, old: Lanes, value: Lanes) -> Lanes:
    def number(word: Lanes) -> Lanes:
        return word.call("from_f16") if type == "f16" else (word << 16).view("f32")

    return pack(*((number(old >> first) + number(value >> first)).call(f"to_{type}") for first in (0, 16)))


def _atomic(family: str, kind: str, combine: Combine, operands: int, op: Operands) -> None:
    steps, words, returns = op.steps, WORDS[kind], op.first_source > 0
    source, address = data_and_address(op, family, returns)
    if family == "ds":
        values = [op.rows(source + at, words).view(kind) for at in range(operands)]
    else:
        values = [op.rows(source, words * operands).word(at * words).view(kind) for at in range(operands)]
    is_scalar = family.startswith("s")
    # No atomic is 16 bits wide, so a tensor's first or last half is swapped with the rest of its word.
    slack = 3 * (operands == 2)
    request = Request(4 * words, state.ATOMIC, steps.zero, steps.lane == 0 if is_scalar else op.mask, slack)
    located = SPACES[family](op, address, request)
    waiting, found = steps.join(located.counts), steps.join(*[0] * words, kind=kind)

    turn_starts = steps.count
    counts = steps.make(first_at_each_place, waiting)
    old = steps.make(load, counts, words, rows=words).view(kind)
    steps.do(store, combine(old, *values), counts)
    for at in range(words):
        found.word(at).assign(found.word(at) | old.word(at))
    waiting.assign(waiting - counts)
    steps.do(stepping.go_to_step, waiting, turn_starts)

    if not returns:
        located.issue(op)
        return
    # Where the data's registers take the result, a compare-and-swap keeps the value that it compared with.
    results = [found.word(at).from_lane(steps.zero) if is_scalar else found.word(at) for at in range(words)]
    width, halves = op.register(0).width, op.halves(0)
    op.put(0, steps.join(*results, *(values[-1].word(at) for at in range(width - words))), width, loads=True)
    located.issue(op, range(halves.start, halves.start + 2 * words))


def _define(older: str, newer: str, types: str, combine: Combine, operands: int = 1) -> None:
    """Defines an atomic in every memory family. `older` is its gfx9 name, which has no integer type."""
    for type in expand(types):
        kind = "u32" if type.endswith("16") else type_in(f"_{type}")
        suffix = f"_{type}" if "f" in type else "_x2" * (WORDS[kind] == 2)
        for family in ("global", "flat", "buffer", "s", "s_buffer"):
            names = f"{family}_atomic_{newer}_{type} " + (older and f"{family}_atomic_{older}{suffix}")
            instruction(names)(partial(_atomic, family, kind, combine, operands))
        instruction(f"ds_{newer}{{,_rtn}}_{type}")(partial(_atomic, "ds", kind, combine, operands))


_BITS, _UNSIGNED, _SIGNED, _FLOATS = (f"{family}{{32,64}}" for family in "buif")
_define("add", "add", f"{_UNSIGNED} {_FLOATS}", operator.add)
_define("sub", "sub", _UNSIGNED, operator.sub)
_define("", "rsub", _UNSIGNED, lambda old, value: value - old)
_define("inc", "inc", _UNSIGNED, lambda old, limit: where(old >= limit, 0, old + 1))
_define("dec", "dec", _UNSIGNED, lambda old, limit: where((old == 0) | (old > limit), limit, old - 1))
_define("", "cond_sub", "u32", lambda old, value: where(old >= value, old - value, old))
_define("", "{sub_clamp,csub}", "u32", lambda old, value: old - old.minimum(value))
_define("smin", "min", _SIGNED, Lanes.minimum)
_define("smax", "max", _SIGNED, Lanes.maximum)
_define("umin", "min", _UNSIGNED, Lanes.minimum)
_define("umax", "max", _UNSIGNED, Lanes.maximum)
_define("", "min{,_num}", _FLOATS, smallest)
_define("", "max{,_num}", _FLOATS, largest)
_define("and", "and", _BITS, operator.and_)
_define("or", "or", _BITS, operator.or_)
_define("xor", "xor", _BITS, operator.xor)
_define("", "mskor", _BITS, lambda old, mask, value: old & ~mask | value, operands=2)
_define("swap", "{swap,wrxchg,storexchg}", _BITS, lambda _, value: value)
_define(
    "cmpswap", "{cmpswap,cmpstore}", _BITS, lambda old, new, seen: where(old == seen, new, old), operands=2
)
_define("", "cmpst", f"{_BITS} {_FLOATS}", lambda old, seen, new: where(old == seen, new, old), operands=2)
_define("", "pk_add", "f16", partial(_add_halves, "f16"))
_define("", "pk_add", "bf16", partial(_add_halves, "bf16"))
