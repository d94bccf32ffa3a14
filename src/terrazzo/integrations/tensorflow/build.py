"""Builds the C glue against the installed TensorFlow's headers, with the compiler inside ziglang."""

import platform
from pathlib import Path
from typing import Any

from terrazzo.host import build, cache
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder

_SOURCES = Path(__file__).with_name("glue")
# IS_SLIM_BUILD leaves out the parts of kernels.h that are not C.
_COMPILE = ("-std=gnu23", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-Wall", "-c", "-DIS_SLIM_BUILD")
# kernels.h defines a constant, in each file that includes it.
_LINK = ("-shared", "--allow-multiple-definition", "-z", "now", "-z", "nodelete")


def glue_library(tf: Any) -> bytes:
    """Return the glue's shared object, from the cache if it is there. The native runtime is left unlinked."""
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
