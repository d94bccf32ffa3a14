"""A release's bundle can be verified, rolled back and built over, and its C callers still work.

It was built at versions 1, 2 and 3, whose kernel adds the version, and then 3 was rolled back.
"""

import json
import shutil

import kernels
import pytest
import torch
from bundle_support import edit, terrazzo
from release import artifacts

from terrazzo.bundle.builder.targets import HOST_PLATFORM

TARGET = artifacts.BUNDLE_TARGETS.get(HOST_PLATFORM)
PACKAGE, LIBRARIES = "build/torch-universal", f"build/torch-universal/lib/{HOST_PLATFORM}"

pytestmark = pytest.mark.skipif(TARGET is None, reason="the stored bundle is for Linux")


@pytest.fixture
def bundle(stored, tmp_path):
    return shutil.copytree(stored / "bundle", tmp_path / "bundle")


@pytest.fixture(scope="module")
def rebuilt(stored, tmp_path_factory):
    """Version 4, built by today's code over the release's bundle."""
    folder = tmp_path_factory.mktemp("rebuilt")
    shutil.copytree(stored / "bundle", folder / "bundle")
    project = artifacts.write_project(folder / "project", 4)
    terrazzo("build", project, "--targets", TARGET, "-o", folder / "bundle")
    return folder / "bundle"


def running_version(bundle):
    terrazzo("verify", bundle)
    x = torch.tensor([[1.0, -2.0, 4.0], [-8.0, 0.5, 3.0]])
    (version,) = (kernels.get_local_kernel(bundle).affine(x, 0.5, 10, True) - (10 - 0.5 * x)).unique()
    return version.item()


def roll_back(bundle, *options):
    return terrazzo("rollback", bundle, "affine_rows", "--target", TARGET, *options)


def manifest_of(bundle):
    return json.loads((bundle / "build/manifest.json").read_text())


def test_verify_passes_it_and_finds_damage(bundle):
    assert running_version(bundle) == 2
    edit(bundle / PACKAGE / "include/kept.h", "double factor", "float factor")
    assert "changed: build/torch-universal/include/kept.h" in terrazzo("verify", bundle, status=1).stdout


def test_rollback_follows_its_history(bundle):
    roll_back(bundle)
    assert running_version(bundle) == 1  # not 3, which was withdrawn
    (first, *_) = (each for each in manifest_of(bundle)["rollbacks"] if each["target"] == TARGET)
    assert first["reason"] == "too slow"
    roll_back(bundle, "--to", first["withdrawn"])
    assert running_version(bundle) == 3


def test_a_new_build_inherits_its_history_and_runs_its_binaries(stored, rebuilt, tmp_path):
    bundle = shutil.copytree(rebuilt, tmp_path / "bundle")
    assert running_version(bundle) == 4
    assert manifest_of(bundle)["rollbacks"] == manifest_of(stored / "bundle")["rollbacks"]
    assert f"affine_rows for {TARGET}: changed" in terrazzo("diff", stored / "bundle", bundle).stdout
    for version in (2, 1):
        roll_back(bundle)
        assert running_version(bundle) == version


def test_the_library_keeps_its_symbols(stored, rebuilt):
    old, new = (
        artifacts.exported_symbols(each / LIBRARIES / "libkept.so") for each in (stored / "bundle", rebuilt)
    )
    assert "kept_call" in old and old <= new


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_a_c_caller_works_with_either_header(stored, rebuilt, tmp_path):
    """With the release's header, it stands for a program that was compiled then."""
    old, new = (
        artifacts.run_c_caller(each / PACKAGE / "include", rebuilt / LIBRARIES, tmp_path / "caller")
        for each in (stored / "bundle", rebuilt)
    )
    assert old == new
    assert new[-3].endswith(" 0") and new[-2].endswith(" 1")  # TERRAZZO_OK, TERRAZZO_BAD_VALUE
    assert new[-1] == "13.5 15 12.5 16"
