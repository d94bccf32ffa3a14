"""The JIT as the host's provider. GPU arrays and tuning are imported only when a call needs them."""

from collections.abc import Callable
from typing import Any

from terrazzo.host.devices import Device
from terrazzo.host.provider import Provider, chosen_target
from terrazzo.runtime.device_kernels import AnyTarget
from terrazzo.runtime.devices import OnDevice
from terrazzo.runtime.gpus.gpu import gpu_at
from terrazzo.runtime.streams import dispatch
from terrazzo.targets.cpu.host import host_paths, host_target


class _Jit(Provider):
    can_compile = True
    takes_only_torch = False

    def target(self, device: Device | None) -> AnyTarget:
        if device is not None:
            return gpu_at(device).target
        chosen = chosen_target.get()
        return chosen.target if isinstance(chosen, OnDevice) else chosen or host_target()

    def target_named(self, name: str) -> AnyTarget:
        from terrazzo.targets import registry  # the chips' atoms take a while to build

        return registry.target_named(name)

    def portable_target(self) -> AnyTarget:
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
