"""`terrazzo verify`: whether a bundle's files are those of its manifest, and come from the source."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from unittest.mock import patch

from terrazzo.bundle.store import manifest as manifests
from terrazzo.bundle.store.folder import completed, extra_files, read_intact
from terrazzo.bundle.store.manifest import BUILD, HISTORY, MANIFEST, PACKAGE, Manifest, builds_of

if TYPE_CHECKING:
    from terrazzo.bundle.builder.building import Progress


class Finding(NamedTuple):
    problem: str
    subject: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.problem}: {self.subject}{f' ({self.detail})' if self.detail else ''}"


def check_files(folder: Path) -> tuple[Manifest | None, list[Finding]]:
    try:
        manifest = manifests.read(folder)
    except manifests.DamagedManifest as error:
        return None, [Finding("changed", f"{BUILD}/{MANIFEST}", str(error))]
    except FileNotFoundError:
        if not (folder / BUILD / PACKAGE).is_dir():
            raise
        return None, [Finding("missing", f"{BUILD}/{MANIFEST}")]
    findings = [
        Finding("changed" if (folder / BUILD / path).exists() else "missing", f"{BUILD}/{path}")
        for path, digest in manifest["files"].items()
        if read_intact(folder, path, digest) is None
    ]
    return manifest, findings + [Finding("extra", path) for path in extra_files(folder, manifest)]


def check_rebuild(
    manifest: Manifest, source: Path | None, workers: int, progress: "Progress"
) -> list[Finding]:
    """Builds the recipe again, from an empty cache. `source` is the project's folder or its build.toml."""
    from terrazzo.bundle.builder.building import build
    from terrazzo.bundle.builder.recipe import recipe_of

    project = (source or Path()).resolve()
    project = project.parent if project.is_file() else project
    if absent := [path for path in manifest["sources"] if not (project / path).is_file()]:
        raise ValueError(f"{project} has no {absent[0]}; give the project's folder with --source")
    with (
        tempfile.TemporaryDirectory(prefix="terrazzo-") as empty,
        patch.dict(os.environ, TERRAZZO_CACHE=empty),
    ):
        rebuilt, files = build(recipe_of(manifest["recipe"], project), workers, progress)
    completed(rebuilt, files)
    findings = list(_differences(manifest, rebuilt))
    changed = [path for path, digest in manifest["sources"].items() if rebuilt["sources"].get(path) != digest]
    return findings + [Finding("source differs", path) for path in changed]


def _differences(shipped: Manifest, rebuilt: Manifest) -> Iterator[Finding]:
    old, new, count = builds_of(shipped), builds_of(rebuilt), 0
    restored = {each["restored"]: each["reason"] for each in shipped["rollbacks"]}
    for place in sorted(old.keys() | new.keys()):
        if place not in old or place not in new:
            detail = f"only in the {'bundle' if place in old else 'rebuild'}"
        elif old[place]["hash"] == new[place]["hash"]:
            continue
        elif old[place]["hash"] in restored:
            detail = f"it was rolled back to an earlier build: {restored[old[place]['hash']]}"
        else:
            then, now = old[place]["toolchain"], new[place]["toolchain"]
            detail = ", ".join(
                f"{tool} was {then[tool]}, and is {now.get(tool)}"
                for tool in then
                if then[tool] != now.get(tool)
            )
        count += 1
        yield Finding("not reproduced", " for ".join(place), detail)
    # Where a build differs, so do its files and the listings, which would add nothing.
    implied = (f"{PACKAGE}/bin/", f"{PACKAGE}/index.tsv", f"{PACKAGE}/metadata.json") if count else ()
    for path in sorted(shipped["files"].keys() | rebuilt["files"].keys()):
        if shipped["files"].get(path) != rebuilt["files"].get(path) and not path.startswith(
            (f"{HISTORY}/", *implied)
        ):
            yield Finding("not reproduced", f"{BUILD}/{path}")
