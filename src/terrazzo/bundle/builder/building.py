"""From a recipe to a bundle's manifest and files, in memory."""

from __future__ import annotations

import platform
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from terrazzo.bundle.builder.header import header
from terrazzo.bundle.builder.jobs import Job, run_jobs
from terrazzo.bundle.builder.linking import linker_version
from terrazzo.bundle.builder.package import imported_draft, python_files
from terrazzo.bundle.builder.project import Project, opened_project
from terrazzo.bundle.builder.recipe import Recipe
from terrazzo.bundle.builder.targets import TARGETS
from terrazzo.bundle.builder.test_run import Draft
from terrazzo.bundle.slicer.slicing import slice_name
from terrazzo.bundle.store import manifest as manifests
from terrazzo.bundle.store.manifest import (
    PACKAGE,
    UNVERIFIED,
    Build,
    Manifest,
    Variant,
    canonical,
    files_of,
    sha256,
)
from terrazzo.ops import decoders, packing, shuffling
from terrazzo.runtime.jit import cache
from terrazzo.runtime.jit.dependencies import Dependencies
from terrazzo.runtime.jit.entry_points import JitFunction
from terrazzo.targets.gpu.binary import toolchain_key
from terrazzo.targets.gpu.chips import CHIPS
from terrazzo.version import terrazzo_version

# Is told of each job as it ends: the job, whether it came from the cache, and the number of jobs.
Progress = Callable[[Job, bool, int], None]


class Built(NamedTuple):
    manifest: Manifest
    files: dict[str, bytes]


def build(recipe: Recipe, workers: int, progress: Progress) -> Built:
    toolchains = {target: _toolchain(target) for target in recipe.targets}  # names a missing extra at once
    found: dict[tuple[str, str], dict[tuple[str, str], Variant]] = {}
    with tempfile.TemporaryDirectory(prefix="terrazzo-") as scratch, opened_project(recipe) as project:
        files, sources = python_files(project), project.sources()
        with imported_draft(files, Path(scratch)) as package:
            draft = Draft(package, project.slicer.modules(), Path(scratch))
            jobs = _jobs(project, sources, toolchains)
            for job, outcome, was_cached in run_jobs(project, draft, jobs, workers):
                files |= outcome.files
                for kernel, variant in outcome.variants:
                    _merge(found.setdefault((kernel, job.target), {}), variant)
                progress(job, was_cached, len(jobs))
        if unbuilt := project.own_kernels().keys() - {kernel for kernel, _ in found}:
            raise ValueError(
                f"no test calls {min(unbuilt)}, so it has no variant; add a test, or list it in [variants]"
            )
        builds = [
            _build_of(
                kernel, target, project.slicer.programs[kernel], variants.values(), toolchains[target], files
            )
            for (kernel, target), variants in sorted(found.items())
        ]
        flavours, name = [each for target in recipe.targets for each in TARGETS[target]], recipe.python_name
        for system in {each.platform for each in flavours}:
            files[f"{PACKAGE}/lib/{system.name}/lib{name}.{system.suffix}"] = draft.linker.library(
                name, system
            )
    files[f"{PACKAGE}/include/{name}.h"] = header(name, builds)
    manifest: Manifest = {
        "format": manifests.FORMAT,
        "format_version": manifests.FORMAT_VERSION,
        "name": recipe.name,
        "version": recipe.version,
        "license": recipe.license,
        "recipe": recipe.as_table(),
        "sources": sources,
        "flavours": [
            {
                "name": each.name,
                "target": each.target,
                "platform": each.platform.name,
                "features": list(each.features),
                "caps": each.caps(),
                "facts": each.facts(),
            }
            for each in flavours
        ],
        "builds": builds,
        "history": [],
        "rollbacks": [],
        "files": {},
    }
    return Built(manifest, files)


def _toolchain(target: str) -> dict[str, str]:
    versions = {
        "terrazzo": terrazzo_version(),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "llvmlite": llvmlite.__version__,
        "llvm": ".".join(map(str, llvm.llvm_version_info)),
        "ziglang": linker_version(),
    }
    tools = toolchain_key(CHIPS[target]).split(", ") if target in CHIPS else []
    return versions | {name: version for name, _, version in (each.rpartition(" ") for each in tools)}


def _jobs(project: Project, sources: dict[str, str], toolchains: dict[str, dict[str, str]]) -> list[Job]:
    """A case's targets are neighbours, so that a mistake in it shows early."""
    kernels = Dependencies(tuple(project.own_kernels().values())).fingerprint
    own = sources, kernels, project.exports
    cases: dict[str | int, object] = dict.fromkeys(project.tests, own)
    cases |= dict.fromkeys(range(len(project.declared)), (own, project.recipe.variants))
    cases |= dict.fromkeys(project.library_cases)
    return [
        Job(
            target,
            case,
            cache.key_of(
                target,
                case,
                inputs,
                tools,
                [each.verification for each in TARGETS[target]],
                cache.package_key(),
            ),
        )
        for case, inputs in cases.items()
        for target, tools in toolchains.items()
    ]


def _merge(variants: dict[tuple[str, str], Variant], new: Variant) -> None:
    known = variants.setdefault((new["flavour"], new["arguments"]), new)
    if files_of(known) != files_of(new):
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
    convention: dict[str, Any] = {
        "abi": manifests.ABI_VERSION,
        "parameters": parameters_of(function),
    }
    if kernel in ("pack", "unpack") or any("Packing(" in each["arguments"] for each in variants):
        modules = (decoders, packing, shuffling)  # those that say how packed weights lie
        convention["packing"] = sha256(b"".join(Path(str(each.__file__)).read_bytes() for each in modules))
    contents = [
        (each["flavour"], each["arguments"], [b["sha256"] for b in each["binaries"]]) for each in variants
    ]
    is_own = function.python.__module__.partition(".")[0] != "terrazzo"
    prefix = f"{PACKAGE}/_python/{slice_name('' if is_own else 'terrazzo.ops')}"
    return {
        "kernel": kernel,
        "target": target,
        "hash": sha256(canonical(contents)),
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


def _kind_name(p: Any) -> str:  # TEMPORARY
    return "constant" if p.is_constant else p.kind.__name__.lower() if p.kind else "any"
