"""What a bundle has in place of the JIT: its prebuilt variants, as the host's provider.

This module is copied into each bundle with `host`, and imports nothing else. The bundle's shared library
chooses the flavour for each device, and loads and launches the variants.
"""

from __future__ import annotations

import atexit
import ctypes
import json
import platform
import struct
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from dataclasses import is_dataclass
from difflib import get_close_matches
from enum import Enum
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, cast

from terrazzo.diagnostics import warn_once
from terrazzo.formats.dtypes import DType
from terrazzo.formats.schemes import REGROUPED, SCHEMES, Scheme
from terrazzo.host import runtime
from terrazzo.host.abi import ENTRY_SYMBOL
from terrazzo.host.binder import (
    Constant,
    FlatSignature,
    Kind,
    Parameter,
    device_of,
    field_names,
    is_traced_function,
)
from terrazzo.host.devices import Device
from terrazzo.host.programs import Code, CpuCode, Dispatcher, KernelDispatcher, ProgramDispatcher, Repeat
from terrazzo.host.provider import Provider, current_target, install, provider
from terrazzo.host.tensors import Signature, adopt

_BACKENDS = {"nvidia": 1, "amd": 2, "intel": 3}  # terrazzo_backend
_PLATFORMS = {"linux": ("linux", "so"), "darwin": ("macos", "dylib")}
_NAMED_SCHEMES = SCHEMES | REGROUPED
# C names a variant by its constants, so a field that is newer than a release is left out at its default.
_OMITTED_DEFAULTS = ("Variant", "precision", "exact"), ("Packing", "is_requantized", False)


def variant_key(kinds: Mapping[str, Kind], flat: FlatSignature | None) -> str:
    """The name of a variant, as `terrazzo compile` spells its arguments.

    Arguments that are None are left out, as are the structures' types if the signature is flat.
    """
    given = {
        name: _kind_text(kind) for name, kind in kinds.items() if not (flat and name.startswith("type("))
    }
    return " ".join(f"{name}={text}" for name, text in given.items() if text != "None")


def _kind_text(kind: Kind) -> str:
    if isinstance(kind, Signature):
        axes = ",".join(":" * kind.ndim) + ":" * (not kind.has_unit_stride)
        return f"{kind.dtype}[{axes}]"
    return _constant_text(kind.value) if isinstance(kind, Constant) else kind.__name__


def _constant_text(value: Any) -> str:
    kind = type(value)
    if isinstance(value, DType) or (isinstance(value, Scheme) and _NAMED_SCHEMES.get(value.name) == value):
        return value.name
    if isinstance(value, Enum):
        return f"{kind.__name__}.{value.name}"
    if isinstance(value, Traced) and len(modules := Traced.modules_by_name[value.__name__]) > 1:
        raise ValueError(
            f"{' and '.join(sorted(modules))} both define {value.__name__}, and a bundle tells constants "
            "apart by name; rename one of them"
        )
    if isinstance(value, type) or is_traced_function(value):
        return str(value.__name__)
    if is_dataclass(kind) or hasattr(kind, "_fields"):
        names = field_names(kind)  # type: ignore[arg-type]
        fields = [(kind.__name__, name, getattr(value, name)) for name in names]
        value = tuple(field[2] for field in fields if field not in _OMITTED_DEFAULTS)
    if isinstance(value, tuple):
        return f"{'' if kind is tuple else kind.__name__}({','.join(map(_constant_text, value))})"
    return ascii(value)


class Traced:
    """A `@tz.function`, whose code is in the binaries. It can still be passed as a constant."""

    traceable = True
    modules_by_name: ClassVar[dict[str, set[str]]] = {}

    def __init__(self, module: str, name: str) -> None:
        self.module, self.__name__ = module, name
        self.modules_by_name.setdefault(name, set()).add(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{self.__name__} is a @tz.function; call it from a kernel or a program")


class _Entry(Dispatcher, Traced):
    """A kernel or a program. `kernel` is its name in the bundle."""

    def __init__(
        self,
        module: str,
        name: str,
        kernel: str,
        declared: Sequence[tuple[str, str, bool]],
        flat: str | None,
        in_order: Callable[..., tuple[Any, ...]],
    ) -> None:
        Dispatcher.__init__(self)
        Traced.__init__(self, module, name)
        self.kernel, self.declared = kernel, [Parameter(*each) for each in declared]
        self.flat_signature, self.in_order = FlatSignature(flat) if flat else None, in_order
        in_order.__qualname__ = name

    def load(self, kinds: dict[str, Kind]) -> Code:
        key = variant_key(kinds, self.flat_signature)
        return cast("Bundle", provider()).load(self, kinds, key, device_of(kinds))


class Program(ProgramDispatcher, _Entry):
    """A bundle's `@tz.program`, which runs prebuilt variants."""


class Kernel(KernelDispatcher, _Entry):
    """A bundle's `@tz.kernel`, which runs prebuilt variants."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        name = self.__name__
        raise TypeError(f"{name} is a kernel; launch it on a grid, as {name}[workgroups](...)")

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._launch, grid)


def _allocate(held: list[Any], size: int) -> int | None:
    """Workspace from PyTorch, which also keeps a captured graph's memory apart. `held[0]` is the device."""
    torch = sys.modules["torch"]
    try:
        held.append(torch.empty(size, dtype=torch.uint8, device=held[0]))
    except BaseException:  # none can pass through native code; the program reports the null
        return None
    return int(held[-1].data_ptr())


_ALLOCATE = ctypes.CFUNCTYPE(c_void_p, ctypes.py_object, c_int64)(_allocate)


class _CDevice(ctypes.Structure):
    """terrazzo_device."""

    _fields_ = (
        ("backend", c_int),
        ("ordinal", c_int),
        ("stream", c_void_p),
        ("allocate", type(_ALLOCATE)),
        ("user", ctypes.py_object),
    )


def _c_device(device: Device | None) -> Any:
    """The device argument of one call, on PyTorch's current stream. It owns the call's workspace."""
    if device is None:
        return None
    stream = getattr(sys.modules["torch"]._C, device.stream_getter)(device.ordinal)
    held = [device.torch_name]
    return byref(_CDevice(_BACKENDS[device.vendor], device.ordinal, stream, _ALLOCATE, held))


def entry_in(path: Path) -> int:
    """Load a variant's program, and return the address of its entry."""
    return ctypes.cast(ctypes.CDLL(str(path))[ENTRY_SYMBOL], c_void_p).value or 0


def _check(status: int) -> None:
    if status:
        raise runtime.last_error(status)


class Bundle(Provider):
    """A bundle's index and library. A machine that it was not built for is refused at the first call."""

    def __init__(self, folder: Path) -> None:
        lines = [line.split("\t") for line in (folder / "index.tsv").read_text("utf-8").splitlines()]
        self._folder, self._name = folder, lines[0][1]
        self._flavours = {line[1]: json.loads(line[5]) for line in lines if line[0] == "flavour"}
        self._variants = [line[1:] for line in lines if line[0] == "variant"]
        self._targets: dict[Device | None, SimpleNamespace] = {}
        system, suffix = _PLATFORMS.get(sys.platform, (sys.platform, ""))
        self._platform = f"{system}-{platform.machine()}"
        path = folder / "lib" / self._platform / f"lib{self._name}.{suffix}"
        self._library = ctypes.CDLL(str(path)) if path.is_file() else None
        runtime.use_library(self._require_library)
        if self._library is not None:
            self._handle = self._fetch(c_void_p, "open", bytes(folder))
            atexit.register(self._report_last_failures)

    def _require_library(self) -> ctypes.CDLL:
        if self._library is None:
            built = " ".join(self._flavours)
            raise RuntimeError(f"the bundle has no code for {self._platform}. It was built for: {built}")
        return self._library

    def function(self, name: str) -> Any:
        return getattr(self._require_library(), f"{self._name}_{name}")

    def _fetch(self, kind: Any, name: str, *arguments: Any) -> Any:
        result = kind()
        _check(self.function(name)(*arguments, byref(result)))
        return result

    def target(self, device: Device | None) -> SimpleNamespace:
        """The facts of the flavour that runs on a device."""
        if device not in self._targets:
            self._require_library()
            flavour = self._fetch(c_char_p, "choose", self._handle, _c_device(device)).value.decode()
            self._targets[device] = SimpleNamespace(flavour=flavour, **self._flavours[flavour])
        return self._targets[device]

    def load(self, entry: _Entry, kinds: Mapping[str, Kind], key: str, device: Device | None) -> Code:
        """The variant named `key`, or else one that can run on contiguous copies of some inputs."""
        flavour = self.target(device).flavour
        listed = {each[2]: each for each in self._variants if each[:2] == [flavour, entry.kernel]}
        writes = {built: each[4].split() for built, each in listed.items()}
        copies = {built: inputs_to_copy(key, built, written) for built, written in writes.items()}
        usable = [(len(names), built, names) for built, names in copies.items() if names is not None]
        if not usable:
            raise ValueError(_absence(flavour, entry.kernel, key, list(writes)))
        _, built, copied = min(usable)
        handle = self._fetch(
            c_void_p, "find", self._handle, entry.kernel.encode(), built.encode(), _c_device(device)
        )
        code: Code
        if device is None:  # the library has just opened this file
            code = CpuCode(entry.__name__, kinds, writes[built], entry_in(self._folder / listed[built][3]))
        else:
            code = _GpuCode(entry.__name__, kinds, writes[built], self, handle)
        if not copied:
            return code
        warn_once(
            "%s copies %s on each such call, since it was built only for a last axis of stride 1",
            entry.kernel,
            " and ".join(copied),
        )
        return _OnCopies(code, copied)

    def synchronize(self) -> None:
        for device in filter(None, list(self._targets)):
            _check(self.function("synchronize")(byref(_CDevice(_BACKENDS[device.vendor], device.ordinal))))

    def _report_last_failures(self) -> None:
        try:
            self.synchronize()
        except Exception as error:
            print(
                f"{self._name}: a GPU failed, and no call was left to raise it in: {error}", file=sys.stderr
            )


class _GpuCode(Code):
    """A variant that the bundle's library has loaded for one GPU, and runs on PyTorch's current stream."""

    def __init__(
        self, name: str, kinds: Mapping[str, Kind], written: Collection[str], bundle: Bundle, handle: c_void_p
    ) -> None:
        super().__init__(name, kinds, written)
        self._bundle, self._handle, self._device = bundle, handle, device_of(kinds)
        self._run = partial(bundle.function("run"), handle)

    def run(self, *slots: Any, tensors: object = None) -> None:
        _check(self._run(self.pack(slots), _c_device(self._device)))

    def repeater(self, slots: Sequence[Any], address_slots: Sequence[int]) -> Repeat:
        words = (self._handle.value, len(slots), len(address_slots), *address_slots)
        call = partial(
            self._bundle.function("repeat"), struct.pack(f"={len(words)}Q", *words) + self.pack(slots)
        )
        pack, device = struct.Struct(f"={len(address_slots)}Q").pack, self._device

        def repeat(addresses: tuple[int, ...], tensors: object) -> None:
            _check(call(pack(*addresses), _c_device(device)))

        return repeat


def inputs_to_copy(wanted: str, built: str, writes: Collection[str]) -> list[str] | None:
    """The inputs whose contiguous copies would turn the variant `wanted` into `built`, or None."""
    pairs = list(zip(wanted.split(" "), built.split(" "), strict=False))
    names = [ours.partition("=")[0] for ours, theirs in pairs if ours != theirs]
    copied = [f"{ours[:-2]}]" if ours != theirs and ours.endswith("::]") else ours for ours, theirs in pairs]
    is_match = len(pairs) == wanted.count(" ") + 1 and " ".join(copied) == built
    return names if is_match and not set(names) & set(writes) else None


class _OnCopies(Code):
    """Runs a variant for contiguous rows on copies of strided inputs, such as expanded gradients."""

    def __init__(self, code: Code, names: Sequence[str]) -> None:
        super().__init__(code.name, code.kinds, code.written)
        self._code, self._copied = code, [each[1:] for each in code.tensor_slots() if each[0] in names]

    def run(self, *slots: Any, tensors: object = None) -> None:
        words, copies = list(slots), []
        for kind, at in self._copied:
            shape, strides = (slice(at + 1 + n * kind.ndim, at + 1 + (n + 1) * kind.ndim) for n in (0, 1))
            copies.append(copy := _contiguous(words[at], words[shape], words[strides], kind))
            words[at] = copy.data_ptr()
            words[strides] = [stride // kind.dtype.itemsize for stride in copy.stride()[:-1]]
        self._code.run(*words)


def _contiguous(address: int, shape: Sequence[int], strides: Sequence[int], kind: Signature) -> Any:
    """A copy of a tensor, as bytes along one more axis. The fast path passes on only its address."""
    import torch

    size, device = kind.dtype.itemsize, torch.device(kind.device.torch_name if kind.device else "cpu")
    extent = size * (1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)))
    storage = torch._C._construct_storage_from_data_pointer(address, device, extent)
    view = torch.empty(0, dtype=torch.uint8, device=device)
    view.set_(storage, 0, (*shape, size), (*(stride * size for stride in strides), 1))
    return view.clone(memory_format=torch.contiguous_format)


def _absence(flavour: str, kernel: str, key: str, keys: Sequence[str]) -> str:
    """The message for a call that no variant serves, which compares it with the nearest."""
    if not keys:
        return f"the bundle has no {kernel} for {flavour}; add a call of it to the tests, and build it again"
    wanted, nearest = key.split(), get_close_matches(key, keys, 1, 0)[0].split()
    given = " ".join(each for each in wanted if each not in nearest) or "none of these"
    built = " ".join(each for each in nearest if each not in wanted) or "none of these"
    remedy = "pass tensors whose last axis has stride 1" if "::]" in given else "change the arguments"
    return (
        f"{kernel} was not built for these arguments: they have {given}, where the nearest of its "
        f"{len(keys)} variants for {flavour} has {built}; {remedy}, or build the bundle with this variant"
    )


def open_bundle(package_file: str) -> None:
    """Make the bundle whose `__init__.py` this is the provider of its own copy of the host."""
    bundle = Bundle(Path(package_file).parent.resolve())
    install(lambda: bundle)


def target(device: Any = "cpu") -> str:
    """The name of the build that runs on this device. Raises RuntimeError if none can."""
    import torch

    tensor, library = adopt(torch.empty(0, device=device), "device")
    return str(current_target(library.read(tensor, "device")[0].device).flavour)
