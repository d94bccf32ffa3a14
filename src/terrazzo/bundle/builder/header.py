"""A bundle's header for C and C++: one function for each kernel."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, takewhile
from string import Template

from terrazzo.bundle.builder.linking import SOURCES
from terrazzo.bundle.store.manifest import Build
from terrazzo.host import build as runtime

# By a parameter's kind: its C type, and the fields of its terrazzo_argument after the name.
_KINDS = {
    "tensor": ("const terrazzo_tensor *", "TERRAZZO_TENSOR, {}, 0, 0"),
    "constant": ("const char *", "TERRAZZO_CONSTANT, {}, 0, 0"),
    "int": ("int64_t ", "TERRAZZO_INT, 0, {}, 0"),
    "float": ("double ", "TERRAZZO_FLOAT, 0, 0, {}"),
    "bool": ("int ", "TERRAZZO_BOOL, 0, {}, 0"),
}
_GRID_AXIS = re.compile(r"grid\[\d\]=int")


def header(name: str, builds: Sequence[Build]) -> bytes:
    by_kernel: dict[str, list[Build]] = {}
    for build in builds:
        by_kernel.setdefault(build["kernel"], []).append(build)
    template = Template((SOURCES / "header.in").read_text())
    functions = "\n".join(_function(name, kernel, each) for kernel, each in by_kernel.items())
    types = (runtime.SOURCES / "types.h").read_text()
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
    keys = sorted({variant["arguments"] for build in builds for variant in build["variants"]})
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
