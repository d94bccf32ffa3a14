"""The optional packages that peers need: importing them, their thread counts and their tensors."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.bench.operands import Array
from terrazzo.host.threads import keeping_num_threads, set_num_threads

# `import openvino` pulls in its model converter, which starts telemetry, but does without it if it is absent.
_KEPT_OUT = {"openvino": "openvino.tools.ovc"}

# torch takes no ml_dtypes array, so these cross as integers of the same width.
_TORCH_CARRIERS = {"bfloat16": np.int16, "float8_e4m3fn": np.uint8}


class Unavailable(Exception):
    """A peer cannot run here; the message says why."""


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def load(package: str) -> Any:
    if not is_installed(package):
        raise Unavailable(f"{package} is not installed: pip install {package}")
    unwanted = _KEPT_OUT.get(package)
    if unwanted is None or unwanted in sys.modules:
        return importlib.import_module(package)
    sys.modules[unwanted] = None  # type: ignore[assignment]  # makes its import raise ImportError
    try:
        return importlib.import_module(package)
    finally:
        del sys.modules[unwanted]


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    """Set the thread count of Terrazzo, of torch if it is loaded, and of NumPy's BLAS."""
    with ExitStack() as restore:
        restore.enter_context(keeping_num_threads())
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if is_installed("threadpoolctl"):
            restore.enter_context(load("threadpoolctl").threadpool_limits(threads, user_api="blas"))
        set_num_threads(threads)
        yield


def to_torch(array: Array) -> Any:
    """View a NumPy array as a torch tensor, without a copy."""
    torch = load("torch")
    carrier = _TORCH_CARRIERS.get(array.dtype.name, array.dtype)
    return torch.from_numpy(array.view(carrier)).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: Any) -> Array:
    """Return a torch tensor on the CPU as a NumPy array, and a NumPy array as it is."""
    if isinstance(tensor, np.ndarray):
        return tensor
    name = str(tensor.dtype).removeprefix("torch.")
    as_bytes: Array = tensor.contiguous().view(load("torch").uint8).numpy()
    return as_bytes.view(getattr(ml_dtypes, name, name))
