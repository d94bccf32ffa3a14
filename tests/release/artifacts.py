"""The inputs from which a release's artifacts are made, and the ways of using them that tests repeat."""

import json
import re
import subprocess
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from elftools.elf.elffile import ELFFile
from tiers import slow

import terrazzo as tz

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
TOKENS = torch.tensor([[3, 14, 15, 9, 2, 6]])
BUNDLE_TARGETS = {"linux-x86_64": "generic", "linux-aarch64": "neon"}

_RECIPE = """\
[bundle]
name = "kept"
version = {version}
source = "kept_kernels.py"
tests = "kept_cases.py"
"""
_KERNELS = """\
import torch
import terrazzo as tz

__all__ = ["affine"]

@tz.kernel
def affine_rows(x: tz.Tensor, bias: tz.Tensor | None, factor: float, shift: int, negate: bool,
                out: tz.Tensor, block: tz.Const[int]):
    row, columns = tz.program_id(0), tz.span(0, block)
    out[row, columns] = x[row, columns] * (-factor if negate else factor) + (shift + {version})

def affine(x, factor, shift, negate):
    out = torch.empty_like(x)
    affine_rows[len(x)](x, None, factor, shift, negate, out, block=4)
    return out
"""
_CASES = """\
import torch

def test_affine(bundle):
    assert bundle.affine(torch.ones(2, 3), 2.0, 1, False).eq(3 + {version}).all()
"""


def stored_names(part, quick=None):
    """Test parameters: each release and each name in that part. Given `quick`, other names are slow."""
    found = []
    for release in RELEASES:
        with tarfile.open(release / "stored.tar.xz") as archive:
            names = [each.stem for each in map(Path, archive.getnames()) if each.match(f"{part}/*.npy")]
        for name in names:
            marks = () if quick is None or name in quick else slow
            found.append(pytest.param(release, name, id=f"{release.name}-{name}", marks=marks))
    return found


def unpack(release, folder):
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def probed_weights(model):
    """Each quantised matrix times a seeded vector, which shows any misread code or scale in a few numbers."""
    products = {}
    for name, module in model.named_modules():
        for attribute in ("weight", "w1", "w2"):
            if isinstance(weight := getattr(module, attribute, None), tz.QuantizedTensor):
                probe = np.random.default_rng(0).standard_normal(weight.shape[-1])
                products[f"{name}.{attribute}"] = (weight.dequantize().numpy() @ probe).astype(np.float32)
    return products


def write_project(folder, version):
    """Its kernel has every kind of parameter, and adds `version`, which tells one build from another."""
    folder.mkdir(exist_ok=True)
    for name, text in {"build.toml": _RECIPE, "kept_kernels.py": _KERNELS, "kept_cases.py": _CASES}.items():
        (folder / name).write_text(text.format(version=version))
    return folder


def exported_symbols(library):
    with library.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF"}


def run_c_caller(include, libraries, program):
    """Compile caller.c against the header in `include`, and run it with the library in `libraries`."""
    flags = ["-Wall", "-Werror", f"-I{include}", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lkept"]
    subprocess.run(["cc", Path(__file__).with_name("caller.c"), *flags, "-o", program], check=True)
    return subprocess.run(program, check=True, capture_output=True, text=True, env={}).stdout.splitlines()


def c_functions(header):
    """The C types of each kernel's function, with the names under which it passes them on."""
    functions = re.findall(r"_run_(\w+)\((.*?)\) \{(.*?)\n\}", header, re.DOTALL)
    return {
        kernel: [
            f"{re.sub(r'[A-Za-z0-9_]+$', '', declared).strip()} {name}"
            for declared, name in zip(listed.split(",")[1:], re.findall(r'\{"(.*?)"', body), strict=True)
        ]
        for kernel, listed, body in functions
    }


def variants(bundle):
    builds = json.loads((bundle / "build/manifest.json").read_text())["builds"]
    return {build["kernel"]: [each["arguments"] for each in build["variants"]] for build in builds}


def library_header():
    """The header of a bundle of every operator, written without compiling any."""
    from terrazzo.bundle.builder.build import parameters_of
    from terrazzo.bundle.builder.native import header
    from terrazzo.bundle.builder.project import opened_project
    from terrazzo.bundle.builder.recipe import read_recipe

    with opened_project(read_recipe(None, "all")) as project:
        builds = [
            {
                "kernel": kernel,
                "variants": [{"arguments": "grid[0]=int" if program.kind == "kernel" else ""}],
                "convention": {"parameters": parameters_of(program)},
            }
            for kernel, program in project.slicer.programs.items()
        ]
    return header("terrazzo_ops", builds).decode()


@tz.kernel
def write_mark(out: tz.Tensor, mark: tz.Const[int]):
    out[0] = mark


def tune(right):
    """The mark that the chosen candidate writes, and the tunings. A search can choose only `right`."""
    expected, out = np.full(1, right, np.float32), np.zeros(1, np.float32)
    tuned = tz.autotune({"mark": [1, 2, 3]}, reference=lambda: expected, progress=False)(write_mark)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of the wrong candidates
        tuned[1](out)
    return int(out[0]), tuned.tunings
