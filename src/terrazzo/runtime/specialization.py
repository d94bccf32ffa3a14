"""One program, compiled for one set of argument types and constants."""

from __future__ import annotations

import ctypes
import json
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from terrazzo.formats.dtypes import float64
from terrazzo.ir.effects import written_parameters
from terrazzo.ir.nodes import Function
from terrazzo.ir.printer import print_function
from terrazzo.ir.types import BOOL, INDEX, Type, pointer_type
from terrazzo.lang.control import State
from terrazzo.lang.errors import CompileError
from terrazzo.lang.functions import EntryPoint, trace_entry
from terrazzo.lang.merging import Slot
from terrazzo.lang.views import Tensor
from terrazzo.layout import Layout
from terrazzo.passes import lower_to_threads
from terrazzo.runtime import cache, loader, threads
from terrazzo.runtime.context import call_in_context
from terrazzo.runtime.dependencies import Dependencies, still_hold
from terrazzo.runtime.float_mode import default_float_mode
from terrazzo.runtime.repeats import repeater
from terrazzo.runtime.tensors import Signature
from terrazzo.targets import codegen
from terrazzo.targets.cpu.abi import ENTRY_SYMBOL
from terrazzo.targets.cpu.host import check_runnable, host_target
from terrazzo.targets.cpu.lowering import emit_module
from terrazzo.targets.cpu.paths import CpuTarget

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p)  # releases the GIL
_SCALARS = {int: Slot(INDEX), bool: Slot(BOOL), float: Slot(Type(float64), weak=True)}

# None stands for the host's own. It is part of every key that finds a specialisation.
chosen_target: ContextVar[CpuTarget | None] = ContextVar("target", default=None)


def current_target() -> CpuTarget:
    return chosen_target.get() or host_target()


@contextmanager
def use_target(target: CpuTarget) -> Iterator[None]:
    """Runs programs with this target's schedules. Its machine has to be one that the host can run."""
    token = chosen_target.set(target)
    try:
        yield
    finally:
        chosen_target.reset(token)


@dataclass(frozen=True)
class Constant:
    value: Any


# What an argument is at compile time: a tensor's signature, int, float, bool, or a constant.
Kind = Signature | type | Constant


@dataclass(frozen=True)
class Request:
    """What to compile. `body` traces the program, given its arguments."""

    function: EntryPoint
    kinds: dict[str, Kind]
    body: Callable[[State], None]

    def trace(self, target: CpuTarget) -> Function:
        def with_known_strides(arguments: State) -> None:
            for name, kind in self.kinds.items():
                if isinstance(kind, Signature) and kind.ndim and kind.has_unit_stride:
                    modes = arguments[name].modes
                    arguments[name] = replace(
                        arguments[name], modes=Layout(modes.shape, (*modes.stride[:-1], 1))
                    )
            self.body(arguments)

        templates = {name: _template(kind) for name, kind in self.kinds.items()}
        try:
            return trace_entry(
                self.function.python.__name__, "program", templates, target, with_known_strides
            )
        except CompileError as error:
            raise error.with_traceback(None) from None  # it names the kernel's lines; ours would bury them

    def slots(self) -> list[tuple[str, str]]:
        """For each argument slot, whose it is, and its `struct` format."""

        def formats(kind: Kind) -> str:
            if isinstance(kind, Signature):
                return "Q" + "qq" * kind.ndim
            return "" if isinstance(kind, Constant) else "d" if kind is float else "q"

        return [(name, each) for name, kind in self.kinds.items() for each in formats(kind)]


def _template(kind: Kind) -> Any:
    if isinstance(kind, Signature):
        sizes = (Slot(INDEX),) * kind.ndim
        return Tensor(Slot(pointer_type(kind.dtype)), Layout(sizes, sizes))  # type: ignore[arg-type]
    return kind.value if isinstance(kind, Constant) else _SCALARS[kind]


@dataclass(frozen=True)
class Report:
    """A program at each stage of compilation."""

    tile_ir: str
    thread_ir: str
    llvm_ir: str
    conversions: int  # between tile layouts, added by the compiler
    scratch_bytes: int  # the most that one workgroup takes
    _machine: codegen.Machine

    @classmethod
    @default_float_mode()
    def of(cls, request: Request, target: CpuTarget) -> Report:
        program = request.trace(target)
        tile_ir = print_function(program)
        lower_to_threads(program, target)
        reports = [each.report for each in program.with_kernels()]
        conversions = sum(report["conversions"] for report in reports)
        scratch_bytes = max(report["scratch_bytes"] for report in reports)
        llvm_ir = emit_module(program, target)
        return cls(tile_ir, print_function(program), llvm_ir, conversions, scratch_bytes, target.machine)

    @property
    def assembly(self) -> str:
        return codegen.generate(self.llvm_ir, self._machine, "assembly").decode()

    def __repr__(self) -> str:
        return f"Report(conversions={self.conversions}, scratch_bytes={self.scratch_bytes})"


class Specialization:
    """Native code, valid for as long as its `guards` hold."""

    @default_float_mode()
    def __init__(self, request: Request) -> None:
        target = current_target()
        check_runnable(target)
        dependencies = Dependencies((request.function, target, *request.kinds.items()))
        self.guards = dependencies.guards
        index_key = cache.key_of(dependencies.fingerprint, cache.package_key(), loader.TOOLCHAIN)
        entry = json.loads(cache.read("index", index_key) or "null")
        addresses = entry and loader.load(entry["object"], [ENTRY_SYMBOL])
        if not addresses:
            codegen.start()
            program = request.trace(target)
            entry = {"written": written_parameters(program)}
            lower_to_threads(program, target)
            entry["object"], addresses = loader.build(
                emit_module(program, target), target.machine, [ENTRY_SYMBOL]
            )
            if still_hold(self.guards):  # else another thread changed what was being traced
                cache.write("index", index_key, json.dumps(entry).encode())
        slots = self._slots = request.slots()
        self.written = {slots[number][0] for number in entry["written"]}
        self._pack = struct.Struct("=" + "".join(each for _, each in slots)).pack
        self._address, self._entry = addresses[0], _ENTRY(addresses[0])
        threads.refresh_pool()

    def _check_fit(self, slots: tuple[float, ...]) -> None:
        for (name, code), value in zip(self._slots, slots, strict=True):
            try:
                struct.pack(code, value)
            except (struct.error, OverflowError):
                raise ValueError(f"{name} is {value!r:.80}; it should fit in 64 bits") from None

    def run(self, *slots: float) -> None:
        try:
            arguments = self._pack(*slots)
        except (struct.error, OverflowError):
            self._check_fit(slots)
            raise
        call_in_context(self._entry, (arguments,))

    def with_other_addresses(self, slots: tuple[float, ...]) -> Callable[..., int]:
        """For `call_in_context`: a call with these slots, that takes only the tensors' addresses."""
        places = [number for number, (_, code) in enumerate(self._slots) if code == "Q"]
        return repeater(self._address, self._pack(*slots), places)
