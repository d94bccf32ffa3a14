"""The cases that the adapters' bundle is built from, on the JIT: natively, emulated, and on a GPU."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiers import slow

import terrazzo as tz
from terrazzo.compat import aiter

PROJECT = Path(__file__).parents[2] / "examples/aiter_bundle"
CASES = {name[5:]: each for name, each in runpy.run_path(PROJECT / "cases.py").items() if name[:5] == "test_"}
QUICK = {
    "norms",
    "activations",
    "quantisers",
    "rope",
    "cache_writes",
    "varlen_attention",
    "indexer",
    "routers",
}
QUICK |= {"triton_routers", "other_norms"}
EMULATED = ["varlen_attention", "attention_on_interleaved_caches", "cache_writes"]
EMULATED += ["context_parallelism", "sparse_decode", "static_moe"]


@pytest.mark.parametrize("name", [pytest.param(each, marks=[slow] * (each not in QUICK)) for each in CASES])
def test_natively(name):
    torch.manual_seed(0)
    CASES[name](aiter)


@slow
@pytest.mark.parametrize("chip", ["gfx950", "sm_90"])
@pytest.mark.parametrize("name", EMULATED)
def test_emulated(name, chip):
    torch.manual_seed(0)
    with tz.emulate(chip):
        CASES[name](aiter)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    torch.manual_seed(0)
    with torch.device("cuda"):
        CASES[name](aiter)
    tz.synchronize()


_ENGINE = """
import json, runpy, sys
from pathlib import Path
from types import SimpleNamespace
sys.modules.update(dict.fromkeys(["llvmlite", "terrazzo"]))
import kernels, torch
kernels.get_local_kernel(Path(sys.argv[1])).install()
import aiter
from aiter.ops.triton.unified_attention import unified_attention
cases = {name: each for name, each in runpy.run_path(sys.argv[2]).items() if name.startswith("test_")}
for case in cases.values():
    torch.manual_seed(0)
    case(SimpleNamespace(package=lambda: aiter))
try:
    aiter.rms_norm([1.0], None, 1e-5)
except TypeError as error:
    print(json.dumps([len(cases), str(error)]))
"""


@slow
def test_the_bundle_needs_no_compiler(tmp_path):
    build = [sys.executable, "-m", "terrazzo", "build", PROJECT, "-o", tmp_path / "bundle"]
    subprocess.run(build, check=True)
    engine = [sys.executable, "-c", _ENGINE, tmp_path / "bundle", PROJECT / "cases.py"]
    printed = subprocess.run(engine, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(printed) == [len(CASES), "input is a list; it should be a PyTorch tensor"]
