"""Calls of kernels and programs from Python: bind the arguments, find the code for their kinds, and run it.

The JIT and a bundle each subclass `Code` and `Dispatcher`, and say only where code comes from.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from terrazzo.host import binder, runtime, threads
from terrazzo.host.binder import FlatSignature, Kind, Parameter
from terrazzo.host.provider import chosen_target
from terrazzo.host.regions import Region
from terrazzo.host.scopes import PLAIN, current_scope, is_diverted, observers
from terrazzo.host.tensors import Signature, count_change, is_numpy, key_reader, libraries, region_of
from terrazzo.interrupts import assigned, safe_contextmanager

# `repeat(addresses, tensors)` runs a bound call on other memory. Streams and graphs keep `tensors` alive.
Repeat = Callable[[tuple[int, ...], object], None]
# A function that reads something that a program captured, and what it read at compile time.
Guard = tuple[Callable[[], object], object]
# It takes the tensors' addresses and the arguments, and says whether it could run the call.
_FastCall = Callable[[tuple[int, ...], Sequence[Any]], bool]

_MAX_REPEATS = 1024  # a server meets new shapes for ever
_PLAIN = (type(None), int, float, complex, str, bytes, range, slice)


def _is_equivalent(now: object, then: object) -> bool:
    """Compare two readings of an attribute that makes a new object each time it is read."""
    if callable(then) and hasattr(then, "__self__"):
        return type(now) is type(then) and now == then
    if type(now) is tuple and type(then) is tuple:
        return len(now) == len(then) and all(
            a is b or _is_equivalent(a, b) for a, b in zip(now, then, strict=True)
        )
    return (
        (isinstance(then, _PLAIN) or is_numpy(then, "generic"))
        and type(now) is type(then)
        and repr(now) == repr(then)
    )


def still_hold(guards: Sequence[Guard]) -> bool:
    """Whether every guard still reads the value that it read when its code was compiled."""
    for read, value in guards:  # noqa: SIM110  (a generator would double the cost)
        if read() is not value and not _is_equivalent(read(), value):
            return False
    return True


class TableSlot(int):
    """The slot of an argument that stands for a list of tensors, whose memory is `regions`."""

    regions: Sequence[Region]


def member_name(name: str, number: int) -> str:
    """Name one of the tensors that a table's argument stands for."""
    return f"{name.removesuffix('.tensors')}[{number}]"


def members_of(tensors: Mapping[str, Any], names: Iterable[str] | None = None) -> dict[str, Any]:
    """A call's tensors, or those of them in `names`, with each table's in place of the table."""
    found: dict[str, Any] = {}
    for name in tensors if names is None else names:
        if type(tensor := tensors[name]) is list:
            found |= {member_name(name, number): each for number, each in enumerate(tensor)}
        else:
            found[name] = tensor
    return found


class Code:
    """A program, compiled for one kind of each argument. `written` names the tensors that it may write."""

    guards: Sequence[Guard] = ()

    def __init__(self, name: str, kinds: Mapping[str, Kind], written: Collection[str]) -> None:
        self.name, self.kinds, self.written = name, kinds, written
        self._formats = binder.slot_formats(kinds)
        self._pack = struct.Struct("=" + "".join(code for _, code in self._formats)).pack
        # The first slot of each tensor, which holds its address.
        self.address_slots = {name: at for at, (name, code) in enumerate(self._formats) if code == "Q"}

    def pack(self, slots: Sequence[Any]) -> bytes:
        try:
            return self._pack(*slots)
        except (struct.error, OverflowError):
            for (name, code), value in zip(self._formats, slots, strict=True):
                try:
                    struct.pack(code, value)
                except (struct.error, OverflowError):
                    raise ValueError(f"{name} is {value!r:.80}; it should fit in 64 bits") from None
            raise

    def tensor_slots(self) -> Iterator[tuple[str, Signature, int]]:
        """The name, the signature and the first slot of each tensor."""
        for name, kind in self.kinds.items():
            if isinstance(kind, Signature):
                yield name, kind, self.address_slots[name]

    def regions(self, slots: Sequence[Any]) -> list[Region]:
        """The memory that a call with these slots may touch."""
        regions = []
        for name, kind, at in self.tensor_slots():
            is_written = name in self.written
            if isinstance(slots[at], TableSlot):
                members = enumerate(slots[at].regions)
                regions += [
                    replace(each, name=member_name(name, n), is_written=is_written) for n, each in members
                ]
            else:
                regions.append(region_of(name, kind, slots[at:], is_written))
        return regions

    def run(self, *slots: Any, tensors: object = None) -> None:
        """Run the program. `tensors` are what the slots point into, in any nesting."""
        raise NotImplementedError

    def repeater(self, slots: Sequence[Any], address_slots: Sequence[int]) -> Repeat:
        """A call with these slots that takes new values for `address_slots`."""
        return lambda addresses, tensors: self.run(*patched(slots, address_slots, addresses), tensors=tensors)


def patched(slots: Sequence[Any], address_slots: Sequence[int], addresses: Sequence[int]) -> list[Any]:
    """Copy a call's slots, and put each address in its slot."""
    copy = list(slots)
    for at, address in zip(address_slots, addresses, strict=True):
        copy[at] = address
    return copy


class CpuCode(Code):
    """A program in this process whose kernels run on the thread pool. `address` is that of its entry."""

    def __init__(self, name: str, kinds: Mapping[str, Kind], written: Collection[str], address: int) -> None:
        super().__init__(name, kinds, written)
        self.address = address
        runtime.program_names[address] = name
        threads.refresh_pool()

    def run(self, *slots: Any, tensors: object = None) -> None:
        runtime.run_on_cpu(self.address, self.pack(slots))

    def repeater(self, slots: Sequence[Any], address_slots: Sequence[int]) -> Repeat:
        call, scope = runtime.fastcall(self.address, self.pack(slots), address_slots), current_scope.get
        through_run = super().repeater(slots, address_slots)

        def repeat(addresses: tuple[int, ...], tensors: object) -> None:
            if (observers or scope() is not PLAIN) and is_diverted():
                if observers or (backlog := scope().backlog) is None:
                    through_run(addresses, tensors)
                else:
                    backlog.append((call, (addresses,)))
            elif status := call(addresses):
                raise runtime.last_error(status)

        return repeat


@dataclass(eq=False, slots=True)
class BoundCall:
    """One call, ready to run: its code, its slots, and its tensors by their flat names."""

    code: Code
    slots: Sequence[Any]
    tensors: dict[str, Any]
    arguments: binder.Arguments = ((), ())
    # The call may be repeated for as long as these hold.
    guards: Sequence[Guard] = ()

    @property
    def leaves(self) -> dict[str, Any]:
        """The tensors by their flat names, exactly as they were given."""
        return {
            each.name: value for each, value in zip(*self.arguments, strict=True) if each.name in self.tensors
        }

    @property
    def written(self) -> Collection[str]:
        return self.code.written

    def run(self) -> None:
        code, tensors, calls = self.code, self.tensors, recorder.get()
        if calls is not None and calls.check:
            calls.check(self)
        for name, tensor in members_of(tensors, code.written).items():
            if not libraries[type(tensor)].is_writable(tensor):
                raise ValueError(f"{name} is read-only, but {code.name} writes to it")
            count_change(tensor)
        if calls is None:
            code.run(*self.slots, tensors=[*tensors.values()])
            return
        calls.append(self)
        with assigned(recorder, None):  # a device may call kernels of its own
            code.run(*self.slots, tensors=[*tensors.values()])

    def repeater(self, names: Sequence[str] | None = None) -> Repeat:
        """The fast path: this call, for other addresses of the tensors `names`, by default all of them.

        It checks nothing, moves no version counter, and keeps no tensor alive.
        """
        at = self.code.address_slots
        return self.code.repeater(self.slots, [at[name] for name in (at if names is None else names)])


class Recording(list[BoundCall]):
    """The calls that have run inside `recording`."""

    is_dry = False
    check: Callable[[BoundCall], None] | None = None


recorder: ContextVar[Recording | None] = ContextVar("recorder", default=None)


@safe_contextmanager
def recording(*, dry: bool = False, check: Callable[[BoundCall], None] | None = None) -> Iterator[Recording]:
    """Collect the calls that run inside the block, each of which `check` sees first.

    With `dry`, calls return at once and bind nothing.
    """
    calls = Recording()
    calls.is_dry, calls.check = dry, check
    with assigned(recorder, calls):
        yield calls


def is_dry_run() -> bool:
    return (calls := recorder.get()) is not None and calls.is_dry


def _fast_call(
    call: BoundCall, declared: Sequence[Parameter], values: Sequence[Any], addresses: tuple[int, ...]
) -> _FastCall | None:
    """The fast path of a call whose tensors are all plain arguments, and none of them empty."""
    places = {each.name: at for at, each in enumerate(declared) if type(values[at]) in libraries}
    if [*places] != [*call.code.address_slots] or len(places) != len(addresses):
        return None
    if any(0 in values[at].shape for at in places.values()):  # its key need not tell its device
        return None
    repeat, guards, scope, recording = call.repeater(), call.guards, current_scope.get, recorder.get
    written = [
        (at, libraries[type(values[at])].begin_write) for name, at in places.items() if name in call.written
    ]

    def fast_call(addresses: tuple[int, ...], values: Sequence[Any]) -> bool:
        if scope() is not PLAIN or recording() is not None or (guards and not still_hold(guards)):
            return False
        for at, begin_write in written:
            if not begin_write(values[at]):
                return False
        repeat(addresses, values)
        return True

    return fast_call


class Dispatcher:
    """The Python side of a kernel or a program, which keeps the code for each set of kinds that it meets."""

    declared: Sequence[Parameter]
    flat_signature: FlatSignature | None
    # Takes the function's arguments, and returns one value for each declared parameter.
    in_order: Callable[..., tuple[Any, ...]]

    def __init__(self) -> None:
        self._codes: dict[Hashable, Code] = {}
        # By the fast key of the arguments. A key gets its function the second time that it is met.
        self._repeats: dict[Hashable, _FastCall | None] = {}

    def load(self, kinds: dict[str, Kind]) -> Code:
        """Compile or find the code for these kinds."""
        raise NotImplementedError

    def kinds_for(self, parameters: Sequence[Parameter], values: Sequence[Any]) -> dict[str, Kind]:
        parameters, values = binder.flatten(parameters, values, self.flat_signature)
        return binder.kinds_of(parameters, values, binder.read(parameters, values)[0])

    def _prepare(self, parameters: Sequence[Parameter], values: Sequence[Any]) -> BoundCall:
        parameters, values = binder.flatten(parameters, values, self.flat_signature)
        keys, slots, tensors = binder.read(parameters, values)
        key = (chosen_target.get(), *keys)
        code = self._codes.get(key)
        if code is None or not still_hold(code.guards):
            code = self._codes[key] = self.load(binder.kinds_of(parameters, values, keys))
        return BoundCall(code, slots, tensors, (parameters, values), code.guards)

    def _arguments(self, grid: Any, values: Sequence[Any]) -> binder.Arguments:
        """The parameters and values of a call. A program has no grid."""
        return self.declared, values

    def _call(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = self.in_order(*args, **kwargs)
        try:
            key, addresses = key_reader()(chosen_target.get(), grid, values)
            repeat = self._repeats.get(key)
        except (KeyError, TypeError, RuntimeError):  # of a new kind, or wrong: the checks will say
            key = repeat = None
        if repeat is not None and repeat(addresses, values):
            return
        arguments = self._arguments(grid, values)
        if is_dry_run():
            return
        (call := self._prepare(*arguments)).run()
        if key is not None and self.flat_signature is None:
            if len(self._repeats) >= _MAX_REPEATS:
                self._repeats.clear()
            self._repeats[key] = (
                _fast_call(call, self.declared, values, addresses) if key in self._repeats else None
            )


class ProgramDispatcher(Dispatcher):
    """The dispatcher of a program, which is called as a function is."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self._call(None, args, kwargs)

    def prepare(self, /, *args: Any, **kwargs: Any) -> BoundCall:
        """Bind the arguments and find their code, without running it."""
        return self._prepare(self.declared, self.in_order(*args, **kwargs))


class KernelDispatcher(Dispatcher):
    """The dispatcher of a kernel, whose launch also has a grid."""

    __iter__ = None  # else Python would iterate through __getitem__, for ever

    def _arguments(self, grid: Any, values: Sequence[Any]) -> binder.Arguments:
        if callable(grid):
            grid = binder.grid_of(
                grid, {each.name: value for each, value in zip(self.declared, values, strict=True)}
            )
        return binder.with_grid(grid, self.declared, values)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        self._call(grid, args, kwargs)

    def prepare(self, grid: Any, /, *args: Any, **kwargs: Any) -> BoundCall:
        """Bind a launch's grid and arguments and find their code, without running it."""
        return self._prepare(*self._arguments(grid, self.in_order(*args, **kwargs)))
