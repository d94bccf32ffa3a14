"""Runs a test case through the bundle's own Python, for one flavour, and compiles whatever it calls."""

from __future__ import annotations

import dataclasses
import importlib
import tempfile
import traceback
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from terrazzo.bundle.builder.native import Linker
from terrazzo.bundle.builder.targets import Flavour
from terrazzo.bundle.builder.variants import CompiledVariant, VerificationError
from terrazzo.bundle.prebuilt import entry_in, variant_key
from terrazzo.bundle.slicer.slicing import slice_name
from terrazzo.formats.dtypes import DType, _named
from terrazzo.host import runtime
from terrazzo.host.abi import ENTRY_SYMBOL
from terrazzo.host.binder import is_traced_function
from terrazzo.host.programs import Code, CpuCode
from terrazzo.host.provider import Provider
from terrazzo.host.regions import Region
from terrazzo.host.tensors import Signature, signature_of
from terrazzo.lang.errors import CompileError
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.devices import DeviceCall
from terrazzo.runtime.jit import loader
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.targets.cpu.host import host_paths
from terrazzo.targets.cpu.lowering import emit_offloaded
from terrazzo.verify.binaries import emulate
from terrazzo.verify.simulator import simulate


class Draft:
    """The bundle's Python, before it has any binaries. `originals` names the module of each slice."""

    def __init__(self, package: ModuleType, originals: Mapping[str, str], scratch: Path) -> None:
        self.package, self.scratch, self.linker = package, scratch, Linker(scratch / "linker")
        self._originals = {f"{package.__name__}._python.{name}": module for name, module in originals.items()}
        self.provider = importlib.import_module(f"{package.__name__}._python.host.provider")
        importlib.import_module(f"{package.__name__}._python.host.runtime").use_library(runtime.library)

    def original(self, value: Any) -> Any:
        """Translate a kind or a constant from the draft's copies of classes to the originals."""
        if is_traced_function(value):
            return getattr(importlib.import_module(value.module), value.__name__)
        if isinstance(value, type):
            module = self._originals.get(value.__module__)
            return attrgetter(value.__qualname__)(importlib.import_module(module)) if module else value
        kind: Any = self.original(type(value))
        if kind is DType:
            return _named(value.name)
        if issubclass(kind, Enum):
            return kind[value.name]
        if dataclasses.is_dataclass(value):
            parts = {
                each.name: self.original(getattr(value, each.name))
                for each in dataclasses.fields(value)
                if each.init
            }
            return signature_of(**parts) if kind is Signature else kind(**parts)
        return getattr(kind, "_make", kind)(map(self.original, value)) if issubclass(kind, tuple) else value


class TestRun(Provider):
    """The provider of a draft while one case runs: it compiles each variant that is called, and runs it."""

    def __init__(self, draft: Draft, flavour: Flavour) -> None:
        self._draft, self._flavour = draft, flavour
        self.variants: dict[tuple[str, str], CompiledVariant] = {}
        # What stopped a variant from being built. A test must not be able to catch it.
        self._refusal: Exception | None = None

    def run(self, name: str, case: Callable[[ModuleType], object]) -> None:
        import torch

        self._draft.provider.install(lambda: self)
        torch.manual_seed(0)
        try:
            with self._draft.provider.use_target(self):  # so that no cache gives another run's code
                case(self._draft.package)
                if any([each.prefer_general() for each in self.variants.values()]):  # noqa: C419  (each runs)
                    torch.manual_seed(0)
                    case(self._draft.package)
        except Exception as error:
            if self._refusal is None:
                how = self._flavour.verification
                raise VerificationError(
                    f"{name} failed on {self._flavour.name}, {how}:\n{_shown(error)}"
                ) from None
        if self._refusal is not None:
            raise self._refusal
        for variant in self.variants.values():
            variant.passed(name)

    def compile(self, kernel: str, request: CompileKey) -> CompiledVariant:
        key = _variant_name(request)
        if (kernel, key) not in self.variants:
            try:
                self.variants[kernel, key] = CompiledVariant(
                    kernel, key, request, self._flavour, self._draft.linker
                )
            except (CompileError, VerificationError, ValueError) as error:
                kind = VerificationError if isinstance(error, VerificationError) else ValueError
                self._refusal = kind(f"{kernel} for {self._flavour.name}: {error}")
                raise self._refusal from None
            except (OSError, ImportError) as error:
                self._refusal = error
                raise
        return self.variants[kernel, key]

    def target(self, device: object) -> SimpleNamespace:
        return SimpleNamespace(flavour=self._flavour.name, **self._flavour.facts())

    def load(self, program: Any, kinds: Mapping[str, Any], key: str, device: object) -> Code:
        if device is not None:
            raise ValueError(f"the tensors are on {device}; a build's tests should make them on the CPU")
        originals = {name: self._draft.original(kind) for name, kind in kinds.items()}
        request = self._draft.original(program).compile_key(originals)
        if _variant_name(request) != key:
            raise ValueError(f"the constants of {program.kernel} cannot be named in a bundle: {key}")
        return _code_of(self.compile(program.kernel, request), self._draft.scratch)


def _variant_name(key: CompileKey) -> str:
    return variant_key(key.kinds, getattr(key.function, "flat_signature", None))


def _code_of(variant: CompiledVariant, scratch: Path) -> Code:
    """The shipped binary itself if this machine can run it; else the variant, emulated or simulated."""
    if variant.flavour.verification != "run natively":
        return _OnHostDevice(variant)
    descriptor, path = tempfile.mkstemp(dir=scratch)
    with open(descriptor, "wb") as file:
        file.write(variant.files[variant.record["binaries"][0]["file"]])
    key = variant.request
    return CpuCode(key.function.python.__name__, key.kinds, variant.record["writes"], entry_in(Path(path)))


class _OnHostDevice(Code):
    """Runs a variant on the emulator or the simulator, and notes which of its kernels the sizes launch."""

    def __init__(self, variant: CompiledVariant) -> None:
        key, flavour, host = variant.request, variant.flavour, host_paths()["generic"]
        super().__init__(key.function.python.__name__, key.kinds, variant.record["writes"])
        with (emulate if flavour.verification == "emulated" else simulate)(flavour.chip.name) as device:
            self._variant, self._device, self.target = variant, device, device.target
        is_shipped = flavour.chip.is_gpu and host.machine == flavour.host.machine
        text = variant.text if is_shipped else emit_offloaded(variant.program, host)
        self._entry = loader.build(text, host.machine, [ENTRY_SYMBOL])[1][0]

    def run(self, *slots: Any, tensors: object = None) -> None:
        call = DeviceCall(
            self, self._variant.kernels, partial(self.regions, slots), self._variant.host_writes
        )
        call.run(self._entry, self.pack(slots))

    def workers(self) -> int:
        return self._device.workers()

    def allocate(self, size: int) -> tuple[int, object]:
        return self._device.allocate(size)

    def launch(
        self, kernel: DeviceKernel, slots: tuple[int, ...], memory: Callable[[], tuple[Region, ...]]
    ) -> None:
        number = self._variant.kernels.index(kernel)
        number += number in self._variant.bypassed
        self._device.launch(self._variant.kernels[number], slots, memory)
        self._variant.launches.add(number)


def _shown(error: Exception) -> str:
    """A traceback with the frames of the test and the project, and none of Terrazzo's."""
    ours = str(Path(__file__).parents[2]), slice_name("terrazzo."), "/_python/host/", "/_python/bundle/"
    frames = [
        each
        for each in traceback.extract_tb(error.__traceback__)
        if not any(name in each.filename for name in ours)
    ]
    return "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()
