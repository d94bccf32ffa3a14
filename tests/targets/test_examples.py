"""The kernels of examples/kernels/ on every target. Each checks itself against NumPy, on ragged sizes."""

import runpy
from pathlib import Path

import pytest
import tiers
from gpu_builds import with_tools
from gpu_support import WAYS, running, watched

import terrazzo as tz

FILES = sorted((Path(__file__).parents[2] / "examples/kernels").glob("*.py"))
each_example = pytest.mark.parametrize("example", FILES, ids=lambda path: path.stem)


@pytest.fixture
def check(example, capsys):
    def run():
        runpy.run_path(str(example))
        assert capsys.readouterr().out  # its last statement, after its assertions

    return run


@pytest.mark.parametrize(
    "example", [path for path in FILES if path.stem != "flash_attention"], ids=lambda path: path.stem
)
def test_on_this_cpu(check):
    """Flash attention takes seconds to compile, and is left to the slow tests."""
    check()


@tiers.slow
@each_example
def test_on_each_cpu_path(check, cpu_path):
    check()


@tiers.slow
@each_example
@pytest.mark.parametrize("way", WAYS)
def test_on_each_gpu(check, way):
    with running(way):
        check()


@tiers.slow
@each_example
def test_what_is_launched_compiles_for_sm_90(check):
    binaries = []
    with tz.simulate(with_tools("sm_90").name) as device, watched(device, binaries.append):
        check()
    assert binaries and all(binary.code.startswith(b"\x7fELF") for binary in binaries)
