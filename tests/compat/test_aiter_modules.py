"""`install()`, the answers to questions about tuning, and the count of a program's calls."""

import importlib
import sys
import zipfile
from importlib.util import find_spec
from types import ModuleType
from unittest.mock import patch

import pytest
import torch

from terrazzo.compat import aiter, aiter_calls
from terrazzo.compat.aiter_calls import ABSENT, BLOCKED, KERNEL_PART, QUERY, REFUSED, SERVED, UNBOUND


@pytest.fixture
def modules():
    yield sys.modules
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]


def test_imports_give_the_adapters(modules, tmp_path, monkeypatch):
    (tmp_path / "aiter").mkdir()
    for name in ("__init__", "mega_mhc"):
        (tmp_path / f"aiter/{name}.py").write_text("raise SystemExit('the installed one was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    aiter.install()
    aiter.install()
    names = {}
    exec(
        "import aiter.ops.triton.gemm.basic.gemm_a8w8 as basic\n"
        "from aiter import QuantType, dtypes, fused_moe as module, gemm_a8w8\n"
        "from aiter.fused_moe import fused_moe\n"
        "from aiter.ops.triton.moe_routing.routing import routing\n"
        "from aiter.ops.triton.fused_fp8_quant import fused_rms_fp8_group_quant\n"
        "from aiter.ops.triton.utils.types import e4m3_dtype\n"
        "from aiter.utility.dtypes import d_dtypes\n",
        names,
    )
    for name in ("QuantType", "dtypes", "gemm_a8w8", "fused_moe", "routing", "fused_rms_fp8_group_quant"):
        assert names[name] is getattr(aiter, name)
    assert names["basic"].gemm_a8w8 is aiter.triton_gemm_a8w8 and names["module"].fused_moe is aiter.fused_moe
    assert names["d_dtypes"]["bf16"] is torch.bfloat16 and modules["aiter"] is aiter.package()
    assert (
        find_spec("aiter") and find_spec("aiter.ops.triton.pa_mqa_logits") and not find_spec("aiter.mega_mhc")
    )
    assert names["e4m3_dtype"] is aiter.dtypes.fp8
    with pytest.raises(ValueError, match=r"^kv_cache_layout is 'DHN'"):  # the operator reaches the adapter
        x = torch.ones(1)
        torch.ops.aiter.paged_attention_v1(x, x, x, x, x, 1.0, x, None, x, 1, None, "auto", "DHN", 0.0, x, x)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("aiter.mega_mhc")


@pytest.mark.parametrize("name", ["aiter", "aiter.jit.core"])
def test_another_aiter_is_not_replaced(modules, name):
    other = modules[name] = ModuleType(name)
    with pytest.raises(RuntimeError, match=f"^{name} is already imported.*call install"):
        aiter.install()
    assert modules[name] is other and "aiter.mla" not in modules


def test_nothing_is_tuned():
    assert aiter.get_gemm_config("GEMM-A16W16", 1, 64, 64) == ({}, False)
    assert aiter.get_GEMM_config(1, 2, 3) is aiter.get_mxscale_bpreshuffle_config(1, 2, 3, "1x32") is None
    assert aiter.lookup_mxscale_bmm_config(1, 2, 3, 4) is aiter.hipb_create_extension() is None
    assert (aiter.get_gfx(), aiter.get_recommended_splits(4, 1)) == ("gfx950", 1) and aiter.get_cu_num() > 0
    assert aiter.get_meta_param(3, 2, 99, 16, 1, torch.bfloat16)[1].tolist() == [0, 3, 6]
    assert [aiter.get_padded_M(M) for M in (1, 3, 4, 32767, 70000, 200000)] == [1, 4, 4, 32768, 32768, 131072]
    assert aiter.supports_dsv4_i384_fhmoe(8) and aiter.make_kernel_repr("decode", ["BLOCK"])(None) == "decode"
    assert aiter.get_inter_dim((8, 512, 64), (8, 128, 128)) == (8, 128, 256)
    assert aiter.quant_remap[aiter.QuantType.per_128x128] is aiter.QuantType.per_1x128
    with pytest.raises(ValueError, match=r"^reduce_indptr is"):
        aiter.mla_reduce_v1(None, None, torch.tensor([0, 2]), None, None, 1, 0, None)


_PROGRAM = """
import aiter as amd
try:
    from aiter.nowhere import shuffle_weight
except ImportError:
    from aiter.ops.shuffle import shuffle_weight
def late():
    global tgemm
    from aiter.tuned_gemm import tgemm
def run(x, w, rest, rms_norm):
    from aiter import gemm_a4w4, nothing
    from aiter.ops.flydsl.kernels import buffer_ops
    shuffle_weight(w)
    tgemm.mm(*rest)
    amd.rms_norm(x, w, 1e-6, use_model_sensitive_rmsnorm=x)
    amd.rms_norm(x, w, 1e-6, 1)
    amd.rms_norm(x, w)
    gemm_a4w4(x, w, x, w)
    nothing()
    buffer_ops.buffer_load(x)
    amd.get_GEMM_config(1, 2, 3)
def shadowed(shuffle_weight):
    shuffle_weight(), gemm_a4w4()
def gemm_a4w4(): ...
def another_library(w):
    from flashinfer import shuffle_weight
    shuffle_weight()
raise SystemExit("it was run")
"""


def test_calls_are_counted(tmp_path, capsys):
    verdicts = [call.verdict for call in aiter_calls.calls_in(_PROGRAM, "engine.py")]
    assert verdicts == [SERVED] * 3 + [REFUSED, UNBOUND, BLOCKED, ABSENT, KERNEL_PART, QUERY]
    with zipfile.ZipFile(tmp_path / "engine.whl", "w") as wheel:
        wheel.writestr("engine/run.py", _PROGRAM)
    with patch.object(sys, "argv", ["", str(tmp_path / "engine.whl"), "--list"]):
        aiter_calls.main()
    printed = capsys.readouterr().out
    assert "4 of 8 calls" in printed and "engine/run.py:19: aiter.nothing is missing" in printed
    with patch.object(sys, "argv", ["", __file__]), pytest.raises(SystemExit, match="2"):
        aiter_calls.main()
