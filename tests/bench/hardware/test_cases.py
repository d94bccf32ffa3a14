"""The GPU cases' references and peers, on the CPU. `test_gpu_check` runs Terrazzo's side on a mock GPU."""

from dataclasses import replace

import pytest
import torch

import terrazzo as tz
from terrazzo.bench.hardware.cases import cases
from terrazzo.bench.hardware.run import Rig, check_case

SMALL = cases(small=True)
# PyTorch has block-scaled FP8 only on a GPU.
WITH_A_CPU_PEER = [name for name in SMALL if not name.startswith("linear_w8a8")]


def test_every_operator_has_a_case():
    operators = {name for name in tz.ops.__all__ if name.islower()}
    timed = {case.make.__name__ for case in cases(small=False).values()}
    assert operators - timed == {"linear"} and {"linear_w8a8", "linear_w8a16", "linear_16"} <= timed


@pytest.mark.parametrize("name", WITH_A_CPU_PEER)
def test_torchs_result_passes_and_a_spoilt_one_does_not(name):
    def spoil(call):
        result = call()
        first, *rest = result if isinstance(result, tuple) else (result,)
        return (first.float().roll(1, 0).to(first.dtype), *rest)

    def spoilt(half, *shape):
        problem = case.make(half, *shape)
        prepare = problem.contenders["torch"]
        return replace(problem, contenders={"torch": lambda *operands: lambda: spoil(prepare(*operands))})

    case, rig = SMALL[name], Rig("cpu")
    assert check_case(rig, case, "torch")["outcome"] == "passed"
    assert check_case(rig, case._replace(make=spoilt), "torch")["outcome"] == "wrong"


def test_cublas_gets_its_scales_in_the_layout_that_it_requires():
    rig = Rig("meta")
    for case in cases(small=False).values():
        if case.make.__name__.startswith("linear_w8a8"):
            (m, n, k), call = case.shape, rig.prepare(rig.problem(case), "torch")
            strides = [each.stride() for each in call.args]
            assert strides == [(k, 1), (1, k), (1, m), (1, k // 128)] and m % 4 == k // 128 % 4 == 0
            assert (call().shape, call().dtype) == ((m, n), torch.bfloat16)
