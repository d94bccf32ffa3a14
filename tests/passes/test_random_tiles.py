"""Random tile programs against NumPy, taking the CPU paths in turn."""

import numpy as np
import pytest
from lang.generated import load_source, seeds
from passes.random_tiles import NUMPY, MaskedMatrix, TileWriter

from terrazzo.runtime.specialization import use_target
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.cpu.paths import PATHS


@pytest.mark.parametrize("seed", seeds(12))
def test_random_tile_programs_match_numpy(seed, tmp_path):
    dtype = "float32" if seed % 4 == 0 else "int32"
    source = TileWriter(seed, dtype).kernel()
    compiled, plain = load_source(tmp_path, source)["run"], {"tz": NUMPY}
    exec(source, plain)
    numbers = np.random.default_rng(seed)
    x = numbers.integers(-4, 5, (37, 41)).astype(dtype)
    y = numbers.integers(-4, 5, (70, 39)).astype(dtype)[::-2].T
    path = PATHS[("generic", "avx2", "avx512")[seed % 3]].on(host_target().machine)
    for n in range(5):
        got, expected = np.full((2, 3, 40, 38), 99, dtype)
        with use_target(path):
            compiled[1](x, y, got[0], got[1], got[2].T, n)
        plain["run"](*map(MaskedMatrix, (x, y, expected[0], expected[1], expected[2].T)), n)
        np.testing.assert_array_equal(got, expected, err_msg=f"n = {n} in\n{source}")
