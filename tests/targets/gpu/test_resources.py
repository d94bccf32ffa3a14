import re

import pytest

from terrazzo.targets.amd.backend import resources_of
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.target import Occupancy
from terrazzo.targets.registry import CHIPS


@pytest.mark.parametrize(
    ("chip", "threads", "vector", "scalar", "shared_bytes", "expected"),
    [
        ("gfx942", 256, 64, 40, 0, (8, 8, "wave slots")),
        ("gfx942", 256, 129, 40, 0, (3, 3, "registers")),
        ("gfx942", 512, 129, 40, 0, (1, 2, "registers")),
        ("gfx942", 256, 32, 104, 0, (7, 7, "scalar registers")),
        ("gfx942", 64, 32, 40, 33 << 10, (1, 0.25, "shared memory")),
        ("gfx950", 256, 32, 40, 33 << 10, (4, 4, "shared memory")),
        ("gfx1250", 128, 200, 104, 0, (4, 4, "registers")),
        # The CUDA programming guide: 64 K registers, 32 blocks and 228 KiB, of which each block loses 1.
        ("sm_90", 256, 128, None, 0, (2, 4, "registers")),
        ("sm_90", 256, 32, None, 114 << 10, (1, 2, "shared memory")),
        ("sm_90", 256, 32, None, 113 << 10, (2, 4, "shared memory")),
        ("sm_90", 32, 16, None, 0, (32, 8, "workgroup slots")),
    ],
)
def test_occupancy_and_its_limit(chip, threads, vector, scalar, shared_bytes, expected):
    resources = Resources(vector, 0, scalar, 0, 0, 0)
    assert CHIPS[chip].occupancy(threads, resources, shared_bytes) == Occupancy(*expected)


@pytest.mark.parametrize("chip", ["gfx942", "gfx1250"])
def test_registers_and_occupancy_agree_with_llvms_own_comments(chip):
    import triton_kernels

    kernel = triton_kernels.compiled("gemm_bf16", chip)
    said = {name: int(value) for name, value in re.findall(r"; (\w+): (\d+)\n", kernel.assembly)}
    resources = resources_of(kernel.assembly)
    assert resources.vector_registers == said.get("TotalNumVgprs", said["NumVgprs"])
    assert resources.accumulator_registers == said.get("NumAgprs", 0)
    assert CHIPS[chip].occupancy(kernel.block, resources, 0).waves_per_simd == said["Occupancy"]
