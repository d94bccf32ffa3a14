import json
from pathlib import Path

import numpy as np
import pytest
import tiers
from amd_assembly import assemble
from typer.testing import CliRunner
from verify.amd.aiter.support import checkout

from terrazzo.bench.estimates import fit, table
from terrazzo.cli import app

# It takes K from where AITER's FP8 GEMMs have it, and loops over that.
GEMM = """
    s_load_dword s20, s[0:1], 0x80
    s_waitcnt lgkmcnt(0)
top:
    v_mfma_f32_32x32x8_f16 v[16:31], v[2:3], v[4:5], v[16:31]
    s_sub_u32 s20, s20, 1
    s_cmp_gt_i32 s20, 0
    s_cbranch_scc1 top
"""
BINARY = "fp8gemm_blockscale/gemm_32x128.co"
TIMINGS = Path(__file__).parents[3] / "shared/vectors/timings/aiter_gemm.csv"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("aiter")
    (tmp_path / BINARY).parent.mkdir()
    (tmp_path / BINARY).write_bytes(assemble(GEMM, "gfx942", directives={"kernarg_size": 256}))
    return tmp_path


def bench(folder, text):
    (folder / "rows.csv").write_bytes(text.encode())
    options = ["--estimates", str(folder / "rows.csv"), "--binaries", str(folder)]
    return CliRunner().invoke(app, ["bench", *options, "--json"], catch_exceptions=False)


def estimated(folder, text):
    return [row["estimated_us"] for row in json.loads(bench(folder, text).stdout)["rows"]]


def test_rows_keep_their_order_and_ignore_measurements(folder):
    rows = [f"{BINARY},32,128,{k}" for k in (8192, 2048, 4096)]
    times = estimated(folder, "\n".join(["binary_path,M,N,K", *rows]))
    assert times[0] - times[2] == pytest.approx(2 * (times[2] - times[1]), rel=0.01) and times[0] > times[1]
    saved = "\r\n".join(["\ufeffbinary_path,M,N,K,measured_us", *(f"{row},7.5" for row in rows), ",,,,"])
    assert estimated(folder, saved) == times


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("binary_path;M;N;K", "no column binary_path"),
        (f"binary_path,M,N,K,k\n{BINARY},1,1,1,2", "two columns are named K"),
        (f"binary_path,M,N,K\n{BINARY},1,x,1", "line 2: N is 'x'"),
        (f"binary_path,M,N,K\n{BINARY},1,1", "3 cells"),
        (f"binary_path,M,N,K\n{BINARY},0,1,1", "line 2: M is 0"),
        ("binary_path,M,N,K\nfmoe/a_1x1.co,1,1,1", "no GEMM of the families"),
        ("binary_path,M,N,K\nf4gemm/a_1x1.co,1,1,1", "--binaries should be"),
    ],
)
def test_bad_tables_are_refused(folder, text, message):
    result = bench(folder, text)
    assert result.exit_code == 2 and message in result.stderr


def test_ignored_columns_are_named(folder, caplog):
    assert estimated(folder, f"binary_path,M,N,K,splitK,\n{BINARY},32,128,128,8,")
    assert "ignoring the columns ['splitK']" in caplog.text


def test_the_fit_reports_no_validation_without_other_rows(folder, monkeypatch, capsys):
    (folder / "one.csv").write_text(f"binary_path,M,N,K,measured_us\n{BINARY},32,128,16,3")
    monkeypatch.setattr("sys.argv", ["fit", str(folder / "one.csv"), "--binaries", str(folder)])
    fit.main()
    printed = capsys.readouterr().out
    assert "launch_ns = " in printed and printed.count("left out: no rows would remain") == 2


@tiers.slow
def test_the_fit_finds_a_slower_launch_and_a_fold_never_sees_its_own_times(folder):
    rows = [table.Row(0, None, None, BINARY, None, 32, 128, k, 0, False, "") for k in range(16, 1024, 64)]
    profiles = [table.profile_row(row, folder) for row in rows]
    measured = np.array([each.microseconds(fit.PRIOR) + 1 for each in profiles])
    held_out = fit.Measurements(rows, profiles, measured).left_out(lambda row: row.K // 64 % 2)
    np.testing.assert_allclose(held_out, measured, rtol=0.06)
    measured[::2] *= 2
    again = fit.Measurements(rows, profiles, measured).left_out(lambda row: row.K // 64 % 2)
    np.testing.assert_array_equal(again[::2], held_out[::2])


@tiers.slow
def test_estimates_are_near_amds_measurements():
    if not TIMINGS.exists():
        pytest.skip("needs ../shared/vectors")
    rows, measured = (each[::40] for each in table.read_table(TIMINGS))
    profiles = dict(table.profile_rows(rows, checkout(), lambda line: None))
    median, worst = table.errors_of([profiles[at].microseconds() for at in range(len(rows))], measured)
    assert median < 0.1 and worst < 0.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--op", "softmax"], "--op has 'softmax'"),
        (["-m", "99999"], "the limit is 16384"),
        (["--shape", "1x1"], "leave out --shape"),
        (["--op", "moe", "-m", "1"], "has none of AITER's binaries for moe on gfx942"),
        (["--aiter", "nowhere"], "it should be a checkout of AITER"),
    ],
)
def test_a_comparison_with_aiter_names_bad_input(tmp_path, options, message):
    for chip in ("gfx942", "gfx950"):
        (tmp_path / "hsa" / chip).mkdir(parents=True)
    result = CliRunner().invoke(app, ["bench", "--aiter", str(tmp_path), *options])
    assert result.exit_code == 2 and message in " ".join(result.output.split())


@tiers.slow
def test_our_estimates_are_near_those_of_aiters_binaries():
    options = ["--aiter", str(checkout()), "-m", "16", "--json"]
    rows = json.loads(CliRunner().invoke(app, ["bench", *options], catch_exceptions=False).stdout)["rows"]
    assert {row["op"] for row in rows} == {"linear", "moe", "sparse_mla"}
    assert all(0.5 < row["estimated_us"] / row["aiter_estimated_us"] < 1.6 for row in rows)
