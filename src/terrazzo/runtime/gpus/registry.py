"""The GPUs of this machine, and those that this process has used."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

from terrazzo.host.failures import raise_first
from terrazzo.host.places import Place, Vendor
from terrazzo.runtime.gpus.cuda import CudaDriver
from terrazzo.runtime.gpus.driver import Driver, DriverError, refuse_in_host_function
from terrazzo.runtime.gpus.gpu import Gpu
from terrazzo.runtime.gpus.hip import HipDriver
from terrazzo.targets.gpu.chips import CHIPS

_DRIVERS: dict[Vendor, Callable[[], Driver]] = {"amd": HipDriver, "nvidia": CudaDriver}

_lock = threading.RLock()
_in_use: dict[Place, Gpu] = {}


@cache
def _driver(vendor: Vendor) -> Driver:
    return _DRIVERS[vendor]()


def gpu_at(place: Place) -> Gpu:
    if place not in _in_use:
        refuse_in_host_function()
        with _lock:
            if place not in _in_use:
                _in_use[place] = Gpu(place, _driver(place.vendor))
    return _in_use[place]


def find_gpus() -> list[dict[str, Any]]:
    """Every GPU that a driver shows. It makes no context on any."""
    refuse_in_host_function()
    found = []
    for vendor in _DRIVERS:
        try:
            driver = _driver(vendor)
            descriptions = [driver.describe(ordinal) for ordinal in range(driver.count())]
        except (DriverError, ImportError):
            continue
        for ordinal, each in enumerate(descriptions):
            found.append(
                {"device": str(Place(vendor, ordinal)), **each._asdict(), "supported": each.chip in CHIPS}
            )
    return found


def driver_status() -> dict[str, str]:
    """For each vendor, its driver's version, or why the driver cannot be used."""
    refuse_in_host_function()
    found: dict[str, str] = {}
    for vendor in _DRIVERS:
        try:
            found[vendor] = _driver(vendor).version()
        except (DriverError, ImportError) as error:
            found[vendor] = str(error)
    return found


def wait_for_all() -> list[Exception]:
    """Gives their failures."""
    return [failure for gpu in list(_in_use.values()) for failure in gpu.wait()]


@atexit.register
def _report_last_failures() -> None:
    try:
        raise_first(wait_for_all())
    except Exception as error:
        print("terrazzo: a GPU failed, and no call was left to raise it in:", file=sys.stderr)
        traceback.print_exception(error.with_traceback(None))


os.register_at_fork(after_in_child=_in_use.clear)  # a GPU's context does not survive a fork
