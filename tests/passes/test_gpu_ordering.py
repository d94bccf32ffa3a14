"""The barriers that the compiler adds on a GPU. The simulator raises where one is missing."""

import numpy as np
import pytest
from gpu_support import running
from lang.generated import kernel_of

LOOP = "for i in range(3):\n    "
AS_ON_A_CPU = {
    "stores that overlap": LOOP + "x[tz.span(i * 8, 1024)] = i",
    "updates that overlap": LOOP + "x[tz.span(i * 8, 1024)] = x[tz.span(i * 8, 1024)] + 1",
    "slices that overlap": LOOP + "x[i * 8 :][tz.span(0, 1024)] = i",
    "reshaped slices that overlap": LOOP + "x[i * 8 : i * 8 + 1024].reshape(1024)[tz.span(0, 1024)] = i",
    "scatters that overlap": LOOP + "x[tz.span(0, 1024) ^ i * 64] = i",
    "a vector in place": "same[tz.lanes(0, 4)] = x[tz.lanes(0, 4)] + 1",
    "a reduction in a split barrier": """
        tile = x[tz.span(0, 1024)]
        tz.barrier_arrive()
        total = tz.sum(tile)
        tz.barrier_wait()
        x[2000] = total""",
}
APART = (
    "for start in range(tz.program_id(0), x.shape[1], 1024):\n    x[0, tz.span(start, 1024)] += 1",
    "for m in range(x.shape[0]):\n    for n in range(x.shape[1]):\n        x[m, tz.span(n * 512, 512)] = n",
)


def agrees_with_the_cpu(kernel, way):
    results = np.tile(np.arange(2048, dtype=np.int32), (2, 1))
    for x, each in zip(results, (None, way), strict=True):
        with running(each):
            kernel[1](x, x)
    return np.array_equal(*results)


@pytest.mark.parametrize("case", AS_ON_A_CPU)
def test_runs_as_on_a_cpu(case, tmp_path):
    assert agrees_with_the_cpu(kernel_of(tmp_path, "x, same", AS_ON_A_CPU[case]), "simulated gfx1250")


@pytest.mark.parametrize("body", APART)
def test_tiles_that_lie_apart_need_no_barrier(body, tmp_path):
    assert "barrier" not in kernel_of(tmp_path, "x", body).report("sm_90")(np.zeros((4, 4))).llvm_ir


def test_a_truth_value_is_no_multiple_of_anything(tmp_path):
    body = """
        staged, start = tz.shared(2048, x.dtype), (x.shape[0] * 4).to(tz.bool_).to(tz.int64)
        staged[tz.span(0, 2048)] = x[tz.span(0, 2048)]
        tz.barrier()
        same[tz.span(0, 1024)] = staged[tz.span(start, 1024)]"""
    assert agrees_with_the_cpu(kernel_of(tmp_path, "x, same", body), "simulated sm_90")
