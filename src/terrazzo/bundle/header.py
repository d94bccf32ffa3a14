"""A bundle's header for C and C++: one function for each kernel."""

import re
from collections.abc import Mapping, Sequence
from string import Template

from terrazzo.bundle.linking import SOURCES
from terrazzo.bundle.manifest import Build

# By a parameter's kind: its C type, and the fields of its terrazzo_argument after the name.
_KINDS = {
    "tensor": ("const terrazzo_tensor *", "TERRAZZO_TENSOR, {}, 0, 0"),
    "constant": ("const char *", "TERRAZZO_CONSTANT, {}, 0, 0"),
    "int": ("int64_t ", "TERRAZZO_INT, 0, {}, 0"),
    "float": ("double ", "TERRAZZO_FLOAT, 0, 0, {}"),
    "bool": ("int ", "TERRAZZO_BOOL, 0, {}, 0"),
}


def header(name: str, builds: Sequence[Build]) -> bytes:
    by_kernel: dict[str, list[Build]] = {}
    for build in builds:
        by_kernel.setdefault(build["kernel"], []).append(build)
    template = Template((SOURCES / "header.in").read_text())
    functions = "\n".join(_function(name, kernel, each) for kernel, each in by_kernel.items())
    types = (SOURCES / "types.h").read_text()
    return template.substitute(
        name=name, guard=f"TERRAZZO_BUNDLE_{name.upper()}", types=types, functions=functions
    ).encode()


def _function(bundle: str, kernel: str, builds: Sequence[Build]) -> str:
    keys = sorted({variant["arguments"] for build in builds for variant in build["variants"]})
    comment = "".join(f"   {key}\n".replace("*/", "* /") for key in keys)
    parameters: Mapping[str, str] = dict(each.split(":") for each in builds[0]["convention"]["parameters"])
    grids = {len(re.findall(r"\bgrid\[\d\]=", key)) for key in keys}
    # A parameter whose kind differs among the variants has no one C type.
    if len(grids) > 1 or any(kind not in _KINDS for kind in parameters.values()):
        return f"/* Call {kernel} through {bundle}_call. Its variants:\n{comment}*/\n"
    parameters = {f"grid[{axis}]": "int" for axis in range(grids.pop())} | dict(parameters)
    # The suffix keeps them clear of keywords and macros.
    names = {name: re.sub(r"\W", "", name, flags=re.ASCII) + "_" for name in parameters}
    declared = "".join(f",\n    {_KINDS[kind][0]}{names[name]}" for name, kind in parameters.items())
    listed = "".join(
        f'      {{"{name}", {_KINDS[kind][1].format(names[name])}}},\n' for name, kind in parameters.items()
    )
    return (
        f"/* Variants:\n{comment}*/\n"
        f"static inline int {bundle}_run_{kernel}(\n    const terrazzo_device *device{declared}) {{\n"
        f"  const terrazzo_argument arguments[] = {{\n{listed}  }};\n"
        f'  return {bundle}_call("{kernel}", device, arguments, {len(parameters)});\n}}\n'
    )
