"""A persistent GEMM: a fixed number of workgroups walk over all tiles, in an order that suits the cache."""

import numpy as np

import terrazzo as tz

GROUP_M = 8  # rows of tiles that are finished together, and so share their tiles of b


@tz.kernel
def persistent_gemm(
    a: tz.Tensor, b: tz.Tensor, out: tz.Tensor,
    BLOCK_M: tz.Const[int] = 64, BLOCK_N: tz.Const[int] = 64, BLOCK_K: tz.Const[int] = 64,
) -> None:  # fmt: skip
    tiles_m, tiles_n = tz.cdiv(out.shape[0], BLOCK_M), tz.cdiv(out.shape[1], BLOCK_N)
    for tile in range(tz.program_id(0), tiles_m * tiles_n, tz.num_programs(0)):
        group, place = divmod(tile, GROUP_M * tiles_n)
        n, m = divmod(place, min(tiles_m - group * GROUP_M, GROUP_M))
        rows, cols = tz.span((group * GROUP_M + m) * BLOCK_M, BLOCK_M), tz.span(n * BLOCK_N, BLOCK_N)
        acc = tz.zeros((BLOCK_M, BLOCK_N))
        for k in range(0, a.shape[1], BLOCK_K):
            ks = tz.span(k, BLOCK_K)
            acc = tz.dot(a[rows, ks], b[ks, cols], acc)
        out[rows, cols] = acc


@tz.program
def gemm(a: tz.Tensor, b: tz.Tensor, out: tz.Tensor) -> None:
    persistent_gemm[min(tz.num_workers(), tz.cdiv(out.shape[0], 64) * tz.cdiv(out.shape[1], 64))](a, b, out)


rng = np.random.default_rng(0)
a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((600, 150), (150, 100)))
out, again = np.empty((2, 600, 100), np.float32)
gemm(a, b, out)
persistent_gemm[3](a, b, again)  # any number of workgroups will do

np.testing.assert_allclose(out, a.astype(np.float64) @ b, atol=1e-3)
np.testing.assert_array_equal(again, out)
print("the persistent GEMM matches NumPy")
