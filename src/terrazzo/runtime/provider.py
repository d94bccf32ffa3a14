"""The JIT as the host's provider. GPU arrays and tuning are imported only when a call needs them."""

from collections.abc import Callable
from typing import Any

from terrazzo.host.devices import Device
from terrazzo.host.provider import Provider
from terrazzo.runtime import devices
from terrazzo.runtime.streams import dispatch
from terrazzo.targets.cpu.host import host_paths


class _Jit(Provider):
    can_compile = True
    takes_only_torch = False

    def target(self, device: Device | None) -> Any:
        return devices.current_target(device)

    def target_named(self, name: str) -> Any:
        return devices.target_named(name)

    def portable_target(self) -> Any:
        return host_paths()["generic"]

    def synchronize(self) -> None:
        dispatch.synchronize()

    def copy(self, destination: Any, source: Any) -> None:
        dispatch.copy(destination, source)

    def borrow(self, tensor: Any, name: str, device: Device) -> Any:
        from terrazzo.runtime.gpus.arrays import borrow

        return borrow(tensor, name, device)

    def operator_tuner(self) -> Callable[..., Any] | None:
        from terrazzo.runtime.tuning import choices

        return choices.fastest if choices.mode() == "operators" else None


JIT = _Jit()
