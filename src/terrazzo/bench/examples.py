"""Loads the files of examples/, so that benchmarks measure the very kernels that readers see."""

import ast
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
# A wheel has its own copy, which hatch_build.py adds. A checkout has them at its root.
FOLDER = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parents[1] / "examples"


def load_example(name: str) -> dict[str, Any]:
    """Run an example such as "03_matmul" up to its last function, and so without its demonstration."""
    path, names = FOLDER / f"{name}.py", {"__name__": Path(name).name}
    module = ast.parse(path.read_bytes())
    while not isinstance(module.body[-1], ast.FunctionDef):
        module.body.pop()
    exec(compile(module, path, "exec"), names)
    return names
