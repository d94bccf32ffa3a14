"""A split-K GEMM, for a long K and few tiles: several workgroups share a tile, and add into it atomically."""

import numpy as np

import terrazzo as tz


@tz.kernel
def split_k_gemm(
    a: tz.Tensor, b: tz.Tensor, out: tz.Tensor,
    BLOCK_M: tz.Const[int] = 64, BLOCK_N: tz.Const[int] = 64, BLOCK_K: tz.Const[int] = 64,
) -> None:  # fmt: skip
    """Add a @ b to `out`. The grid's third axis splits K. The order of the additions may vary."""
    rows, cols = tz.span(tz.program_id(0) * BLOCK_M, BLOCK_M), tz.span(tz.program_id(1) * BLOCK_N, BLOCK_N)
    acc = tz.zeros((BLOCK_M, BLOCK_N))
    for k in range(tz.program_id(2) * BLOCK_K, a.shape[1], tz.num_programs(2) * BLOCK_K):
        ks = tz.span(k, BLOCK_K)
        acc = tz.dot(a[rows, ks], b[ks, cols], acc)
    tz.atomic_add(out, (rows, cols), acc, order="relaxed")


rng = np.random.default_rng(0)
a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((37, 1000), (1000, 100)))
out = np.zeros((37, 100), np.float32)
split_k_gemm[tz.cdiv(37, 64), tz.cdiv(100, 64), 3](a, b, out)

np.testing.assert_allclose(out, a.astype(np.float64) @ b, atol=1e-3)
print("the split-K GEMM matches NumPy")
