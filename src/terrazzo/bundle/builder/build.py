"""`terrazzo build`: builds a recipe, and replaces the bundle in a folder."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from terrazzo.bundle.builder.building import Progress, build
from terrazzo.bundle.builder.recipe import Recipe
from terrazzo.bundle.store.folder import locked, previous_manifest, replace_bundle
from terrazzo.bundle.store.history import SHORT, inherit
from terrazzo.bundle.store.manifest import UNVERIFIED, Manifest, binaries_of, builds_of


def ship(recipe: Recipe, folder: Path, workers: int, progress: Progress) -> dict[str, Any]:
    """Returns a report of what the folder now holds."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; the output should be a folder")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder):
            previous = previous_manifest(folder)
            if previous and previous["name"] != recipe.name:
                raise FileExistsError(
                    f"{folder} holds the bundle {previous['name']}, not {recipe.name}; choose another folder"
                )
            manifest, files = build(recipe, workers, progress)
            previous_manifest(folder)  # building takes minutes, in which files may have appeared
            notes = inherit(folder, previous, manifest, files) if previous else []
            replace_bundle(folder, manifest, files)
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # if nothing came of it
    before, now = builds_of(previous) if previous else {}, builds_of(manifest)
    notes += [
        f"{kernel} for {target} is no longer in the bundle"
        for kernel, target in before
        if (kernel, target) not in now
    ]
    builds = []
    for place, each in now.items():
        status = (
            "new"
            if place not in before
            else "unchanged"
            if before[place]["hash"] == each["hash"]
            else "changed"
        )
        verified = dict(Counter(variant["verified"] for variant in each["variants"]))
        builds.append(
            {
                "kernel": place[0],
                "target": place[1],
                "hash": each["hash"],
                "status": status,
                "variants": verified,
            }
        )
    notes += _doubts(manifest)
    return {"name": recipe.name, "folder": str(folder), "builds": builds, "notes": notes}


def _doubts(manifest: Manifest) -> Iterator[str]:
    idle: dict[str, set[str]] = {}
    for each in manifest["builds"]:
        if any(binary.get("hazards", "clean") != "clean" for binary in binaries_of(each)):
            title = f"{each['kernel']} for {each['target']}"
            yield f"{title}: the checker found no hazard, but could not rule all out"
        for variant in each["variants"]:
            for binary in variant["binaries"]:
                if variant["tests"] and binary["verified"] == UNVERIFIED:
                    idle.setdefault(each["kernel"], set()).add(binary["file"])
    if idle:
        counts = ", ".join(f"{len(files)} of {kernel}" for kernel, files in idle.items())
        yield f"no test's sizes launch some GPU kernels, which are only compiled: {counts}"


def describe(report: dict[str, Any]) -> str:
    """A line for each target, and one for each build that replaced another."""
    counts: dict[str, Counter[str]] = {}
    for each in report["builds"]:
        counts.setdefault(each["target"], Counter()).update(each["variants"])
    lines = [
        f"  {target:12} {', '.join(f'{n} {how}' for how, n in counts[target].items())}"
        for target in sorted(counts)
    ]
    changed = [each for each in report["builds"] if each["status"] == "changed"]
    lines += [
        f"Changed: {each['kernel']} for {each['target']} is now {each['hash'][:SHORT]}" for each in changed
    ]
    kernels = ", ".join(dict.fromkeys(each["kernel"] for each in report["builds"]))
    heading = f"{report['folder']} holds {report['name']}: {kernels}. Variants:"
    return "\n".join([heading, *lines, *(f"Note: {note}" for note in report["notes"])])
