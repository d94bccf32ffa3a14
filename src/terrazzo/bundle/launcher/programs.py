"""What `@tz.kernel` and `@tz.program` become in a bundle: the same calls, of code that was built before."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from terrazzo.bundle.launcher.keys import variant_key
from terrazzo.bundle.launcher.native import Library
from terrazzo.bundle.launcher.substitutes import Traced
from terrazzo.host.places import Place, common_place
from terrazzo.host.tensors import Signature, adopt, count_change
from terrazzo.lang.frontend.functions import Parameter
from terrazzo.lang.ops.views import Tensor
from terrazzo.runtime.jit.compile_key import Constant
from terrazzo.runtime.jit.entry_points import _scalar, constant_key, with_grid

# In a build, the trial that compiles and tests whatever is called. Operators key their caches on it.
chosen_target: ContextVar[Any] = ContextVar("trial", default=None)
_opened: list[Library] = []


def open_library(package_file: str) -> None:
    _opened.append(Library(Path(package_file).parent.resolve()))


def library() -> Any:
    return chosen_target.get() or _opened[0]


def current_target(place: Place | None = None) -> Any:
    return library().target(place)


def target(device: Any = "cpu") -> str:
    """The name of the build that runs on this device. Raises RuntimeError if none can."""
    import torch

    device, place = torch.device(device), None
    if device.type != "cpu":
        ordinal = torch.empty(0, device=device).get_device()
        place = Place("amd" if torch.version.hip else "nvidia", ordinal)
    return str(current_target(place).flavour)


def set_num_threads(n: int) -> None:
    """Sets how many threads run a kernel's workgroups. Results do not depend on it."""
    if type(n) is not int:
        raise TypeError(f"n is {n!r:.80}; it should be an integer")
    library().call("set_num_threads", max(-1 << 31, min(n, (1 << 31) - 1)))


def get_num_threads() -> int:
    """The count that was set; else the allowed cores, and no more than PyTorch's setting."""
    return int(library().get_num_threads())


def synchronize() -> None:
    """Waits for every GPU that the bundle has used, and raises the failure of any kernel on them."""
    library().synchronize()


class Specialization:
    def __init__(self, program: Program, kinds: Mapping[str, Any]) -> None:
        tensors = {name: kind for name, kind in kinds.items() if isinstance(kind, Signature)}
        place = common_place({name: kind.place for name, kind in tensors.items()})
        self._code = library().load(program, kinds, variant_key(kinds), place)
        self.written = [number for number, name in enumerate(kinds) if name in self._code.written]
        formats = "".join(
            "Q" + "qq" * kind.ndim if name in tensors else "d" if kind is float else "q"
            for name, kind in kinds.items()
            if not isinstance(kind, Constant)
        )
        self._pack = struct.Struct("=" + formats).pack
        self._address_slots = [number for number, code in enumerate(formats) if code == "Q"]

    def run(self, *slots: Any, tensors: Any = None) -> None:
        try:
            packed = self._pack(*slots)
        except (struct.error, OverflowError):
            raise ValueError(
                f"an argument is {max(slots, key=abs)!r:.80}; it should fit in 64 bits"
            ) from None
        self._code.run(packed)

    def with_other_addresses(self, slots: Sequence[Any], order: Sequence[int] | None = None) -> Any:
        places = self._address_slots if order is None else [self._address_slots[each] for each in order]
        return self._code.repeater(self._pack(*slots), places)


def call_in_context(repeat: Callable[..., None], addresses: Sequence[int], tensors: Any = None) -> None:
    repeat(*addresses)


class Program(Traced):
    """`kernel` is its name in the bundle, and `in_order` binds a call's arguments."""

    def __init__(
        self, module: str, name: str, kernel: str, parameters: list[Parameter], in_order: Callable[..., Any]
    ) -> None:
        super().__init__(module, name)
        self.kernel, self.parameters, self._in_order = kernel, parameters, in_order
        in_order.__qualname__ = name
        self._specializations: dict[Any, Specialization] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self._run(self.parameters, self._in_order(*args, **kwargs))

    def specialize(self, **kinds: Any) -> Specialization:
        return Specialization(self, {each.name: kinds[each.name] for each in self.parameters})

    def _run(self, parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
        keys: list[Any] = []
        slots: list[Any] = []
        for parameter, value in zip(parameters, values, strict=True):
            name = parameter.name
            if parameter.is_constant or (value is None and parameter.is_optional):
                keys.append(constant_key(value, name))
            elif parameter.kind is Tensor or (parameter.kind is None and hasattr(value, "__dlpack__")):
                signature, words = adopt(value, name)[1].read(value, name)
                keys.append(signature)
                slots += words
            else:
                kind, number = _scalar(parameter, value)
                keys.append(kind)
                slots.append(number)
        key = chosen_target.get(), *keys
        if (found := self._specializations.get(key)) is None:
            kinds = {
                parameter.name: Constant(value) if isinstance(kind, tuple) else kind
                for parameter, value, kind in zip(parameters, values, keys, strict=True)
            }
            found = self._specializations[key] = Specialization(self, kinds)
        for number in found.written:
            count_change(values[number])
        found.run(*slots)


class Kernel(Program):
    __iter__ = None  # else Python would iterate through __getitem__, for ever

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f"{self.__name__} is a kernel; launch it on a grid, as {self.__name__}[workgroups](...)"
        )

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        self._run(*with_grid(grid, self.parameters, self._in_order(*args, **kwargs)))
