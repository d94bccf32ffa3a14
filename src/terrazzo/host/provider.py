"""What the host asks of whoever provides its code: the JIT in Terrazzo, or a bundle's prebuilt variants.

The package that contains `host` installs its `Provider` when it is imported.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from terrazzo.host.devices import Device
from terrazzo.interrupts import Block, assigned

_Call = TypeVar("_Call")
Candidate = Mapping[str, Any]

# What overrides the CPU's own target, such as a simulated GPU. It is part of every key that finds code.
chosen_target: ContextVar[Any] = ContextVar("target", default=None)


class Provider:
    """The source of compiled code: the JIT or a bundle. The defaults need no compiler, streams or NumPy."""

    can_compile = False
    takes_only_torch = True

    def target(self, device: Device | None) -> Any:
        raise NotImplementedError

    def target_named(self, name: str) -> Any:
        if (target := self.target(None)).name != name:
            raise ValueError(f"target is {name!r}; it should be {target.name}")
        return target

    def portable_target(self) -> Any:
        """The value of `chosen_target` under which programs run natively, whatever is being simulated."""
        return chosen_target.get()

    def synchronize(self) -> None:
        """Wait for queued work. By default calls are synchronous, so there is none."""

    def copy(self, destination: Any, source: Any) -> None:
        raise RuntimeError("a bundle has none of Terrazzo's streams; copy with PyTorch")

    def borrow(self, tensor: Any, name: str, device: Device) -> Any:
        """Wrap a DLPack tensor on a GPU in a type that is registered in `tensors.libraries`."""
        raise NotImplementedError

    def operator_tuner(self) -> Callable[..., Any] | None:
        """The function behind `fastest`, or None unless operators are to be tuned."""
        return None


_installed: list[Callable[[], Provider]] = [Provider]


def install(get: Callable[[], Provider]) -> None:
    """Set the function that returns the provider. It is called on use, so that it can import lazily."""
    _installed[0] = get


def provider() -> Provider:
    return _installed[0]()


def can_compile() -> bool:
    """Whether there is a JIT. A bundle has none, and leaves out the body of each `if can_compile():`."""
    return provider().can_compile


def current_target(device: Device | None = None) -> Any:
    """The target that kernels are compiled for when their tensors are on `device`.

    In a bundle it has only the target's plain facts, such as `name`, `wave_size` and `vector_bytes`.
    """
    return provider().target(device)


def target_named(name: str) -> Any:
    return provider().target_named(name)


def use_target(target: Any) -> Block[None]:
    """Run programs with the schedules of `target`, whose machine code the host has to be able to run."""
    return assigned(chosen_target, target)


def portable_target() -> Block[None]:
    """Run programs natively, even inside `tz.simulate`. For those whose result is the same on any target."""
    return use_target(provider().portable_target())


def synchronize() -> None:
    """Wait for every stream, and every GPU that has been used. Raises any failure of their work."""
    provider().synchronize()


def tunes_operators() -> bool:
    """Whether TERRAZZO_AUTOTUNE asks for the library's operators to be tuned."""
    return provider().operator_tuner() is not None


def fastest(
    name: str,
    candidates: Sequence[Candidate],
    prepare: Callable[[Candidate], _Call],
    sizes: Hashable,
    tolerance: float | None = None,
) -> _Call:
    """Return the `BoundCall` that `prepare` makes of the fastest candidate, a dict of constants.

    The first candidate is the reference, and wins ties. The choice is kept for all `sizes` whose ints round
    up to the same powers of two. The tensors are left as they were. Unless `tunes_operators()`, nothing is
    timed and the first is taken.
    """
    tune = provider().operator_tuner()
    return tune(name, candidates, prepare, sizes, tolerance) if tune else prepare(candidates[0])
