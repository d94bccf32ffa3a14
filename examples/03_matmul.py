"""A tile GEMM for any sizes, and the instructions that it becomes on other CPUs."""

import ml_dtypes
import numpy as np

import terrazzo as tz


@tz.kernel
def matmul(
    a: tz.Tensor, b: tz.Tensor, out: tz.Tensor,
    BLOCK_M: tz.Const[int] = 64, BLOCK_N: tz.Const[int] = 64, BLOCK_K: tz.Const[int] = 64,
) -> None:  # fmt: skip
    rows, cols = tz.span(tz.program_id(0) * BLOCK_M, BLOCK_M), tz.span(tz.program_id(1) * BLOCK_N, BLOCK_N)
    acc = tz.zeros((BLOCK_M, BLOCK_N))
    for k in range(0, a.shape[1], BLOCK_K):
        ks = tz.span(k, BLOCK_K)
        acc = tz.dot(a[rows, ks], b[ks, cols], acc)
    out[rows, cols] = acc


rng = np.random.default_rng(0)
a, b = (rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((200, 300), (300, 100)))
out = np.empty((200, 100), np.float32)
matmul[tz.cdiv(200, 64), tz.cdiv(100, 64)](a, b, out)
np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-3)

for path, instruction in (("avx2", "vfmadd"), ("amx", "tdpbf16ps"), ("neon", "bfdot")):
    report = matmul.report(path)(a, b, out)
    print(f"{path}: {report.assembly.count(instruction)} x {instruction}, {report.conversions} conversions")
