"""A bundle's Python package: the slices, and the two modules that users import."""

import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from terrazzo.bundle.builder.project import Project
from terrazzo.bundle.slicer.slicing import PREBUILT, slice_name
from terrazzo.bundle.store.folder import write_files
from terrazzo.bundle.store.listings import INDEX
from terrazzo.bundle.store.manifest import PACKAGE

_DRAFT = "terrazzo_draft"


def python_files(project: Project) -> dict[str, bytes]:
    def imports(names: Iterable[str]) -> list[str]:
        return [f"from ._python.{slice_name(project.exports[name])} import {name}" for name in sorted(names)]

    functions = sorted(project.exports.keys() - set(project.layers))
    main = [
        f'"""{project.recipe.name}, written by `terrazzo build`."""\n',
        f"from ._python.{slice_name(PREBUILT)} import open_bundle as _open_bundle\n",
        "_open_bundle(__file__)\n",
        *imports(functions),
        "from . import layers",
        *(f"from ._python import {slice_name(each)} as _" for each in sorted(project.slicer.registering)),
        f"\n__all__ = {[*functions, 'layers']}\n",
    ]
    layers = [
        '"""For `kernels.kernelize`."""\n',
        *imports(project.layers),
        f"\n__all__ = {sorted(project.layers)}\n",
    ]
    files = {"__init__.py": "\n".join(main).encode(), "layers.py": "\n".join(layers).encode()}
    files |= {f"_python/{name}": text for name, text in project.slicer.files().items()}
    return {f"{PACKAGE}/{name}": text for name, text in files.items()}


@contextmanager
def imported_draft(files: Mapping[str, bytes], scratch: Path) -> Iterator[ModuleType]:
    """The package, with an index that lists nothing."""
    write_files(scratch, {**files, INDEX: b"bundle\tdraft\n"}, is_durable=False)
    spec = importlib.util.spec_from_file_location(_DRAFT, scratch / PACKAGE / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[_DRAFT] = package = importlib.util.module_from_spec(spec)
    try:
        try:
            spec.loader.exec_module(package)
        except Exception as error:
            raise ValueError(
                f"the bundle's Python fails on import: {type(error).__name__}: {error}"
            ) from error
        yield package
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == _DRAFT]:
            del sys.modules[name]
