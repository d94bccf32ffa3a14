"""Seeded dropout. The mask is never stored: the same seed gives it again, on any target."""

import numpy as np

import terrazzo as tz


@tz.kernel(fast_math=True)
def dropout(x: tz.Tensor, out: tz.Tensor, p: float, seed: int, BLOCK: tz.Const[int] = 1024) -> None:
    offsets = tz.span(tz.program_id(0) * BLOCK, BLOCK)
    out[offsets] = tz.where(tz.rand(seed, offsets) >= p, x[offsets] / (1 - p), 0)


x, dout = np.random.default_rng(0).standard_normal((2, 10_001), np.float32)
out, dx, other = np.empty((3, len(x)), np.float32)
dropout[tz.cdiv(len(x), 1024)](x, out, 0.25, seed=7)
dropout[tz.cdiv(len(x), 1024)](dout, dx, 0.25, seed=7)  # the backward pass is the same kernel
dropout[tz.cdiv(len(x), 1024)](x, other, 0.25, seed=8)

is_kept = out != 0
np.testing.assert_allclose([out, dx], np.where(is_kept, [x, dout], 0) / 0.75, rtol=1e-6)
np.testing.assert_allclose([is_kept.mean(), (is_kept & (other != 0)).mean()], [0.75, 0.75**2], atol=0.02)
print(f"dropout kept {is_kept.mean():.1%} of the values, and their gradients")
