"""nvcc's PTX gives the right numbers, and no false alarm."""

import functools
import math
import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from tiers import slow
from verify.nvidia.support import installed

import terrazzo as tz

pytestmark = slow


@functools.cache
def compiled(name, *options):
    if not shutil.which("g++"):
        pytest.skip("nvcc needs g++")
    folders = [installed("nvidia-cuda-runtime", "include")]
    if name == "libraries":
        folders += [installed("nvidia-cuda-cccl", folder) for folder in ("include", "include/cccl")]
    command = [
        installed("nvidia-cuda-nvcc", "bin/nvcc"),
        "-ptx",
        "-arch=sm_80",
        "-o",
        "/dev/stdout",
        *options,
    ]
    command += [*(f"-I{folder}" for folder in folders), Path(__file__).with_name(f"{name}.cu")]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("option", ["-lineinfo", "-G"])
def test_calls_structs_and_generic_addresses(option, rng):
    x, terms, out, t = (
        rng.standard_normal(66, np.float32),
        rng.standard_normal(5),
        np.zeros(64),
        np.arange(64),
    )
    polynomial = np.int8(3), *terms, np.int16(-2)
    tz.verify.run_ptx(compiled("plain", option), "calls", 1, 64, [*polynomial, x, out])
    blended = np.correlate(x.astype(np.float64), [0.25, -1.5, 2]) * np.where(t & 1, 1, -1)
    expected = (-2 * np.polyval(terms[3::-1], blended) + (1 - t % 2)) * np.array([5, 7, 11, 13])[t % 4]
    np.testing.assert_allclose(out, expected, rtol=1e-4)


@pytest.mark.parametrize("option", ["-lineinfo", "-G"])
def test_the_mathematical_library(option, rng):
    d, out = (4 * rng.standard_normal(64, np.float32)).astype(np.float64), np.zeros((14, 64))
    tz.verify.run_ptx(compiled("plain", option), "mathematics", 1, 64, [d, out])
    erf = np.vectorize(math.erf)
    doubles = (
        np.sin(d * 1e9),
        np.exp(d),
        np.log(abs(d)),
        erf(d),
        np.arctan(d),
        abs(d) ** d,
        d.round(),
        np.cbrt(d),
    )
    floats = np.cos(d * 2**30), np.exp(d), np.log(abs(d)), np.tanh(d), np.fmod(d, 0.75), 1 / d
    np.testing.assert_allclose(out[:8], doubles, rtol=1e-15)
    np.testing.assert_allclose(out[8:], floats, rtol=3e-7)


@pytest.mark.parametrize(
    ("removed", "kind"), [(None, None), (rb"bar\.sync", "shared race"), (rb"membar|fence", "global race")]
)
def test_a_sum_over_ctas_needs_its_barrier_and_its_fences(removed, kind, rng):
    ptx, x, out = (
        compiled("plain", "-lineinfo"),
        rng.standard_normal(640, np.float32),
        np.zeros(1, np.float32),
    )
    args = [x, np.zeros(5, np.float32), np.zeros(1, np.uint32), out]
    if removed:
        with pytest.raises(tz.verify.EmulationError, match=f"^{kind}"):
            tz.verify.run_ptx(re.sub(rb"\t(%b)[^;]*;" % removed, b"", ptx), "sum", 5, 128, args)
    else:
        tz.verify.run_ptx(ptx, "sum", 5, 128, args)
        np.testing.assert_allclose(out, x.sum(dtype=np.float64), rtol=1e-5)


def test_cub_sorts_and_scans(rng):
    keys, values = rng.standard_normal(256, np.float32), rng.integers(-(2**50), 2**50, 64)
    expected = np.sort(keys), np.cumsum(values)
    tz.verify.run_ptx(compiled("libraries"), "sort_and_scan", 1, 64, [keys, values])
    assert np.array_equal(keys, expected[0]) and np.array_equal(values, expected[1])


@pytest.mark.parametrize(
    ("name", "factors", "sums", "grid", "transposes"),
    [
        ("f16", np.float16, np.float16, (2, 2), True),
        ("bf16", ml_dtypes.bfloat16, np.float32, (1, 4), False),
        ("tf32", np.float32, np.float32, (2, 2), True),
        ("s8", np.int8, np.int32, (2, 2), False),
    ],
)
def test_wmma(name, factors, sums, grid, transposes, rng):
    a, b, c = rng.integers(-7, 8, (3, 32, 32))
    out, stored = c.astype(sums), (b.T if transposes else b).astype(factors, order="C")
    tz.verify.run_ptx(compiled("libraries"), name, grid, 32, [a.astype(factors), stored, out])
    np.testing.assert_array_equal(out, a @ b + c)
