"""A grouped GEMM: one launch for any number of products, each with sizes of its own."""

import numpy as np

import terrazzo as tz


@tz.kernel
def grouped_gemm(
    a_table: tz.Table, b_table: tz.Table, out_table: tz.Table,
    BLOCK_M: tz.Const[int] = 64, BLOCK_N: tz.Const[int] = 64, BLOCK_K: tz.Const[int] = 64,
) -> None:  # fmt: skip
    """The tiles of all products are dealt to the workgroups in turn. `tile` counts within one product."""
    tile = tz.program_id(0)
    for group in range(len(out_table)):
        a, b, out = a_table[group], b_table[group], out_table[group]
        tiles_m, tiles_n = tz.cdiv(out.shape[0], BLOCK_M), tz.cdiv(out.shape[1], BLOCK_N)
        while tile < tiles_m * tiles_n:
            rows, cols = (
                tz.span(tile // tiles_n * BLOCK_M, BLOCK_M),
                tz.span(tile % tiles_n * BLOCK_N, BLOCK_N),
            )
            acc = tz.zeros((BLOCK_M, BLOCK_N))
            for k in range(0, a.shape[1], BLOCK_K):
                ks = tz.span(k, BLOCK_K)
                acc = tz.dot(a[rows, ks], b[ks, cols], acc)
            out[rows, cols] = acc
            tile += tz.num_programs(0)
        tile -= tiles_m * tiles_n


SIZES = (130, 70, 100), (1, 200, 33), (0, 64, 64), (64, 64, 256)  # M, N and K
rng = np.random.default_rng(0)
lefts = [rng.standard_normal((m, k)).astype(np.float16) for m, _, k in SIZES]
rights = [rng.standard_normal((k, n)).astype(np.float16) for _, n, k in SIZES]
outs = [np.empty((m, n), np.float32) for m, n, _ in SIZES]
grouped_gemm[4](tz.Table(lefts), tz.Table(rights), tz.Table(outs))

for a, b, out in zip(lefts, rights, outs, strict=True):
    np.testing.assert_allclose(out, a.astype(np.float64) @ b, atol=1e-3)
print("the grouped GEMM matches NumPy")
