"""Keeps a caller's flush-to-zero away from the compiler, which would lose subnormal constants."""

import ctypes
import math
from collections.abc import Iterator

from terrazzo.host.runtime import services
from terrazzo.interrupts import safe_contextmanager
from terrazzo.targets.cpu.abi import DEFAULT_FLOAT_MODE
from terrazzo.targets.cpu.host import host_paths

_SWAP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_SMALLEST_NORMAL = math.ldexp(1.0, -1022)


@safe_contextmanager
def default_float_mode() -> Iterator[None]:
    if _SMALLEST_NORMAL / 2 > 0:
        yield
        return
    swap = _SWAP(services()["swap_float_mode"])
    saved = swap(DEFAULT_FLOAT_MODE[host_paths()["generic"].machine.architecture])
    try:
        yield
    finally:
        swap(saved)
