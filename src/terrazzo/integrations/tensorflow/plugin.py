"""Loads the glue into TensorFlow, and hands it the streams and the programs."""

import ctypes
import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from terrazzo.integrations.tensorflow.build import glue_library
from terrazzo.integrations.tensorflow.programs import compile_programs
from terrazzo.runtime.jit.loader import immortal
from terrazzo.runtime.streams.native import c_interface

DEVICE = "/TERRAZZO:0"

_lock = threading.Lock()
_ops: Any = None


class _Compiled(ctypes.Structure):
    """As in glue/calls.c."""

    _fields_ = (("name", ctypes.c_char * 32), ("dtype", ctypes.c_int), ("entry", ctypes.c_void_p))


@functools.cache
def tensorflow() -> Any:
    try:
        return import_module("tensorflow")
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        raise ImportError(
            'tensorflow is missing: run pip install ".[tensorflow]" in the Terrazzo checkout'
        ) from None


def loaded_ops() -> Any:
    """The Python functions of the ops that the glue defines."""
    if _ops is None:
        raise RuntimeError("the device is not loaded; call terrazzo.integrations.tensorflow.load() first")
    return _ops


def load() -> None:
    """Adds the device `/TERRAZZO:0`. Call it before TensorFlow runs its first op; later calls do nothing."""
    global _ops
    with _lock:
        if _ops is not None:
            return
        if sys.platform != "linux":
            raise OSError(f"the TensorFlow device needs Linux, and this is {sys.platform}")
        tf = tensorflow()
        _refuse_if_started()
        with ThreadPoolExecutor(1) as builder:
            library, programs = builder.submit(glue_library, tf), compile_programs()
        table = [
            _Compiled(name.encode(), tf.as_dtype(dtype.name).as_datatype_enum, program.address)
            for (name, dtype), program in programs.items()
        ]
        _refuse_if_started()  # another thread has had some seconds to do so
        _ops = _install(tf, library.result(), immortal((_Compiled * len(table))(*table)))


def _refuse_if_started() -> None:
    """TensorFlow would list the device, and run its ops on the CPU."""
    context = import_module("tensorflow.python.eager.context").context_safe()
    if context is not None and context._initialized:
        raise RuntimeError(
            "TensorFlow has already fixed its devices; call terrazzo.integrations.tensorflow.load() "
            "before making any tensor, variable or model"
        )


def _install(tf: Any, library: bytes, programs: Any) -> Any:
    # A file in memory cannot be changed by another process, and needs no folder that allows execution.
    # It stays open, since the dynamic loader knows a library by its path.
    descriptor = os.memfd_create("terrazzo-tensorflow")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(library)
    path = f"/proc/self/fd/{descriptor}"
    ops = tf.load_op_library(path)
    glue = ctypes.CDLL(path)
    glue.terrazzo_connect.restype = ctypes.c_bool
    if not glue.terrazzo_connect(ctypes.c_void_p(c_interface())):
        raise MemoryError("there is no memory for the device's streams")
    glue.terrazzo_set_programs(programs, ctypes.c_size_t(len(programs)))
    import_module("tensorflow.python.framework.load_library").load_pluggable_device_library(path)
    return ops
