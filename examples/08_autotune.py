"""Let the machine choose a GEMM's tile. The choice is kept on disk, so the second run times nothing."""

import numpy as np

import terrazzo as tz


@tz.autotune({"BLOCK_M": [32, 64], "BLOCK_N": [32, 128]}, reference=lambda a, b: a.astype(np.float64) @ b)
@tz.kernel
def matmul(
    a: tz.Tensor, b: tz.Tensor, out: tz.Tensor, BLOCK_M: tz.Const[int], BLOCK_N: tz.Const[int]
) -> None:
    rows = tz.span(tz.program_id(0) * BLOCK_M, BLOCK_M)
    cols = tz.span(tz.program_id(1) * BLOCK_N, BLOCK_N)
    acc = tz.zeros((BLOCK_M, BLOCK_N))
    for k in range(0, a.shape[1], 64):
        ks = tz.span(k, 64)
        acc = tz.dot(a[rows, ks], b[ks, cols], acc)
    out[rows, cols] = acc


def grid(out, BLOCK_M, BLOCK_N):
    return tz.cdiv(out.shape[0], BLOCK_M), tz.cdiv(out.shape[1], BLOCK_N)


rng = np.random.default_rng(0)
for tokens in (200, 250):  # both round up to 256, so they share one search
    a, b = rng.standard_normal((tokens, 300), np.float32), rng.standard_normal((300, 500), np.float32)
    out = np.empty((tokens, 500), np.float32)
    matmul[grid](a, b, out)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b, atol=1e-3)

(tuning,) = matmul.tunings
print("chose", tuning.choice)
