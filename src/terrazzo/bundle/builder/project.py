"""A recipe's Python, imported: what the bundle exports, its test cases, its sources and its package."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from terrazzo.bundle.builder.recipe import Recipe
from terrazzo.bundle.compiling.arguments import bind_arguments, split_assignments
from terrazzo.bundle.compiling.user_file import blaming, importing_from
from terrazzo.bundle.library.cases import OPERATORS
from terrazzo.bundle.slicer.slicing import PREBUILT, Slicer, slice_name
from terrazzo.bundle.store.folder import write_files
from terrazzo.bundle.store.manifest import INDEX, PACKAGE, sha256
from terrazzo.diagnostics import choose
from terrazzo.host.binder import with_grid
from terrazzo.lang.frontend.source import is_ours
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.runtime.jit.entry_points import JitFunction, Kernel

_DRAFT = "terrazzo_draft"
Case = Callable[[ModuleType], object]
# What every bundle exports, and from which module.
_ALWAYS = {
    "get_num_threads": "terrazzo.host.threads",
    "set_num_threads": "terrazzo.host.threads",
    "synchronize": "terrazzo.host.provider",
    "target": PREBUILT,
}


class Project:
    """A recipe's files, imported and sliced. `declared` holds the variants of its [variants] table."""

    def __init__(self, recipe: Recipe, roots: list[Path]) -> None:
        import torch

        self.recipe, self._roots = recipe, roots
        self.exports = dict(_ALWAYS)  # the module of each name
        self.library_cases: dict[str, Case] = {}
        for operator, variants in recipe.ops.items():
            case = OPERATORS[operator]
            self.exports |= case.exports()
            self.library_cases |= {case.title(options): partial(case.run, **options) for options in variants}
        source = self._import(recipe.source) if recipe.source else None
        # Before the tests are imported: what they register is no part of the bundle.
        modules = [name for name, file in self._own_files().items() if file.suffix == ".py"]
        if source is not None:
            self._export(source)
        values = {
            name: getattr(importlib.import_module(module), name) for name, module in self.exports.items()
        }
        self.layers = [
            name
            for name, each in values.items()
            if inspect.isclass(each) and issubclass(each, torch.nn.Module)
        ]
        self.tests = _tests_in(self._import(recipe.tests), recipe.tests) if recipe.tests else {}
        self.slicer = Slicer(self.owns, _kernel_name)
        for name, module in self.exports.items():
            self.slicer.take(module, name)
        self.slicer.take_registrations(modules)
        self.declared = [
            self._declare(kernel, text) for kernel, texts in recipe.variants.items() for text in texts
        ]

    def owns(self, module: str) -> bool:
        """Whether a module is one of the project's own files, as opposed to an installed package."""
        top = module.partition(".")[0]
        if top in sys.modules:
            return _lies_in(sys.modules[top], self._roots)
        return any((root / f"{top}.py").is_file() or (root / top).is_dir() for root in self._roots)

    def own_kernels(self) -> dict[str, JitFunction]:
        return {name: each for name, each in self.slicer.programs.items() if not is_ours(each.python)}

    def _own_files(self) -> dict[str, Path]:
        """The file of each of the project's modules that has been imported."""
        modules = {name: each for name, each in sorted(sys.modules.items()) if self.owns(name)}
        return {name: Path(file) for name, each in modules.items() if (file := getattr(each, "__file__", ""))}

    def sources(self) -> dict[str, str]:
        """The hash of each imported file, by its path in the project."""
        paths = sorted(self._own_files().values())
        return {path.relative_to(self.recipe.folder).as_posix(): sha256(path.read_bytes()) for path in paths}

    def _import(self, file: str) -> ModuleType:
        path = self.recipe.folder / file
        with blaming(path):
            module = importlib.import_module(path.stem)
        if not path.samefile(getattr(module, "__file__", None) or self.recipe.folder):
            raise ValueError(f"{file} has the name of the module {path.stem}, which is in use; rename it")
        return module

    def _export(self, source: ModuleType) -> None:
        file = self.recipe.source
        if not (names := getattr(source, "__all__", None)):
            raise ValueError(f"{file} should list the functions and layers to ship in __all__")
        public = [each for each in vars(source) if not each.startswith("_")]
        for name in names:
            if choose(name, public, f"{file}'s __all__") in (*self.exports, "layers"):
                raise ValueError(f"{file} exports {name}, which the bundle already has; rename it")
        self.exports |= dict.fromkeys(names, source.__name__)

    def _declare(self, kernel: str, text: str) -> tuple[str, CompileKey]:
        kernels = self.own_kernels()
        function = kernels[choose(kernel, kernels, "variants")]
        try:
            given = split_assignments(text.replace(", ", ",").split())
            axes = int(choose(given.pop("grid", "1"), "123", "grid")) if isinstance(function, Kernel) else 0
            arguments = bind_arguments(function, given, {}, function.python.__globals__)
            call = function.declared, [arguments[each.name] for each in function.declared]
            kinds = function.kinds_for(*(with_grid((1,) * axes, *call) if axes else call))
            return kernel, function.compile_key(kinds)
        except (ValueError, TypeError) as error:
            raise ValueError(f"variants.{kernel}: {error}") from None


@contextmanager
def opened_project(recipe: Recipe) -> Iterator[Project]:
    """Import a project. Until the block ends, its files are importable, and they print to stderr."""
    roots = [*dict.fromkeys((recipe.folder / file).parent for file in (recipe.source, recipe.tests) if file)]
    with importing_from(*roots), patch.object(sys, "dont_write_bytecode", True):
        importlib.invalidate_caches()
        before = set(sys.modules)
        try:
            yield Project(recipe, roots)
        finally:
            new = sys.modules.keys() - before
            own = {name for name in new if "." not in name and _lies_in(sys.modules[name], roots)}
            for name in new:
                if name.partition(".")[0] in own:
                    del sys.modules[name]


def _lies_in(module: ModuleType | None, roots: list[Path]) -> bool:
    """Whether a module lies directly in a root. A virtual environment inside a project is no part of it."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(Path(place).parent in roots for place in places or ())


def _kernel_name(function: JitFunction) -> str:
    name = function.python.__name__
    if not name.isascii():
        raise ValueError(f"{name} is the name of a kernel; in a bundle it should be ASCII")
    return name.removesuffix("_program") if is_ours(function.python) else name


def _tests_in(module: ModuleType, file: str) -> dict[str, Case]:
    tests: dict[str, Case] = {
        name: each
        for name, each in vars(module).items()
        if name.startswith("test") and inspect.isfunction(each)
    }
    if not tests:
        raise ValueError(f"{file} has no function whose name starts with test")
    for name, test in tests.items():
        if (
            len(inspect.signature(test).parameters) != 1
            or inspect.isgeneratorfunction(test)
            or inspect.iscoroutinefunction(test)
        ):
            raise ValueError(f"{name} in {file} should be a plain function of one argument, the bundle")
    return tests


def python_files(project: Project) -> dict[str, bytes]:
    """The bundle's Python package: the slices, and the two modules that users import."""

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
    """Import a bundle's package before it has any binaries, with an index that lists nothing."""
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
