"""A GEMM of 16-bit activations and 4-bit weights, which are unpacked and scaled in registers."""

import numpy as np

import terrazzo as tz

GROUP_K = 128  # weights along K that share a scale and a zero point; a multiple of BLOCK_K


@tz.kernel
def w4a16_gemm(
    a: tz.Tensor, packed: tz.Tensor, scales: tz.Tensor, zeros: tz.Tensor, out: tz.Tensor,
    BLOCK_M: tz.Const[int] = 64, BLOCK_N: tz.Const[int] = 64, BLOCK_K: tz.Const[int] = 64,
) -> None:  # fmt: skip
    """`packed` is (K / 8, N): an int32 has eight codes along K, the first in its lowest bits, as in GPTQ."""
    rows, cols = tz.span(tz.program_id(0) * BLOCK_M, BLOCK_M), tz.span(tz.program_id(1) * BLOCK_N, BLOCK_N)
    shifts, acc = tz.span(0, 8)[None, :, None] * 4, tz.zeros((BLOCK_M, BLOCK_N))
    for k in range(0, a.shape[1], BLOCK_K):
        words = packed[tz.span(k // 8, BLOCK_K // 8), cols]
        codes = (words[:, None, :] >> shifts & 15).reshape(BLOCK_K, BLOCK_N)
        weights = (codes - zeros[k // GROUP_K, cols]) * scales[k // GROUP_K, cols]
        acc = tz.dot(a[rows, tz.span(k, BLOCK_K)], weights.to(a.dtype), acc)
    out[rows, cols] = acc


M, N, K = 70, 100, 328
rng, groups = np.random.default_rng(0), np.arange(K) // GROUP_K
a, codes = rng.standard_normal((M, K)).astype(np.float16), rng.integers(0, 16, (K, N), np.int32)
scales = rng.uniform(-0.1, 0.1, (tz.cdiv(K, GROUP_K), N)).astype(np.float16)
zeros = rng.integers(0, 16, scales.shape).astype(np.float16)
packed, out = sum(codes[at::8] << 4 * at for at in range(8)), np.empty((M, N), np.float32)
w4a16_gemm[tz.cdiv(M, 64), tz.cdiv(N, 64)](a, packed, scales, zeros, out)

weights = ((codes - zeros[groups]) * scales[groups]).astype(np.float16)
np.testing.assert_allclose(out, a.astype(np.float64) @ weights, atol=1e-3)
print("the W4A16 GEMM matches NumPy")
