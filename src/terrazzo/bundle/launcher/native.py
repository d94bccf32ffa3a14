"""The bundle's shared library, from Python. It chooses the code for each device, and runs it."""

import atexit
import ctypes
import json
import platform
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from terrazzo.bundle.launcher.strides import CopyingCode, inputs_to_copy
from terrazzo.diagnostics import warn_once
from terrazzo.host.cores import allowed_cores, torch_openmp
from terrazzo.host.places import Place
from terrazzo.ir.spec import ERRORS

_BACKENDS = {"nvidia": 1, "amd": 2}
_PLATFORMS = {"linux": ("linux", "so"), "darwin": ("macos", "dylib")}
_ALLOCATE = ctypes.CFUNCTYPE(c_void_p, ctypes.py_object, c_int64)


class _Device(ctypes.Structure):
    """terrazzo_device."""

    _fields_ = (
        ("backend", c_int),
        ("ordinal", c_int),
        ("stream", c_void_p),
        ("allocate", _ALLOCATE),
        ("user", ctypes.py_object),
    )


def _allocate(held: list[Any], size: int) -> int | None:
    """PyTorch's allocator also keeps a captured graph's memory apart. `held` starts with the device."""
    torch = sys.modules["torch"]
    try:
        held.append(torch.empty(size, dtype=torch.uint8, device=held[0]))
    except BaseException:  # none can pass through native code; the program reports the null
        return None
    return int(held[-1].data_ptr())


_allocate_from_torch = _ALLOCATE(_allocate)


def _device(place: Place | None) -> Any:
    """For one call, on the current stream. Its workspace goes when it does."""
    if place is None:
        return None
    stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(place.ordinal)
    held = [f"cuda:{place.ordinal}"]
    return byref(_Device(_BACKENDS[place.vendor], place.ordinal, stream, _allocate_from_torch, held))


class Library:
    """A machine that it was not built for is refused at the first call, and not on import."""

    def __init__(self, folder: Path) -> None:
        lines = [line.split("\t") for line in (folder / "index.tsv").read_text("utf-8").splitlines()]
        self.name = lines[0][1]
        self.flavours = {line[1]: json.loads(line[5]) for line in lines if line[0] == "flavour"}
        self._variants = [line[1:] for line in lines if line[0] == "variant"]
        self._targets: dict[Place | None, SimpleNamespace] = {}
        system, suffix = _PLATFORMS.get(sys.platform, (sys.platform, ""))
        self._platform = f"{system}-{platform.machine()}"
        path = folder / "lib" / self._platform / f"lib{self.name}.{suffix}"
        self._library = ctypes.CDLL(str(path)) if path.is_file() else None
        if self._library is not None:
            self._handle = self._fetch(c_void_p, "open", bytes(folder))
            self._share_threads()
            atexit.register(self._report_last_failures)

    def _share_threads(self) -> None:
        openmp = torch_openmp()
        borrowed = [openmp and openmp[name] for name in ("GOMP_parallel", "omp_get_max_threads")]
        self._function("share_threads")(allowed_cores(), *borrowed)

    def _function(self, name: str) -> Any:
        if self._library is None:
            built = " ".join(self.flavours)
            raise RuntimeError(f"the bundle has no code for {self._platform}. It was built for: {built}")
        return getattr(self._library, f"{self.name}_{name}")

    def _error(self, status: int) -> Exception:
        read = self._function("error")
        read.restype = c_char_p
        kind: type[Exception] = (*ERRORS, RuntimeError)[status - 1]
        return kind(read().decode(errors="replace"))

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            raise self._error(status)

    def _fetch(self, kind: Any, name: str, *arguments: Any) -> Any:
        result = kind()
        self.call(name, *arguments, byref(result))
        return result

    def target(self, place: Place | None) -> SimpleNamespace:
        """The facts of the flavour that runs there."""
        if place not in self._targets:
            self._function("choose")
            flavour = self._fetch(c_char_p, "choose", self._handle, _device(place)).value.decode()
            self._targets[place] = SimpleNamespace(flavour=flavour, **self.flavours[flavour])
        return self._targets[place]

    def load(self, program: Any, kinds: Mapping[str, Any], key: str, place: Place | None) -> Any:
        flavour = self.target(place).flavour
        writes = {
            each[2]: each[4].split() for each in self._variants if each[:2] == [flavour, program.kernel]
        }
        copies = {built: inputs_to_copy(key, built, written) for built, written in writes.items()}
        usable = [(len(names), built, names) for built, names in copies.items() if names is not None]
        if not usable:
            raise ValueError(_absence(flavour, program.kernel, key, list(writes)))
        _, built, copied = min(usable)
        handle = self._fetch(
            c_void_p, "find", self._handle, program.kernel.encode(), built.encode(), _device(place)
        )
        code = Code(self, handle, place, writes[built])
        if not copied:
            return code
        warn_once(
            "%s copies %s on each such call, since it was built only for a last axis of stride 1",
            program.kernel,
            " and ".join(copied),
        )
        return CopyingCode(code, kinds, copied)

    def get_num_threads(self) -> int:
        if count := int(self._function("get_num_threads")()):
            return count
        raise self._error(1)

    def synchronize(self) -> None:
        for place in filter(None, list(self._targets)):
            self.call("synchronize", byref(_Device(_BACKENDS[place.vendor], place.ordinal)))

    def _report_last_failures(self) -> None:
        try:
            self.synchronize()
        except Exception as error:
            print(f"{self.name}: a GPU failed, and no call was left to raise it in: {error}", file=sys.stderr)


class Code:
    """A variant, loaded for one device. `written` names the tensors that it writes."""

    def __init__(
        self, library: Library, handle: c_void_p, place: Place | None, written: Sequence[str]
    ) -> None:
        self._library, self._handle, self._place, self.written = library, handle, place, written
        self._run = partial(library._function("run"), handle)

    def run(self, slots: bytes) -> None:
        if status := self._run(slots, _device(self._place)):
            raise self._library._error(status)

    def repeater(self, slots: bytes, address_slots: Sequence[int]) -> Callable[..., None]:
        """A call with these slots, that takes only the tensors' addresses."""
        words = (self._handle.value, len(slots) // 8, len(address_slots), *address_slots)
        call = partial(self._library._function("repeat"), struct.pack(f"={len(words)}Q", *words) + slots)
        pack, place, error = struct.Struct(f"={len(address_slots)}Q").pack, self._place, self._library._error

        def repeat(*addresses: int) -> None:
            if status := call(pack(*addresses), place and _device(place)):
                raise error(status)

        return repeat


def _absence(flavour: str, kernel: str, key: str, keys: Sequence[str]) -> str:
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
