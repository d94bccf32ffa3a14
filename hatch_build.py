"""Compiles the native runtime into the wheel with ziglang, so that installing needs no system compiler."""

import platform
import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def platform_tag(recipe):
    """Return the wheel's tag for the systems that can load a library built for `recipe.zig_target()`."""
    if sys.platform == "darwin":
        return f"macosx_{recipe.OLDEST_MACOS}_{platform.machine()}"
    if "gnu" in recipe.zig_target():
        return f"manylinux_{recipe.OLDEST_GLIBC}_{platform.machine()}"
    return sysconfig.get_platform()


class NativeRuntimeHook(BuildHookInterface):
    def initialize(self, version, build_data):
        source = Path(self.root, "src").resolve()
        # Run alone, since the package's own dependencies are not installed yet.
        recipe = SimpleNamespace(**runpy.run_path(str(source / "terrazzo/host/build.py")))
        # Only a build without isolation, such as a distribution's, can lack ziglang.
        zig = recipe.zig_compiler(recipe.zig_target())
        library = recipe.compile_with(zig) if zig else recipe.compile_library()
        if version == "editable":
            recipe.store_prebuilt(library)
            return
        self._folder = tempfile.TemporaryDirectory()
        built = Path(self._folder.name, "library")
        built.write_bytes(library)
        build_data["force_include"][str(built)] = str(recipe.prebuilt_path().relative_to(source))
        # `terrazzo bench` measures the examples' kernels.
        build_data["force_include"][str(Path(self.root, "examples"))] = "terrazzo/examples"
        # The library uses nothing of Python's, so one wheel serves every version.
        tag = platform_tag(recipe) if zig else sysconfig.get_platform()
        build_data.update(pure_python=False, tag=f"py3-none-{tag.replace('.', '_').replace('-', '_')}")
