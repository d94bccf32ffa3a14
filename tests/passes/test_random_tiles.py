"""Random tile programs against NumPy, taking the targets in turn."""

import numpy as np
import pytest
import tiers
from gpu_support import AMD_CHIPS, emulated
from lang.generated import seeds
from passes.random_tiles import NUMPY, MaskedMatrix, random_kernel

import terrazzo as tz
from terrazzo.host.provider import use_target
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.cpu.paths import PATHS
from terrazzo.targets.registry import CHIPS

QUICK_AMD_CHIPS = [chip for chip in AMD_CHIPS if not tiers.SLOW_CHIPS.search(f"[{chip}]")]


def assert_matches_numpy(seed, folder, dtype, threads, running, sizes):
    compiled, source = random_kernel(seed, folder, dtype, threads)
    plain = {"tz": NUMPY, "narrow": lambda tile: tile, "integers": lambda tile: tile.astype(int)}
    exec(source, plain)
    numbers = np.random.default_rng(seed)
    x = numbers.integers(-4, 5, (37, 40 if seed % 2 and threads > 1 else 41)).astype(dtype)
    y = numbers.integers(-4, 5, (70, 39)).astype(dtype)[::-2].T
    for n in sizes:
        got, expected = np.full((2, 3, 40, 38), 99, dtype)
        with running():
            compiled[1](x, y, got[0], got[1], got[2].T, n)
        plain["run"](*map(MaskedMatrix, (x, y, expected[0], expected[1], expected[2].T)), n)
        np.testing.assert_array_equal(got, expected, err_msg=f"n = {n} in\n{source}")


@pytest.mark.parametrize("seed", seeds(12))
def test_on_cpus(seed, tmp_path):
    path = PATHS[("generic", "avx2", "avx512")[seed % 3]].on(host_target().machine)
    dtype = "float32" if seed % 4 == 0 else "int32"
    assert_matches_numpy(seed, tmp_path, dtype, 1, lambda: use_target(path), range(5))


@pytest.mark.parametrize("seed", seeds(5))
def test_on_simulated_gpus(seed, tmp_path):
    chips = [chip for chip in CHIPS if seed >= 5 or not tiers.SLOW_CHIPS.search(f"[{chip}]")]
    chip, threads = chips[seed % len(chips)], (64, 128, 256)[seed // 2 % 3]
    dtype = "float32" if seed % 2 else "int32"
    assert_matches_numpy(seed, tmp_path, dtype, threads, lambda: tz.simulate(chip), (1, 4))


@pytest.mark.parametrize("seed", seeds(4))
def test_on_emulated_gpus(seed, tmp_path):
    chips = QUICK_AMD_CHIPS if seed < 4 else tuple(CHIPS)
    chip, dtype = chips[seed % len(chips)], "float32" if seed % 5 == 4 else "int32"
    assert_matches_numpy(seed + 1000, tmp_path, dtype, 256, lambda: emulated(chip), (1, 4))


@tiers.slow
@pytest.mark.parametrize("seed", seeds(12))
def test_on_intels_runtime(seed, tmp_path):
    dtype, threads = "float32" if seed % 2 else "int32", (256, 16, 64, 128)[seed // 2 % 4]
    assert_matches_numpy(seed + 3000, tmp_path, dtype, threads, lambda: emulated("xpu"), (1, 4))


@pytest.mark.parametrize("seed", seeds(4))
def test_binaries_with_matrix_instructions_have_no_hazards(seed, tmp_path):
    pytest.importorskip("amd_assembly")
    chips = QUICK_AMD_CHIPS if seed < 4 else AMD_CHIPS
    chip, threads = chips[seed % len(chips)], (256, 64, 128)[seed // 4 % 3]
    kernel, source = random_kernel(seed + 2000, tmp_path, "float32", threads)
    x = np.zeros((40, 40), np.float32)
    report = tz.verify.check_code_object(kernel.report(chip)(x, x, x, x, x, 2).kernels[0].binary.code)
    assert not report.findings, f"{report}\nin\n{source}"
