"""Schemes whose groups are narrower than usual, or whose integers have groups at all."""

from contextlib import nullcontext

import numpy as np
import pytest
from gemm_support import BF16, random_quantized, worst_row
from tiers import slow

import terrazzo as tz
from terrazzo.host.provider import use_target
from terrazzo.targets.cpu.host import host_paths, host_target
from terrazzo.targets.cpu.paths import PATHS


def running_on(place):
    if place in PATHS:
        return use_target(host_paths().get(place) or PATHS[place].on(host_target().machine))
    return tz.simulate(place) if place else nullcontext()


@pytest.mark.parametrize(
    ("place", "x_kind", "scheme"),
    [
        (None, "int4-group16", "int4-group32"),  # Both have offsets.
        pytest.param(None, np.float32, "fp8-group2", marks=slow),  # Scales change within a cell.
        pytest.param(None, "int8-row", "int8-group128", marks=slow),  # Not summed in integers throughout.
        # A code times its scale does not fit bfloat16.
        pytest.param("avx512-bf16", BF16, "fp8-group64", marks=slow),
        pytest.param("generic", "fp8-group4", "fp8-group1", marks=slow),
        pytest.param("amx", BF16, "fp8-group8", marks=slow),
        pytest.param("gfx950", BF16, "fp8-group4", marks=slow),
        pytest.param("amx", BF16, "int4-group32", marks=slow),
        pytest.param("gfx950", BF16, "fp8-group32", marks=slow),
        pytest.param("gfx942", "int4-group128", "int4-group32", marks=slow),
        pytest.param("sm_90", "int4-group64", "int4-group32", marks=slow),
        pytest.param("gfx942", BF16, "int8-group32", marks=slow),
        pytest.param("amx", BF16, "int8-group128", marks=slow),
        pytest.param("sm_90", "int8-group128", "int8-row", marks=slow),
    ],
)
def test_matches_dequantised_operands(place, x_kind, scheme):
    rng = np.random.default_rng(0)
    w = random_quantized(rng, (37, 202), scheme)
    with running_on(place):
        for count in (1, 19):
            shape = (count, 202)
            x = (
                random_quantized(rng, shape, x_kind)
                if isinstance(x_kind, str)
                else rng.normal(size=shape).astype(x_kind)
            )
            assert worst_row(tz.ops.linear(x, w.packed(), out_dtype="float32"), x, w) < 1e-5
