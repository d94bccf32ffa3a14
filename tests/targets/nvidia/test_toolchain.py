"""Which ptxas is chosen, on a machine that the test lays out with scripts in its place."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from terrazzo.targets.gpu import tools
from terrazzo.targets.nvidia import toolchain
from terrazzo.targets.nvidia.sm_90 import SM_90

WHEEL, OLD_WHEEL = "site/nvidia/cu13/bin/ptxas", "site/nvidia/cuda_nvcc/bin/ptxas"
TRITON = "site/triton/backends/nvidia/bin/ptxas"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Empty the machine, and return a function that adds a ptxas, as a package's file or not."""

    def distribution(package):
        if not (folder := tmp_path / "site" / f"{package}.dist-info").exists():
            raise metadata.PackageNotFoundError(package)
        return metadata.PathDistribution(folder)

    def add(place, version, package=None):
        (path := tmp_path / place).parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version[:4]}, V{version}'\n")
        path.chmod(0o755)
        if package:
            (folder := tmp_path / "site" / f"{package}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {package}\nVersion: 99\n")
            (folder / "RECORD").write_text(f"{place.removeprefix('site/')},,\n")
        tools.installed_tool.cache_clear()
        return path

    monkeypatch.setattr(metadata, "distribution", distribution)
    monkeypatch.setattr(toolchain, "_DEFAULT_TOOLKIT", str(tmp_path / "default"))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TERRAZZO_PTXAS", raising=False)
    tools.installed_tool.cache_clear()
    yield add
    tools.installed_tool.cache_clear()


def test_each_place_is_preferred_to_those_before_it(install, monkeypatch):
    with pytest.raises(ImportError, match=r'no usable ptxas .* pip install "\.\[cuda\]"'):
        SM_90.backend.toolchain()
    for place, version, package in [
        (TRITON, "12.8.93", "triton"),
        ("default/bin/ptxas", "13.1.1", None),
        ("path/ptxas", "12.4.2", None),
        ("home/bin/ptxas", "13.0.88", None),
        (WHEEL, "13.5.37", "nvidia-cuda-nvcc"),
    ]:
        assert install(place, version, package) == toolchain.find_ptxas().path
        assert SM_90.backend.toolchain().endswith(f", nvidia-cuda-nvcc {version}")
    monkeypatch.setenv("TERRAZZO_PTXAS", str(install("mine/ptxas", "12.9.86")))
    assert SM_90.backend.toolchain().endswith(", nvidia-cuda-nvcc 12.9.86")


def test_the_wheel_for_cuda_12_is_not_taken_for_the_one_beside_it(install):
    install(OLD_WHEEL, "12.9.86", "nvidia-cuda-nvcc-cu12")
    wanted = install(WHEEL, "13.0.88", "nvidia-cuda-nvcc")
    assert toolchain.find_ptxas() == (wanted, (13, 0, 88))


def test_an_old_ptxas_is_passed_over_unless_it_was_asked_for(install, monkeypatch, caplog):
    old, new = install("path/ptxas", "12.0.140"), install(TRITON, "12.8.93", "triton")
    assert toolchain.find_ptxas().path == new
    assert f"{old} is ptxas 12.0.140; it should be 12.4 or later" in caplog.text
    for chosen, reason in ((old, "it should be 12.4"), (old.with_name("absent"), "cannot run")):
        monkeypatch.setenv("TERRAZZO_PTXAS", str(chosen))
        with pytest.raises(ImportError, match=f"TERRAZZO_PTXAS names no usable ptxas: .*{reason}"):
            toolchain.find_ptxas()


BARE_MACHINE = """\
import sys
from importlib import metadata

absent = "platformdirs ziglang elftools msgpack rapidfuzz backports rocm".split()
sys.modules.update(dict.fromkeys(absent))
find = metadata.Distribution.from_name

def from_name(name):
    if name in ("terrazzo", "nvidia-cuda-nvcc", *absent):
        raise metadata.PackageNotFoundError(name)
    return find(name)

metadata.Distribution.from_name = from_name

import numpy as np
import terrazzo as tz
from terrazzo.cli import main
from terrazzo.host.provider import target_named
from terrazzo.runtime.devices import HostDevice, use_device

class Assembler(HostDevice):
    def run(self, launch):
        print(launch.kernel.binary.code[1:4].decode())

with use_device(Assembler(target_named("sm_90"))):
    tz.ops.silu_mul(*np.ones((2, 1, 8), np.float32))
main(["info", "--json"])
"""


def test_a_source_tree_builds_for_sm_90_without_the_packages_that_gpu_machines_lack(tmp_path):
    pytest.importorskip("triton")
    root = Path(__file__).parents[3]
    environment = os.environ | {"PYTHONPATH": str(root / "src"), "XDG_CACHE_HOME": str(tmp_path)}
    environment |= {"TERRAZZO_CACHE": ""}
    output = subprocess.check_output([sys.executable, "-c", BARE_MACHINE], env=environment, text=True)
    magic, facts = output.split("\n", 1)
    facts = json.loads(facts)
    assert magic == "ELF" and facts["cache"]["folder"] == str(tmp_path / "terrazzo")
    assert facts["toolchains"]["sm_90"] and not facts["toolchains"]["gfx950"]
    assert facts["version"] == tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
