import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import tiers
from gpu_builds import with_tools
from rich.console import Console
from tiers import slow
from typer.testing import CliRunner

import terrazzo as tz
from terrazzo.bench import gpus
from terrazzo.bench.counts import other_gemms
from terrazzo.bench.gpus import Figures, judge
from terrazzo.bench.report import Report
from terrazzo.cli import app
from terrazzo.host.tensors import numpy_dtype
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.assembly import CLASSES, InstructionMix
from terrazzo.targets.registry import CHIPS

LOOP = InstructionMix("AMD", dict.fromkeys(CLASSES, 3), {}, 1)
OWN = Figures("gfx950", "terrazzo", "a tile", Resources(128, 0, 40, 0, 0, 0), 1024, LOOP, 10.0, 0.5, 2.0, 0)
PEER = replace(OWN, contender="triton", operator_seconds=None, bank_conflict_cycles=None)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments], catch_exceptions=False)


@slow
def test_one_chip_beside_triton(monkeypatch):
    pytest.importorskip("triton")
    with_tools("gfx950")
    monkeypatch.setattr(gpus, "STAGES", (2,))
    report = json.loads(bench("--gpus", "gfx950", "--op", "fp8_gemm", "--json").stdout)
    assert report["static"] and [one["contender"] for one in report["figures"]] == ["terrazzo", "triton"]
    for one in report["figures"]:
        loop = one["main_loop"]
        assert all("16x16x128" in opcode for opcode in loop["opcodes"] if "mfma" in opcode)
        assert one["per_matrix_instruction"] == sum(loop["classes"].values()) / loop["classes"]["matrix"]
    assert len(report["goals"]) == 5 and all(goal["met"] is not None for goal in report["goals"])


@tiers.slow
@pytest.mark.parametrize("kind", other_gemms.KINDS, ids="-".join)
def test_tritons_other_gemms_compute_their_products(kind):
    pytest.importorskip("triton")
    pytest.importorskip("amd_assembly")
    rng, (m, n, k) = np.random.default_rng(0), (48, 128, 256)
    x_dtype, w_dtype, has_scales, _ = other_gemms.KINDS[kind]
    x, w = (rng.integers(-8, 8, (rows, k)) for rows in (m, n))
    scales = np.exp2(rng.uniform(-3, 3, (n, 2))).astype(np.float32) if has_scales else None
    codes = w[:, ::2] & 15 | w[:, 1::2] << 4 if has_scales else w
    out = np.zeros((m, n), ml_dtypes.bfloat16)
    operands = x.astype(numpy_dtype(x_dtype)), codes.astype(numpy_dtype(w_dtype)), scales
    other_gemms.compile_triton(CHIPS["gfx1100"], kind, 32, 4).emulate((2, 1), (*operands, out, m, n, k))
    expected = x @ (w * scales.repeat(128, 1) if has_scales else w).T
    np.testing.assert_allclose(out.astype(float), expected, rtol=1e-2, atol=1e-2)


@tiers.slow
def test_other_gemms_are_counted():
    report = json.loads(bench("--gpus", "gfx1100", "--op", "other_gemms", "--peers", "none", "--json").stdout)
    counts = report["other_gemms"]
    assert len(counts) == 3 and all(
        each["per_matrix_instruction"] > 1 and not each["spills"] for each in counts
    )


def test_bank_conflicts_would_be_seen(monkeypatch):
    monkeypatch.setattr(Banks, "conflicts", lambda self, *access: 1)
    target = CHIPS["gfx950"]
    assert gpus._bank_conflict_cycles(target, gpus.chosen_config(target), tz.float8_e4m3fn) > 0


@pytest.mark.parametrize(
    ("chip", "descriptors"),
    [("gfx942", False), ("gfx1250", True), pytest.param("gfx1100", False, marks=tiers.slow)],
)
def test_the_triton_kernel_computes_the_same_product(chip, descriptors):
    pytest.importorskip("triton")
    pytest.importorskip("amd_assembly")
    rng, (m, n, k) = np.random.default_rng(0), (48, 256, 384)
    fp8 = ml_dtypes.float8_e4m3fnuz if chip == "gfx942" else ml_dtypes.float8_e4m3fn
    x, w = (rng.standard_normal((rows, k)).astype(fp8) for rows in (m, n))
    x_scale, w_scale = (np.exp2(rng.uniform(-3, 3, (rows, 3))).astype(np.float32) for rows in (m, 2))
    out = np.zeros((m, n), ml_dtypes.bfloat16)
    binary = gpus.compile_triton(CHIPS[chip], gpus.TritonConfig(4, 2, 32, descriptors))
    binary.emulate((2, 2), (x, w, x_scale, w_scale, out, m, n, k, 3))
    scaled_w = w.astype(np.float64) * w_scale.repeat(128, 0).repeat(128, 1)
    expected = (x.astype(np.float64) * x_scale.repeat(128, 1)) @ scaled_w.T
    errors = np.linalg.norm(out.astype(np.float64) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 4e-3


@pytest.mark.parametrize(
    ("own", "peer", "verdicts"),
    [
        (OWN, PEER, [True] * 5),
        (OWN, None, [True, True, None, True, None]),
        (replace(OWN, resources=Resources(128, 0, 40, 0, 1, 0)), PEER, [False, True, True, True, True]),
        (replace(OWN, bank_conflict_cycles=4, kernel_seconds=0.6), PEER, [True, False, True, True, False]),
        (replace(OWN, per_matrix_instruction=10.5), PEER, [True, True, False, True, True]),
        (replace(OWN, per_matrix_instruction=11.5), PEER, [True, True, False, False, True]),
    ],
)
def test_goals(own, peer, verdicts):
    assert [goal.met for goal in judge(own, peer)] == verdicts


def test_the_tables_say_that_they_are_static():
    console = Console(width=120)
    with console.capture() as captured:
        console.print(Report(list(judge(OWN, PEER)), sections=gpus.describe([OWN, PEER], {}, [])).render())
    landmarks = ["Nothing here ran on a GPU", "a tile", "Main loop", "Seconds to compile", "against 11.00"]
    assert sorted(landmarks, key=captured.get().index) == landmarks


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", "gfx950,avx2"], "an item of --gpus is 'avx2'"),
        (["--gpus", "all", "--peers", "torch"], "it should be triton or none"),
        (["--gpus", "all", "-m", "4"], "one fixed problem"),
        (["--gpus", "all", "--op", "linear"], "it should list some of fp8_gemm, matmul"),
    ],
)
def test_bad_options_are_named(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 2 and message in result.stderr
