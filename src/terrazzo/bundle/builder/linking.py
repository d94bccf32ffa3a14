"""Links a bundle's shared libraries for any platform, with the linkers and the C compiler inside ziglang."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from terrazzo.bundle.builder.targets import Platform
from terrazzo.host import build, cache
from terrazzo.lang.core.errors import CompileError
from terrazzo.runtime.jit import loader
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder
from terrazzo.targets.llvm import codegen
from terrazzo.targets.llvm.codegen import Machine

SOURCES = Path(__file__).parents[1] / "native"
_OLDEST_CUDA = 13  # a cubin holds no PTX for an older driver to compile
_ZIG = ("ziglang", "ziglang/zig", "build")
_LINK = ("build-lib", "-dynamic", "-O", "ReleaseFast", "-fstrip", "-fno-compiler-rt", "-fno-ubsan-rt", "-lc")


def linker_version() -> str:
    return installed_tool(*_ZIG)[1]


def _cached(make: Callable[[], bytes], *inputs: object) -> bytes:
    key = cache.key_of(*inputs)
    if (found := cache.read("objects", key)) is None:
        cache.write("objects", key, found := make())
    return found


def object_code(text: str, machine: Machine) -> bytes:
    """Compile an LLVM module to an object file, which is cached under the same key as the JIT's."""
    return _cached(
        lambda: codegen.generate(text, machine), text, machine, loader.TOOLCHAIN, codegen.options_key()
    )


class Linker:
    """Runs zig, whose slow stubs of the system's libraries are kept in the cache, or else in `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = str(scratch)

    def _link(self, system: Platform, name: str, files: dict[str, bytes], *arguments: str) -> bytes:
        def link_with(stubs: str) -> bytes:
            with work_folder() as folder:
                for file, contents in files.items():
                    (folder / file).write_bytes(contents)
                run_tool(
                    "the linker",
                    folder,
                    installed_tool(*_ZIG)[0],
                    *(*_LINK, "-target", system.linker_target, "-z", "defs", "--name", name),
                    *("--cache-dir", "cache", "--global-cache-dir", stubs, *arguments),
                )
                return (folder / f"lib{name}.{system.suffix}").read_bytes()

        def link() -> bytes:
            with suppress(CompileError):  # the cache may be read-only, full or damaged
                if cache.folder().is_dir():
                    return link_with(str(cache.folder().resolve() / "linker"))
            return link_with(self._scratch)

        return _cached(link, system, name, files, _LINK, arguments, linker_version())

    def program(self, text: str, machine: Machine, system: Platform) -> bytes:
        """Return the shared library of one variant, given its LLVM module."""
        return self._link(system, "program", {"program.o": object_code(text, machine)}, "program.o")

    def library(self, name: str, system: Platform) -> bytes:
        """Return the library that C and the bundle's Python call: library.c, and the native runtime."""
        paths = sorted([*SOURCES.glob("*.[ch]"), *build.SOURCES.glob("*.[ch]")])
        files = {path.name: path.read_bytes() for path in paths}
        macros = {"BUNDLE": name, "PLATFORM": f'"{system.name}"', "OLDEST_CUDA": _OLDEST_CUDA}
        flags = (*build.FLAGS, "-w", *(f"-D{macro}={value}" for macro, value in macros.items()))
        units = [path.name for path in build.sources()]
        return self._link(system, name, files, "-Bsymbolic", "-cflags", *flags, "--", "library.c", *units)
