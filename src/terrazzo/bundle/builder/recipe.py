"""What to build: build.toml and the command line's options, read and checked."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from terrazzo.bundle.builder.targets import targets_named
from terrazzo.bundle.library.cases import OPERATORS, Options
from terrazzo.diagnostics import choose

FILE = "build.toml"
_MAX_BYTES = 1 << 20
_MAX_COMBINATIONS = 1000
_NAME = re.compile(r"[a-z][-a-z0-9]{0,62}[a-z0-9]")  # Hugging Face's rule
_BUNDLE_KEYS = {"name": str, "version": int, "license": str, "targets": list, "source": str, "tests": str}
_KINDS = {str: "a string", int: "an integer", list: "a list of strings", dict: "a table"}


@dataclass(frozen=True)
class Recipe:
    name: str
    version: int
    license: str
    targets: list[str]
    ops: dict[str, list[Options]]
    # The project's files, from `folder`, and the variants of its kernels that no test need call.
    folder: Path
    source: str | None
    tests: str | None
    variants: dict[str, list[str]]

    @property
    def python_name(self) -> str:
        return self.name.replace("-", "_")

    def as_table(self) -> dict[str, Any]:
        """The recipe as the tables of a build.toml, with every default spelled out."""
        bundle = {key: getattr(self, key) for key in _BUNDLE_KEYS if getattr(self, key) is not None}
        return {"bundle": bundle, "ops": self.ops, "variants": self.variants}


def read_recipe(path: Path | None, ops: str | None = None, targets: str | None = None) -> Recipe:
    """Read a build.toml. `ops` and `targets`, comma-separated, override it; `ops` alone needs no file."""
    if path is None and ops is not None:
        return recipe_of({}, Path(), ops, targets)
    path = path or Path(FILE)
    path = path / FILE if path.is_dir() else path
    if not path.is_file():
        raise ValueError(f"there is no {path}; start a project with `terrazzo build --init`, or pass --ops")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_BYTES >> 20} MiB")
    try:
        data = path.read_bytes()
        # TOML is UTF-8, but UTF-16 files loaded at the 0.1.0 release, so they still do.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return recipe_of(tomllib.loads(text), path.parent.resolve(), ops, targets)
    except UnicodeDecodeError:
        raise ValueError(f"{path} should be saved as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def recipe_of(
    table: Mapping[str, Any], folder: Path, ops: str | None = None, targets: str | None = None
) -> Recipe:
    for key, value in table.items():
        if key in _BUNDLE_KEYS:
            raise ValueError(f"{key} should come after the line [bundle]")
        _typed(value, dict, choose(key, ("bundle", "ops", "variants"), "the top level"))
    bundle = table.get("bundle", {})
    for key, value in bundle.items():
        _typed(value, _BUNDLE_KEYS[choose(key, _BUNDLE_KEYS, "bundle")], f"bundle.{key}")
    name, version = bundle.get("name", "terrazzo-ops"), bundle.get("version", 1)
    if not _NAME.fullmatch(name):
        nearest = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-").lstrip("0123456789-")[:64].rstrip("-")
        advice = f"; did you mean {nearest}?" if _NAME.fullmatch(nearest) else ""
        raise ValueError(
            f"bundle.name is {name!r:.80}; it should be 2 to 64 of a-z, 0-9 and -, from a letter{advice}"
        )
    if not 0 <= version < 1 << 31:
        raise ValueError(f"bundle.version is {version}; it should be from 0 to {(1 << 31) - 1}")
    listed = bundle.get("targets", ["host"]) if targets is None else _items(targets)
    recipe = Recipe(
        name=name,
        version=version,
        license=bundle.get("license", "unknown" if "source" in bundle else "MIT"),
        targets=targets_named(listed, "bundle.targets" if targets is None else "--targets"),
        ops=_read_ops(table.get("ops", {}), ops),
        folder=folder,
        source=_python_file(bundle, "source", folder),
        tests=_python_file(bundle, "tests", folder),
        variants={
            key: _typed(each, list, f"variants.{key}") for key, each in table.get("variants", {}).items()
        },
    )
    if not recipe.source and not recipe.ops:
        raise ValueError(
            "there is nothing to build; give bundle.source, an operator such as [ops.linear], or --ops"
        )
    return recipe


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _typed(value: Any, kind: type, key: str) -> Any:
    entries = value if isinstance(value, list) else []
    if type(value) is not kind or not all(isinstance(each, str) for each in entries):
        raise ValueError(f"{key} is {value!r:.80}; it should be {_KINDS[kind]}")
    return value


def _read_ops(tables: Mapping[str, Any], only: str | None) -> dict[str, list[Options]]:
    """The variants of each chosen operator, from its table or list of tables."""
    for name in tables:
        choose(name, OPERATORS, "ops")
    names = tables if only is None else [choose(name, ["all", *OPERATORS], "--ops") for name in _items(only)]
    result = {}
    for name in OPERATORS:
        if name in names or "all" in names:
            given = tables.get(name, {})
            listed = given if isinstance(given, list) and given else [given]
            variants = [
                each for table in listed for each in _variants_of(name, _typed(table, dict, f"ops.{name}"))
            ]
            result[name] = list({str(each): each for each in variants}.values())
    return result


def _variants_of(operator: str, table: Mapping[str, Any]) -> Iterator[Options]:
    """Every combination of the options in a table of build.toml. An empty one gives the default variants."""
    options, key = OPERATORS[operator].options, f"ops.{operator}"
    lists = {}
    for name, given in table.items():
        option, listed = options[choose(name, options, key)], given if isinstance(given, list) else [given]
        if not listed:
            raise ValueError(f"{key}.{name} is empty; it should have a value, such as {option.default!r}")
        lists[name] = [option.checked(each, f"{key}.{name}") for each in listed]
    if (count := prod(map(len, lists.values()))) > _MAX_COMBINATIONS:
        raise ValueError(f"{key} has {count:,} combinations; it should have at most {_MAX_COMBINATIONS:,}")
    chosen = [dict(zip(lists, each, strict=True)) for each in product(*lists.values())]
    for departures in chosen if table else OPERATORS[operator].variants:
        yield {name: option.default for name, option in options.items()} | departures


def _python_file(bundle: Mapping[str, Any], key: str, folder: Path) -> str | None:
    if key not in bundle:
        return None
    path = folder / bundle[key]
    if path.suffix != ".py" or not path.is_file():
        nearby = [*folder.glob("*.py"), *folder.glob("*/*.py")]
        found = sorted(each.relative_to(folder).as_posix() for each in nearby)
        choose(bundle[key], [each for each in found[:50] if each != bundle[key]], f"bundle.{key}")
    if not path.stem.isidentifier() or not path.resolve().is_relative_to(folder):
        raise ValueError(
            f"bundle.{key} is {bundle[key]!r}; it should be in {folder}, with a name that Python can import"
        )
    return str(bundle[key])
