"""Replays the allocations and program calls of one run of an operator's body, on other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from terrazzo.host.operands import Operand, operands_in, pairs_to_keep_apart
from terrazzo.host.programs import BoundCall, Guard, still_hold
from terrazzo.host.tensors import count_change, libraries, plain_tensors

Function = Callable[..., Any]
# One value for each parameter, in order. That of `**options` is a tuple of (name, value) pairs.
Arguments = tuple[Any, ...]
Addresses = tuple[int, ...]
Replay = Callable[[Addresses, Arguments], Any]


def rebuilt(kind: Any, items: Sequence[Any]) -> Any:
    """A list, tuple or named tuple of the type `kind`, with these items."""
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def result_builder(result: Any, getter: Callable[[Operand], Function], is_field: bool = False) -> Function:
    """A function that makes the caller's form of a body's result. `getter` gives one for each operand."""
    if isinstance(result, Operand):
        return getter(result)
    if isinstance(result, tuple | list):
        kind, is_object = type(result), hasattr(result, "__terrazzo_result__")
        parts = [result_builder(each, getter, is_object or is_field) for each in result]
        if is_object:
            return lambda tensors: rebuilt(kind, [part(tensors) for part in parts]).__terrazzo_result__()
        return lambda tensors: rebuilt(kind, [part(tensors) for part in parts])
    if result is not None and not is_field:
        raise TypeError(
            f"an operator returned a {type(result).__name__}; it should return None, an Operand or a tuple"
        )
    return lambda tensors: result


def written_by(calls: Sequence[BoundCall]) -> list[Operand]:
    """The operands that these calls write."""
    leaves = [leaf for call in calls for name, leaf in call.leaves.items() if name in call.written]
    return [each for each in leaves if isinstance(each, Operand)]


class Trace:
    """What one run of a body did. Its tensors are numbered: the arguments' first, then the allocations."""

    def __init__(
        self, given: list[Operand], written: list[Operand], calls: Sequence[BoundCall], result: Any
    ) -> None:
        self.given, self.written, self.calls, self.result = given, written, calls, result
        self.leaves = [call.leaves for call in calls]
        self.used = [*(leaf for leaves in self.leaves for leaf in leaves.values()), *operands_in(result)]
        bases = dict.fromkeys(each.base for each in self.used if isinstance(each, Operand))
        self.allocations = [each for each in bases if each.allocated_by in given]
        self.numbers = {each: number for number, each in enumerate(given + self.allocations)}

    def is_replayable(self) -> bool:
        """Whether the body worked only on views of its arguments and allocations, and saw no values."""
        results = [*operands_in(self.result)]
        return (
            bool(self.calls)
            and all(isinstance(each, Operand) and each.base in self.numbers for each in self.used)
            and not any(each.is_copy for each in self.used)
            and not any(each.is_exposed for each in self.numbers)
            and all(type(each.given) in libraries for each in self.given)
            and all(each.shape == each.base.shape for each in results)
            # An empty tensor's key need not tell its device.
            and not any(0 in each.shape for each in self.given)
        )

    def replay(self, slow_path: Replay, body_guards: Sequence[Guard]) -> Replay:
        """A function that does the same for other tensors. It keeps none of this call's alive."""
        allocators: list[Any] = [
            (each.allocate, libraries[type(each.owner)].address) for each in self.allocations
        ]
        steps = [
            (call.repeater([*leaves]), [self.numbers[leaf.base] for leaf in leaves.values()])
            for call, leaves in zip(self.calls, self.leaves, strict=True)
        ]
        guards = [*body_guards, *(guard for call in self.calls for guard in call.guards)]
        first = len(self.given)
        if len(steps) == 1 and self.allocations == [self.result] and not (guards or self.written):
            return _replay_one_call(allocators[0], *steps[0], first + 1)

        picks = [(repeat, _picker(numbers)) for repeat, numbers in steps]
        stored = {self.numbers[each.base] for each in written_by(self.calls)} & {*range(first)}
        returned = [self.numbers[each.base] for each in operands_in(self.result)]
        needs_arguments = bool(self.written) or any(number < first for number in returned)
        offset, are_apart = 0 if needs_arguments else first, self._aliasing_check()
        build = result_builder(self.result, lambda operand: itemgetter(self.numbers[operand.base] - offset))

        def replay(addresses: Addresses, arguments: Arguments) -> Any:
            tensors: list[Any] = []
            if guards and not still_hold(guards):
                return slow_path(addresses, arguments)
            if needs_arguments:
                tensors = [each for each in plain_tensors(arguments) if type(each) in libraries]
                outputs = [tensors[number] for number in stored]
                if not are_apart(addresses) or not all(libraries[type(t)].is_writable(t) for t in outputs):
                    return slow_path(addresses, arguments)
                for each in outputs:
                    count_change(each)
            for allocate, address_of in allocators:
                tensors.append(tensor := allocate())
                addresses += (address_of(tensor),)
            for repeat, pick in picks:
                repeat(pick(addresses), (arguments, tensors))
            return build(tensors)

        return replay

    def _aliasing_check(self) -> Callable[[Addresses], bool]:
        """A test that other addresses would pass `check_aliasing`, as the recorded ones did.

        Overlap depends only on the distance between two tensors. So a pair passes if its byte ranges are
        disjoint, or if it lies as far apart as it did, as the keys and values of one interleaved cache do.
        """
        pairs = []
        for output, other in pairs_to_keep_apart(self.written, [*set(self.given) - set(self.written)]):
            ours, theirs, checked = output.region(), other.region(), other.slots[0] - output.slots[0]
            level = checked + ours.address - theirs.address  # at this distance the ranges start together
            low, high = level - theirs.size, level + ours.size
            pairs.append((self.numbers[output], self.numbers[other], low, high, checked))

        def are_apart(addresses: Addresses) -> bool:
            for output, other, low, high, checked in pairs:
                distance = addresses[other] - addresses[output]
                if low < distance < high and distance != checked:
                    return False
            return True

        return are_apart


def _picker(numbers: Sequence[int]) -> Callable[[Addresses], Addresses]:
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return lambda addresses: tuple(addresses[number] for number in numbers)


def _replay_one_call(allocator: Any, repeat: Function, numbers: list[int], count: int) -> Replay:
    """The commonest replay, without loops: one new result, written by one program call."""
    allocate, address_of = allocator
    pick = None if numbers == [*range(count)] else _picker(numbers)

    def replay(addresses: Addresses, arguments: Arguments) -> Any:
        out = allocate()
        addresses += (address_of(out),)
        repeat(pick(addresses) if pick else addresses, (arguments, out))
        return out

    return replay
