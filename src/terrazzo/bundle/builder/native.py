"""Builds a bundle's native side: shared libraries for any platform, linked by ziglang, and their C header."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count, groupby, takewhile
from operator import itemgetter
from pathlib import Path
from string import Template

from terrazzo.bundle.builder.targets import Platform
from terrazzo.bundle.store.manifest import Build
from terrazzo.host import build, cache
from terrazzo.lang.errors import CompileError
from terrazzo.runtime.jit import loader
from terrazzo.targets.gpu.tools import installed_tool, run_tool, work_folder
from terrazzo.targets.llvm import codegen
from terrazzo.targets.llvm.codegen import Machine

_SOURCES = Path(__file__).parents[1] / "native"
_ZIG = ("ziglang", "ziglang/zig", "build")
_LINK = ("build-lib", "-dynamic", "-O", "ReleaseFast", "-fstrip", "-fno-compiler-rt", "-fno-ubsan-rt", "-lc")
# By a parameter's kind: its C type, and the fields of its terrazzo_argument after the name.
_KINDS = {
    "tensor": ("const terrazzo_tensor *", "TERRAZZO_TENSOR, {}, 0, 0"),
    "constant": ("const char *", "TERRAZZO_CONSTANT, {}, 0, 0"),
    "int": ("int64_t ", "TERRAZZO_INT, 0, {}, 0"),
    "float": ("double ", "TERRAZZO_FLOAT, 0, 0, {}"),
    "bool": ("int ", "TERRAZZO_BOOL, 0, {}, 0"),
}
_GRID_AXIS = re.compile(r"grid\[\d\]=int")


def linker_version() -> str:
    return installed_tool(*_ZIG)[1]


def _cached(make: Callable[[], bytes], *inputs: object) -> bytes:
    key = cache.key_of(*inputs)
    if (found := cache.read("objects", key)) is None:
        cache.write("objects", key, found := make())
    return found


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
        inputs = text, machine, loader.TOOLCHAIN, codegen.options_key()  # the JIT's key, so that they share
        code = _cached(lambda: codegen.generate(text, machine), *inputs)
        return self._link(system, "program", {"program.o": code}, "program.o")

    def library(self, name: str, system: Platform) -> bytes:
        """Return the library that C and the bundle's Python call: library.c, and the native runtime."""
        paths = sorted([*_SOURCES.glob("*.[ch]"), *build.SOURCES.glob("*.[ch]")])
        files = {path.name: path.read_bytes() for path in paths}
        macros = {"BUNDLE": name, "PLATFORM": f'"{system.name}"'}
        flags = (*build.FLAGS, "-w", *(f"-D{macro}={value}" for macro, value in macros.items()))
        units = [path.name for path in build.sources()]
        return self._link(system, name, files, "-Bsymbolic", "-cflags", *flags, "--", "library.c", *units)


def header(name: str, builds: Sequence[Build]) -> bytes:
    """The bundle's header for C and C++, with a function for each kernel. `builds` are sorted by kernel."""
    template = Template((_SOURCES / "header.in").read_text())
    by_kernel = groupby(builds, itemgetter("kernel"))
    functions = "\n".join(_function(name, kernel, list(each)) for kernel, each in by_kernel)
    types = (build.SOURCES / "types.h").read_text()
    return template.substitute(
        name=name, guard=f"TERRAZZO_BUNDLE_{name.upper()}", types=types, functions=functions
    ).encode()


def _identifiers(names: Iterable[str]) -> dict[str, str]:
    """A distinct C identifier for each name. Its last underscore keeps it clear of keywords and macros."""
    found: dict[str, str] = {}
    for name in names:
        word = re.sub(r"\W", "", name.encode("ascii", "backslashreplace").decode())
        word = f"p{word}" if word.startswith("_") else word  # or `__LINE_` would become a macro
        candidates = (f"{word}{number or ''}_" for number in count())
        found[name] = next(each for each in candidates if each not in found.values())
    return found


def _literal(name: str) -> str:
    """A C string literal in UTF-8, as the index has it, whatever character set the compiler assumes."""
    return '"' + "".join(chr(byte) if byte < 128 else f"\\{byte:o}" for byte in name.encode()) + '"'


def _function(bundle: str, kernel: str, builds: Sequence[Build]) -> str:
    keys = sorted({variant["arguments"] for each in builds for variant in each["variants"]})
    # No text of a constant can end a line comment, so callers can copy it as it stands.
    comment = "".join(f"//   {key}\n" for key in keys)
    parameters: Mapping[str, str] = dict(each.split(":") for each in builds[0]["convention"]["parameters"])
    grids = {sum(1 for _ in takewhile(_GRID_AXIS.fullmatch, key.split())) for key in keys}
    # A parameter whose kind differs among the variants has no one C type.
    if len(grids) > 1 or any(kind not in _KINDS for kind in parameters.values()):
        return f"// Call {kernel} through {bundle}_call. Its variants:\n{comment}"
    parameters = {f"grid[{axis}]": "int" for axis in range(grids.pop())} | dict(parameters)
    names = _identifiers(parameters)
    declared = "".join(f",\n    {_KINDS[kind][0]}{names[name]}" for name, kind in parameters.items())
    listed = "".join(
        f"      {{{_literal(name)}, {_KINDS[kind][1].format(names[name])}}},\n"
        for name, kind in parameters.items()
    )
    array = f"  const terrazzo_argument arguments[] = {{\n{listed}  }};\n" if parameters else ""
    return (
        f"// Variants:\n{comment}"
        f"static inline int {bundle}_run_{kernel}(\n    const terrazzo_device *device{declared}) {{\n{array}"
        f'  return {bundle}_call("{kernel}", device, {"arguments" if array else 0}, {len(parameters)});\n}}\n'
    )
