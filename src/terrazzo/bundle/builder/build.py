"""`terrazzo build`: builds a recipe in memory, then replaces the bundle in a folder or compares with it."""

from __future__ import annotations

import os
import platform
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import llvmlite
import llvmlite.binding as llvm

from terrazzo.bundle.builder.jobs import Job, jobs_of, run_jobs
from terrazzo.bundle.builder.native import header, linker_version
from terrazzo.bundle.builder.project import imported_draft, opened_project, python_files
from terrazzo.bundle.builder.recipe import Recipe, recipe_of
from terrazzo.bundle.builder.targets import TARGETS
from terrazzo.bundle.builder.test_run import Draft
from terrazzo.bundle.slicer.slicing import slice_name
from terrazzo.bundle.store import manifest as manifests
from terrazzo.bundle.store.folder import Finding, completed, locked, previous_manifest, replace_bundle
from terrazzo.bundle.store.history import inherit
from terrazzo.bundle.store.manifest import PACKAGE, UNVERIFIED, Build, Manifest, Variant, builds_of, sha256
from terrazzo.lang.frontend.source import is_ours
from terrazzo.runtime.jit.entry_points import JitFunction
from terrazzo.targets.registry import CHIPS
from terrazzo.version import terrazzo_version

# Called as each job ends, with the job, whether it came from the cache, and the number of jobs.
Progress = Callable[[Job, bool, int], None]


def build(recipe: Recipe, workers: int, progress: Progress) -> tuple[Manifest, dict[str, bytes]]:
    """Compile and test all that a recipe asks for. Returns the manifest, and the files by their paths."""
    toolchains = {target: _toolchain(target) for target in recipe.targets}  # names a missing extra at once
    flavours, name = [each for target in recipe.targets for each in TARGETS[target]], recipe.python_name
    found: dict[tuple[str, str], dict[tuple[str, str], Variant]] = {}
    with tempfile.TemporaryDirectory(prefix="terrazzo-") as scratch, opened_project(recipe) as project:
        files, sources = python_files(project), project.sources()
        with imported_draft(files, Path(scratch)) as package:
            draft = Draft(package, project.slicer.modules(), Path(scratch))
            jobs = jobs_of(project, sources, toolchains)
            for job, outcome, was_cached in run_jobs(project, draft, jobs, workers):
                files |= outcome.files
                for kernel, variant in outcome.variants:
                    _merge(found.setdefault((kernel, job.target), {}), variant)
                progress(job, was_cached, len(jobs))
        if unbuilt := project.own_kernels().keys() - {kernel for kernel, _ in found}:
            raise ValueError(
                f"no test calls {min(unbuilt)}, so it has no variant; add a test, or list it in [variants]"
            )
        for system in {each.platform for each in flavours}:
            path = f"{PACKAGE}/lib/{system.name}/lib{name}.{system.suffix}"
            files[path] = draft.linker.library(name, system)
        builds = [
            _build_of(
                kernel, target, project.slicer.programs[kernel], variants.values(), toolchains[target], files
            )
            for (kernel, target), variants in sorted(found.items())
        ]
    files[f"{PACKAGE}/include/{name}.h"] = header(name, builds)
    manifest: Manifest = {
        "format": manifests.FORMAT,
        "format_version": manifests.FORMAT_VERSION,
        "name": recipe.name,
        "version": recipe.version,
        "license": recipe.license,
        "recipe": recipe.as_table(),
        "sources": sources,
        "flavours": [each.record() for each in flavours],
        "builds": builds,
        "history": [],
        "rollbacks": [],
        "files": {},
    }
    return manifest, files


def _toolchain(target: str) -> dict[str, str]:
    versions = {
        "terrazzo": terrazzo_version(),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "llvmlite": llvmlite.__version__,
        "llvm": ".".join(map(str, llvm.llvm_version_info)),
        "ziglang": linker_version(),
    }
    tools = CHIPS[target].backend.toolchain().split(", ") if target in CHIPS else []
    return versions | {name: version for name, _, version in (each.rpartition(" ") for each in tools)}


def _merge(variants: dict[tuple[str, str], Variant], new: Variant) -> None:
    """Add a job's variant. If another job compiled it too, it is credited with the tests of both."""
    known = variants.setdefault((new["flavour"], new["arguments"]), new)
    if manifests.files_of(known) != manifests.files_of(new):
        raise ValueError(
            f"two calls with {new['arguments']} compiled differently for {new['flavour']}; "
            "a kernel's globals should not change, and constants that differ should have different names"
        )
    pairs: list[Any] = [(known, new), *zip(known["binaries"], new["binaries"], strict=True)]
    for kept, other in pairs:
        if kept["verified"] == UNVERIFIED:
            kept["verified"] = other["verified"]
    known["tests"] = sorted({*known["tests"], *new["tests"]})


def _build_of(
    kernel: str,
    target: str,
    function: JitFunction,
    found: Iterable[Variant],
    toolchain: dict[str, str],
    files: dict[str, bytes],
) -> Build:
    variants = sorted(found, key=lambda each: (each["flavour"], each["arguments"]))
    convention: dict[str, Any] = {"abi": manifests.ABI_VERSION, "parameters": parameters_of(function)}
    if kernel in ("pack", "unpack") or any("Packing(" in each["arguments"] for each in variants):
        convention["packing"] = manifests.PACKING
    contents = [
        (each["flavour"], each["arguments"], [b["sha256"] for b in each["binaries"]]) for each in variants
    ]
    prefix = f"{PACKAGE}/_python/{slice_name('terrazzo.ops' if is_ours(function.python) else '')}"
    return {
        "kernel": kernel,
        "target": target,
        "hash": sha256(manifests.canonical(contents)),
        "convention": convention,
        "python_sha256": sha256(b"".join(files[path] for path in sorted(files) if path.startswith(prefix))),
        "toolchain": toolchain,
        "variants": variants,
    }


def parameters_of(function: JitFunction) -> list[str]:
    """The parameters of a kernel's C function, as the manifest lists them."""
    flat = function.flat_signature
    parameters = flat.parameters(function.declared) if flat else function.declared
    return [f"{each.name}:{each.accepts}" for each in parameters]


def ship(recipe: Recipe, folder: Path, workers: int, progress: Progress) -> dict[str, Any]:
    """Build a recipe into a folder, and return a report of what the folder now holds."""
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
    notes += [f"{title} is no longer in the bundle" for title in before if title not in now]
    notes += _doubts(manifest)
    builds = [_summary(each, before.get(title)) for title, each in now.items()]
    return {"name": recipe.name, "folder": str(folder), "builds": builds, "notes": notes}


def _summary(build: Build, before: Build | None) -> dict[str, Any]:
    return {
        "kernel": build["kernel"],
        "target": build["target"],
        "hash": build["hash"],
        "status": "new" if before is None else "unchanged" if before["hash"] == build["hash"] else "changed",
        "variants": dict(Counter(variant["verified"] for variant in build["variants"])),
    }


def _doubts(manifest: Manifest) -> Iterator[str]:
    """Notes on the binaries that were not verified in full."""
    idle: dict[str, set[str]] = {}
    for title, each in builds_of(manifest).items():
        if any(binary.get("hazards", "clean") != "clean" for binary in manifests.binaries_of(each)):
            yield f"{title}: the checker found no hazard, but could not rule all out"
        for variant in each["variants"]:
            for binary in variant["binaries"]:
                if variant["tests"] and binary["verified"] == UNVERIFIED:
                    idle.setdefault(each["kernel"], set()).add(binary["file"])
    if idle:
        counts = ", ".join(f"{len(files)} of {kernel}" for kernel, files in idle.items())
        yield f"no test's sizes launch some GPU kernels, which are only compiled: {counts}"


def describe(report: dict[str, Any]) -> str:
    """The text of `ship`'s report: a line for each target, and one for each build that replaced another."""
    counts: dict[str, Counter[str]] = {}
    for each in report["builds"]:
        counts.setdefault(each["target"], Counter()).update(each["variants"])
    lines = [
        f"  {target:12} {', '.join(f'{n} {how}' for how, n in counts[target].items())}"
        for target in sorted(counts)
    ]
    lines += [
        f"Changed: {manifests.title_of(each)} is now {each['hash'][: manifests.SHORT]}"
        for each in report["builds"]
        if each["status"] == "changed"
    ]
    kernels = ", ".join(dict.fromkeys(each["kernel"] for each in report["builds"]))
    heading = f"{report['folder']} holds {report['name']}: {kernels}. Variants:"
    return "\n".join([heading, *lines, *(f"Note: {note}" for note in report["notes"])])


def check_rebuild(manifest: Manifest, source: Path | None, workers: int, progress: Progress) -> list[Finding]:
    """Build a bundle's recipe again, from an empty cache. `source` is the project or its build.toml."""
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
    findings = list(_unreproduced_builds(manifest, rebuilt))
    # Where a build differs, so do the files that follow from it, which would add nothing.
    skipped = manifests.DERIVED if findings else f"{manifests.HISTORY}/"
    findings += [
        Finding("not reproduced", f"{manifests.BUILD}/{path}")
        for path in sorted(manifest["files"] | rebuilt["files"])
        if manifest["files"].get(path) != rebuilt["files"].get(path) and not path.startswith(skipped)
    ]
    changed = [path for path, digest in manifest["sources"].items() if rebuilt["sources"].get(path) != digest]
    return findings + [Finding("source differs", path) for path in changed]


def _unreproduced_builds(shipped: Manifest, rebuilt: Manifest) -> Iterator[Finding]:
    old, new = builds_of(shipped), builds_of(rebuilt)
    restored = {each["restored"]: each["reason"] for each in shipped["rollbacks"]}
    for title in sorted(old | new):
        if title not in old or title not in new:
            detail = f"only in the {'bundle' if title in old else 'rebuild'}"
        elif old[title]["hash"] == new[title]["hash"]:
            continue
        elif old[title]["hash"] in restored:
            detail = f"it was rolled back to an earlier build: {restored[old[title]['hash']]}"
        else:
            then, now = old[title]["toolchain"], new[title]["toolchain"]
            changed = [tool for tool in then if then[tool] != now.get(tool)]
            detail = ", ".join(f"{tool} was {then[tool]}, and is {now.get(tool)}" for tool in changed)
        yield Finding("not reproduced", title, detail)
