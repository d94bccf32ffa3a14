"""`tz.print` in GPU binaries."""

import numpy as np
import pytest
from gpu_builds import built
from gpu_support import AMD_CHIPS, emulated
from tiers import slow

import terrazzo as tz

X = np.random.default_rng(0).standard_normal((24, 40)).astype(np.float32)


@tz.kernel
def report(x: tz.Tensor, n: int):
    tz.print(f"workgroup {tz.program_id(0)}: {x[0, 1]:.2f} 100% é", n < 0, n.to(tz.int8), (n, x.shape[0]))
    tile = x[tz.span(0, 16), tz.span(tz.program_id(0), 32)]
    tz.print(x[1, tz.lanes(2, 3)].to(tz.float16), tile, tz.span(n, 2) > -3, sep="\n")
    tz.print("done")
    tz.require(n != 7, "n is 7")


@pytest.mark.parametrize(
    "chip", [pytest.param(chip, marks=[slow] * (chip != "gfx942")) for chip in AMD_CHIPS]
)
def test_a_binary_prints_what_the_cpu_does(chip, capsys):
    report[1](X, -3)
    expected = capsys.readouterr().out
    with emulated(chip):
        report[1](X, -3)
    assert capsys.readouterr() == (expected, "") and f"{X[0, 1]:.2f} 100% é True -3 (-3, 24)" in expected


def test_what_was_printed_comes_before_a_failure(capsys):
    with emulated("gfx942"), pytest.raises(ValueError, match="n is 7"):
        report[1](X, 7)
    assert capsys.readouterr().out.endswith("done\n")


@slow
def test_a_full_log_says_that_it_dropped_output(capsys):
    @tz.kernel
    def chatter():
        tz.print(f"workgroup {tz.program_id(0)}", tz.zeros(4096, tz.int32))

    with emulated("gfx950"):
        chatter[65]()
    out, error = capsys.readouterr()
    assert out.splitlines() == [f"workgroup {number} [0 0 0 ... 0 0 0]" for number in range(63)]
    assert "dropped the rest" in error


def test_printing_compiles_for_nvidia():
    assert "atom" in built(report, "sm_90", X, 0).assembly
