"""`terrazzo diff` of two bundles."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from terrazzo.bundle.store import manifest as manifests
from terrazzo.bundle.store.folder import check_files
from terrazzo.bundle.store.manifest import BUILD, DERIVED, SHORT, Binary, Build, Manifest, Variant, files_of

_VERDICTS = ("clean", "could not decide", "findings")


@dataclass
class BuildDiff:
    kernel: str
    target: str
    old: str | None = None
    new: str | None = None
    changes: list[str] = field(default_factory=list)
    code_objects: list[Any] = field(default_factory=list)  # diffs of disassembled binaries

    @property
    def status(self) -> str:
        return "added" if self.old is None else "removed" if self.new is None else "changed"

    def describe(self, most: int | None) -> str:
        hashes = " -> ".join(each[:SHORT] for each in (self.old, self.new) if each)
        heading = f"{self.kernel} for {self.target}: {self.status}, {hashes}"
        code = [line for each in self.code_objects for line in each.describe(most).splitlines()]
        return "\n  ".join([heading, *self.changes, *code])


class BundleDiff:
    """The builds that differ between two bundles, and the changes `elsewhere`: in names and other files."""

    def __init__(self, old: Path, new: Path) -> None:
        self._folders = old, new
        before, after = map(_intact_manifest, self._folders)
        first, second = map(manifests.builds_of, (before, after))
        compared = [
            self._compare(BuildDiff(each["kernel"], each["target"]), first.get(title), second.get(title))
            for title, each in sorted((first | second).items())
        ]
        self.builds = [each for each in compared if each.old != each.new or each.changes]
        self.unchanged = len(compared) - len(self.builds)
        self.elsewhere = [
            *_changes(*map(_titles, (before, after))),
            *(f"source {each}" for each in _changed_files(before["sources"], after["sources"])),
            *_changed_files(*map(_other_files, (before, after))),
        ]

    def _compare(self, result: BuildDiff, old: Build | None, new: Build | None) -> BuildDiff:
        result.old, result.new = (each["hash"] if each else None for each in (old, new))
        if old is None or new is None:
            return result
        result.changes += [
            f"calling convention: {each}" for each in _changes(old["convention"], new["convention"])
        ]
        result.changes += _changes(old["toolchain"], new["toolchain"])
        first, second = map(manifests.variants_of, (old, new))
        for key in sorted(first | second):
            if key not in first or key not in second:
                result.changes.append(f"{'+' if key in second else '-'} {' '.join(key)}")
            elif notes := list(self._compare_variant(first[key], second[key], result)):
                result.changes.append(f"~ {' '.join(key)}: {'; '.join(notes)}")
        return result

    def _compare_variant(self, old: Variant, new: Variant, result: BuildDiff) -> Iterator[str]:
        yield from _changes(*({"verified": each["verified"], **each["options"]} for each in (old, new)))
        if files_of(old) == files_of(new):
            return
        yield "its IR changed" if old["ir_sha256"] != new["ir_sha256"] else "the same IR gave other code"
        first, second = _numbered(old["binaries"]), _numbered(new["binaries"])
        for key in sorted(first | second):
            sides = first.get(key), second.get(key)
            if sides[0] and sides[1] and sides[0]["sha256"] == sides[1]["sha256"]:
                continue
            if any(each and "hazards" in each for each in sides):
                from terrazzo.verify.amd.diff import diff_code_objects

                old_file, new_file = (
                    each and folder / BUILD / each["file"]
                    for each, folder in zip(sides, self._folders, strict=True)
                )
                result.code_objects.append(diff_code_objects(old_file, new_file))
            else:
                figures = ({"bytes": each["bytes"], **each["resources"]} if each else {} for each in sides)
                yield from (f"{key[0]} {change}" for change in _changes(*figures))

    @property
    def verdict(self) -> str:
        verdicts = (each.verdict for build in self.builds for each in build.code_objects)
        return str(max(verdicts, key=_VERDICTS.index, default="clean"))

    def as_json(self) -> dict[str, Any]:
        builds = [
            vars(each)
            | {"status": each.status, "code_objects": [code.as_json() for code in each.code_objects]}
            for each in self.builds
        ]
        return {
            "verdict": self.verdict,
            "builds": builds,
            "unchanged": self.unchanged,
            "elsewhere": self.elsewhere,
        }

    def describe(self, most: int | None = None) -> str:
        summary = f"{len(self.builds)} of {len(self.builds) + self.unchanged} builds differ"
        return "\n".join([*(each.describe(most) for each in self.builds), *self.elsewhere, summary])


def _intact_manifest(folder: Path) -> Manifest:
    manifest, findings = check_files(folder)
    if manifest is None or findings:
        raise ValueError(f"{folder} does not match its manifest, {findings[0]}; `terrazzo verify` lists all")
    return manifest


def _titles(manifest: Manifest) -> dict[str, Any]:
    return {"name": manifest["name"], "version": manifest["version"], "license": manifest["license"]}


def _numbered(binaries: list[Binary]) -> dict[tuple[str, int], Binary]:
    """Key binaries by symbol and occurrence, since the kernels of one program may share a symbol."""
    symbols = [each.get("symbol", "program") for each in binaries]
    return {(symbol, symbols[:at].count(symbol)): binaries[at] for at, symbol in enumerate(symbols)}


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [f"{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]


def _changed_files(old: dict[str, str], new: dict[str, str]) -> list[str]:
    differing = [path for path in sorted(old | new) if old.get(path) != new.get(path)]
    return [
        f"{path}: {'added' if path not in old else 'changed' if path in new else 'removed'}"
        for path in differing
    ]


def _other_files(manifest: Manifest) -> dict[str, str]:
    return {path: digest for path, digest in manifest["files"].items() if not path.startswith(DERIVED)}
