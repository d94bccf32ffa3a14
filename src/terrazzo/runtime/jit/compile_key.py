"""What to compile, and what it compiles to at each stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from terrazzo.formats.dtypes import float64
from terrazzo.host.binder import Constant, Kind, device_of, slot_formats
from terrazzo.host.devices import Device
from terrazzo.host.runtime import default_float_mode
from terrazzo.host.tensors import Signature, signature_of
from terrazzo.ir.effects import global_accesses
from terrazzo.ir.nodes import Function
from terrazzo.ir.printer import print_function
from terrazzo.ir.types import BOOL, INDEX, Type, pointer_type
from terrazzo.lang.core.control import State
from terrazzo.lang.core.merging import Slot
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.functions import EntryPoint, trace_entry
from terrazzo.lang.ops.views import Tensor
from terrazzo.layout import Layout
from terrazzo.passes import lower_to_threads
from terrazzo.runtime.device_kernels import AnyTarget, DeviceKernel, Outline
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.remarks import SourceLine, remarked_lines

_SCALARS = {int: Slot(INDEX), bool: Slot(BOOL), float: Slot(Type(float64), weak=True)}


def _with_room_for_frames(trace: Callable[[], Function]) -> Function:
    """Call `trace` from a frame so large that CPython maps a chunk of stack which also holds the later ones.

    It maps and unmaps a chunk whenever calls cross the end of one, which took a seventh of a deep trace.
    """
    return trace()


_with_room_for_frames.__code__ = _with_room_for_frames.__code__.replace(co_stacksize=1 << 16)


@dataclass(frozen=True)
class CompileKey:
    """A function and the kind of each flat argument. `body` traces the program, given its arguments."""

    function: EntryPoint
    kinds: dict[str, Kind]
    body: Callable[[State], None]

    def trace(self, target: AnyTarget) -> Function:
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
            program = _with_room_for_frames(
                partial(trace_entry, self.function.symbol, "program", templates, target, with_known_strides)
            )
        except CompileError as error:
            raise error.with_traceback(None) from None  # it names the kernel's lines; ours would bury them
        if target.is_gpu and (accesses := global_accesses(program)):
            raise CompileError(
                f"a program runs on the host, so it cannot read or write the memory of {target.name}; "
                "do this in a kernel, or pass the value as a scalar",
                accesses[0].location,
            )
        return program

    def place(self) -> Device | None:
        """The device that the tensors are on."""
        return device_of(self.kinds)

    def without_places(self) -> CompileKey:
        """This key without its tensors' device, since the same code serves every GPU of one chip."""
        kinds = {
            name: signature_of(kind.dtype, kind.ndim, kind.has_unit_stride)
            if isinstance(kind, Signature)
            else kind
            for name, kind in self.kinds.items()
        }
        return replace(self, kinds=kinds)

    def slots(self) -> list[tuple[str, str]]:
        """For each slot, the name of its argument and its `struct` format."""
        return slot_formats(self.kinds)


def _template(kind: Kind) -> Any:
    if isinstance(kind, Signature):
        sizes = (Slot(INDEX),) * kind.ndim
        return Tensor(Slot(pointer_type(kind.dtype)), Layout(sizes, sizes))  # type: ignore[arg-type]
    return kind.value if isinstance(kind, Constant) else _SCALARS[kind]


@dataclass(frozen=True)
class Report:
    """A program at each stage of compilation. For a GPU, `llvm_ir` and `assembly` are its kernels'."""

    tile_ir: str
    thread_ir: str
    llvm_ir: str
    conversions: int  # between tile layouts, added by the compiler
    scratch_bytes: int  # the most that one workgroup takes
    # One for each launch in the program's source. For a GPU, each has a `binary` that takes any
    # arguments, and may have a faster `specialized` variant.
    kernels: tuple[DeviceKernel, ...]
    target: AnyTarget

    @classmethod
    @default_float_mode()
    def of(cls, key: CompileKey, target: AnyTarget) -> Report:
        program = key.trace(target)
        tile_ir, traced = print_function(program), program.with_kernels()[:-1]
        lower_to_threads(program, target, host_target() if target.is_gpu else target)
        functions = program.with_kernels()
        conversions = sum(each.report["conversions"] for each in functions)
        scratch_bytes = max(each.report["scratch_bytes"] for each in functions)
        units = functions[:-1] if target.is_gpu else [program]
        llvm_ir = "\n".join(
            target.backend.render(each, target.with_workgroup(each.threads)) for each in units
        )
        kernels = tuple(
            DeviceKernel(Outline.of(each), target, partial(functions.__getitem__, number))
            for number, each in enumerate(functions[:-1])
        )
        if target.is_gpu:
            from terrazzo.passes.gpu.specialize import Assumptions

            for kernel, general in zip(kernels, traced, strict=True):
                if variant := next(Assumptions(general, target).variants(), None):
                    kernel.specialized = DeviceKernel.of(variant, target)
        return cls(tile_ir, print_function(program), llvm_ir, conversions, scratch_bytes, kernels, target)

    @property
    def assembly(self) -> str:
        if self.target.is_gpu:
            return "\n".join(kernel.binary.assembly for kernel in self.kernels)
        return self.target.backend.translate(self.llvm_ir)["asm"]

    @property
    def remarks(self) -> list[SourceLine]:
        """The source lines on which the passes remarked, in the kernels that usual arguments launch."""
        return remarked_lines((each.specialized or each).function for each in self.kernels)

    def __str__(self) -> str:
        if not self.target.is_gpu:
            heading = f"Conversions: {self.conversions}; scratch memory: {self.scratch_bytes:,} bytes"
            return "\n".join([heading, *(text for line in self.remarks for text in line.describe())])
        from terrazzo.targets.gpu.report import describe_variants

        pairs = (
            (each.report, each.specialized.report if each.specialized else None) for each in self.kernels
        )
        return "\n\n".join(describe_variants(*pair) for pair in pairs)

    def __repr__(self) -> str:
        return f"Report(conversions={self.conversions}, scratch_bytes={self.scratch_bytes})"
