"""Let the machine choose a GEMM's tile. The choice is kept on disk, so the second run times nothing."""

import numpy as np

import terrazzo as tz


@tz.autotune({"height": [32, 64], "width": [32, 128]}, reference=lambda a, b: a.astype(np.float64) @ b)
@tz.kernel
def matmul(a: tz.Tensor, b: tz.Tensor, out: tz.Tensor, height: tz.Const[int], width: tz.Const[int]) -> None:
    rows, columns = tz.span(tz.program_id(0) * height, height), tz.span(tz.program_id(1) * width, width)
    total = tz.zeros((height, width))
    for start in range(0, a.shape[1], 64):
        depth = tz.span(start, 64)
        total = tz.dot(a[rows, depth], b[depth, columns], total)
    out[rows, columns] = total


def grid(out, height, width):
    return tz.cdiv(out.shape[0], height), tz.cdiv(out.shape[1], width)


rng = np.random.default_rng(0)
for tokens in (200, 250):  # both round up to 256, so they share one search
    a, b = rng.standard_normal((tokens, 300), np.float32), rng.standard_normal((300, 500), np.float32)
    out = np.empty((tokens, 500), np.float32)
    matmul[grid](a, b, out)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b, atol=1e-3)

(tuning,) = matmul.tunings
print("chose", tuning.choice)
