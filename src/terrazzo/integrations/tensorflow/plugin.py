"""Builds the C glue, loads it into TensorFlow, and hands it the compiled programs."""

import ctypes
import functools
import os
import platform
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from terrazzo.host import build, cache, runtime, threads
from terrazzo.integrations.tensorflow.ordering import logged_steps
from terrazzo.integrations.tensorflow.programs import compile_programs
from terrazzo.integrations.tensorflow.registration import register
from terrazzo.runtime.streams import profiles, races
from terrazzo.runtime.streams.cpu import stream_names
from terrazzo.runtime.streams.dispatch import drain_at_exit
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder

DEVICE = "/TERRAZZO:0"

_STREAMS = ("compute", "upload", "download")
_SOURCES = Path(__file__).with_name("glue")
# IS_SLIM_BUILD leaves out the parts of kernels.h that are not C.
_COMPILE = ("-std=gnu23", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-Wall", "-c", "-DIS_SLIM_BUILD")
# kernels.h defines a constant, in each file that includes it.
_LINK = ("-shared", "--allow-multiple-definition", "-z", "now", "-z", "nodelete")

_lock = threading.Lock()
_ops: Any = None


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
    """Return the Python functions of the ops that the glue defines."""
    if _ops is None:
        raise RuntimeError("the device is not loaded; call terrazzo.integrations.tensorflow.load() first")
    return _ops


def load() -> None:
    """Add the device `/TERRAZZO:0`. Call it before TensorFlow runs its first op; later calls do nothing."""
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
        _refuse_if_started()  # another thread has had some seconds to do so
        _ops = _install(tf, library.result(), programs)


def _refuse_if_started() -> None:
    """Raise if TensorFlow has fixed its devices: it would list ours, but run its ops on the CPU."""
    context = import_module("tensorflow.python.eager.context").context_safe()
    if context is not None and context._initialized:
        raise RuntimeError(
            "TensorFlow has already fixed its devices; call terrazzo.integrations.tensorflow.load() "
            "before making any tensor, variable or model"
        )


def glue_library(tf: Any) -> bytes:
    """Compile the glue against TensorFlow's headers, unless it is cached. The runtime is left unlinked."""
    zig, zig_version = installed_tool("ziglang", "ziglang/zig", "tensorflow")
    files = sorted([*_SOURCES.glob("*.[ch]"), *build.SOURCES.glob("*.h")])
    target = f"{platform.machine()}-linux-gnu"
    versions = tf.__version__, tf.__git_version__, zig_version
    key = cache.key_of([file.read_bytes() for file in files], versions, target, _COMPILE, _LINK)
    library = cache.read("objects", key)
    if library is None:
        framework = Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
        options = ("-target", target, *_COMPILE, "-I", build.SOURCES, "-isystem", tf.sysconfig.get_include())
        objects = {file: f"{file.stem}.o" for file in files if file.suffix == ".c"}
        with work_folder() as folder:
            for source, name in objects.items():
                run_tool("the C compiler", folder, zig, "cc", *options, source, "-o", name)
            run_tool(
                "the linker", folder, zig, "ld.lld", *_LINK, *objects.values(), framework, "-o", "glue.so"
            )
            library = (folder / "glue.so").read_bytes()
        cache.write("objects", key, library)
    return library


def _linear_gradient(tf: Any, ops: Any, op: Any, gradient: Any) -> list[Any]:
    """The gradients of x and the bias. The blocks are square, so the weight's transpose is a weight too."""
    x, codes, scale, *biases = op.inputs
    of_x = ops.terrazzo_linear(gradient, tf.transpose(codes), tf.transpose(scale), [])
    of_x.set_shape(x.shape)
    return [of_x, None, None, *(tf.reduce_sum(gradient, tf.range(tf.rank(gradient) - 1)) for _ in biases)]


def _install(tf: Any, library: bytes, programs: Any) -> Any:
    """Load the glue and register the device. Return the Python functions of the glue's ops."""
    threads.refresh_stream_pool()
    drain_at_exit()
    # The glue calls the native runtime by name, so its symbols have to be global.
    ctypes.CDLL(runtime.library()._name, os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    path = runtime.file_in_memory("terrazzo-tensorflow", library)
    ops = tf.load_op_library(path)
    glue = ctypes.CDLL(path)
    glue.terrazzo_connect.restype = ctypes.c_bool
    if not glue.terrazzo_connect():
        raise MemoryError("there is no memory for the device's streams")
    register(tf, glue, programs)
    for address, name in zip((ctypes.c_void_p * 3).in_dll(glue, "terrazzo_streams"), _STREAMS, strict=True):
        stream_names[address] = f"TensorFlow's {name} stream"
    profiles.labelled_programs.add(ctypes.cast(glue.terrazzo_run_op, ctypes.c_void_p).value or 0)
    races.native_logs["TensorFlow"] = functools.partial(logged_steps, glue)
    import_module("tensorflow.python.framework.load_library").load_pluggable_device_library(path)
    tf.RegisterGradient("TerrazzoLinear")(functools.partial(_linear_gradient, tf, ops))
    return ops
