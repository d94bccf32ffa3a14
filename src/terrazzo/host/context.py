# TEMPORARY: the whole module. Use runtime.run_on_cpu and runtime.fastcall.
import ctypes
from typing import Any

from terrazzo.host import abi, runtime
from terrazzo.host.scopes import current_scope

_api = runtime.Functions(init_context=(None, ctypes.c_void_p, ctypes.c_void_p))


class HostContext(ctypes.Structure):
    _fields_ = (("public", abi.Context), ("private", ctypes.c_int64 * 5))

    def __init__(self) -> None:
        super().__init__()
        self.address = ctypes.addressof(self)
        _api.init_context(self.address, None)

    def error(self, status: int) -> Exception:
        return abi.error_of(status, self.public.message)


idle_contexts: list[HostContext] = []
_scope = current_scope.get


def call_in_context(program: Any, arguments: tuple[object, ...], tensors: object = None) -> None:
    program(arguments, tensors)
