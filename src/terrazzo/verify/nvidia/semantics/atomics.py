"""`atom` and `red`. Lanes that share an address are serialised, lowest first."""

import operator
from collections.abc import Callable

from terrazzo.verify.emulation.arithmetic import largest, smallest
from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.native import stepping
from terrazzo.verify.emulation.steps import Lanes, where
from terrazzo.verify.nvidia.native import state
from terrazzo.verify.nvidia.operands import Operands, number
from terrazzo.verify.nvidia.semantics.floats import HALVES, elements, joined
from terrazzo.verify.nvidia.semantics.memory import Order, access, vector_length
from terrazzo.verify.nvidia.semantics.rounding import flushed, rounded
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.syntax import BITS, Malformed, is_float

# Each operation's types, and its function of the old value and the sources.
OPERATIONS: dict[str, tuple[str, Callable[..., Lanes]]] = {
    "add": (f"s32 u32 u64 f32 f64 {HALVES}", operator.add),
    "min": (f"s32 u32 s64 u64 {HALVES}", lambda a, b: smallest(a, b) if a.is_float else a.minimum(b)),
    "max": (f"s32 u32 s64 u64 {HALVES}", lambda a, b: largest(a, b) if a.is_float else a.maximum(b)),
    "inc": ("u32", lambda old, limit: where(old >= limit, 0, old + 1)),
    "dec": ("u32", lambda old, limit: where((old == 0) | (old > limit), limit, old - 1)),
    "and": ("b32 b64", operator.and_),
    "or": ("b32 b64", operator.or_),
    "xor": ("b32 b64", operator.xor),
    "exch": ("b32 b64", lambda _, value: value),
    "cas": ("b16 b32 b64", lambda old, seen, new: where(old == seen, new, old)),
}


def updated(name: str, type: str, flushes: bool, old: Lanes, sources: list[Lanes]) -> Lanes:
    """The bits that replace `old`."""
    function, element = OPERATIONS[name][1], type.removesuffix("x2")
    if not is_float(type):
        return function(*(number(each, type) for each in (old, *sources))).bits
    pairs = zip(elements(old, type), elements(sources[0], type), strict=True)
    if flushes:
        return rounded(flushed(function(*(flushed(each, type) for each in next(pairs))), type), type)
    return joined([rounded(function(*pair), element) for pair in pairs], type)


@instruction("atom red")
def _atomic(op: Operands) -> None:
    order = Order.of(op, op.take("relaxed", "acquire", "release", "acq_rel") or "relaxed")
    steps, space, name, count = op.steps, op.space(), op.need(*OPERATIONS), vector_length(op)
    type, returns, arity = op.type(OPERATIONS[name][0]), op.name == "atom", 1 + (name == "cas")
    if type in HALVES.split():
        op.need("noftz")
    operands, bits = op.operands(returns + 1 + arity + op.take_cache_hints()), BITS[type]
    address, size = op.address(operands[returns], space), count * bits // 8
    if size > state.GRANULE:
        raise Malformed("the vector is wider than 16 bytes")
    vectors = [op.vector(each, count) for each in operands[returns + 1 :][:arity]]
    sources = [[op.bits(each, type) for each in items] for items in zip(*vectors, strict=True)]
    flushes, words = (
        type == "f32" and address.space not in (state.SHARED, state.CLUSTER_SHARED),
        -(-size // 4),
    )

    def element(value: Lanes, at: int) -> Lanes:
        word, shift = divmod(at * bits, 32)
        return value.word(word) >> shift if shift else value.word(word)

    waiting, found = op.active & size, steps.join(*[0] * words)
    access(
        address._replace(slack=3 * (name == "cas")), waiting, size, state.WRITES | order.kind, state.THREAD, 0
    )
    turn_starts = steps.count
    counts = steps.make(transfers.first_at_each_place, waiting)
    old = steps.make(transfers.load, counts, words, rows=words)
    new = [updated(name, type, flushes, element(old, at), sources[at]) for at in range(count)]
    if count > 1:
        new = [joined(new[at : at + 2], type) for at in range(0, count, 2)] if bits == 16 else new
        new = [steps.join(*new)]
    steps.do(transfers.store, new[0], counts)
    for at in range(words):
        found.word(at).assign(found.word(at) | old.word(at))
    waiting.assign(waiting - counts)
    steps.do(stepping.go_to_step, waiting, turn_starts)

    order.after_write(op)
    if returns:
        order.after_read(op)
        for at, register in enumerate(op.vector(operands[0], count)):
            op.write(register, type, element(found, at))
