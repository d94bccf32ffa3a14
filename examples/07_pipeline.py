"""A GEMM whose operands come through a pipeline, which picks each chip's copies, waits and swizzles."""

import ml_dtypes
import numpy as np

import terrazzo as tz

BLOCK = 64


@tz.kernel
def linear(x: tz.Tensor, w: tz.Tensor, out: tz.Tensor) -> None:
    tz.set_workgroup(threads=128)
    top, left = tz.program_id(0) * BLOCK, tz.program_id(1) * BLOCK
    pipeline = tz.Pipeline(tz.Feed(x[top:], (BLOCK, BLOCK)), tz.Feed(w[left:], (BLOCK, BLOCK)), stages=3)
    whole, acc = tz.span(0, BLOCK), tz.zeros((BLOCK, BLOCK))
    for _ in range(0, x.shape[1], BLOCK):
        x_tile, w_tile = pipeline.next()
        acc = tz.dot(x_tile[whole, whole], w_tile[whole, whole].T, acc)
    out[tz.span(top, BLOCK), tz.span(left, BLOCK)] = acc


rng = np.random.default_rng(0)
x, w = (rng.standard_normal((rows, 328)).astype(ml_dtypes.bfloat16) for rows in (100, 70))
for chip in ("gfx942", "gfx950", "gfx1250", "sm_90"):
    out = np.empty((100, 70), np.float32)
    with tz.simulate(chip) as run:
        linear[2, 2](x, w, out)
    np.testing.assert_allclose(out, x.astype(np.float64) @ w.astype(np.float64).T, atol=1e-3)
    print(
        f"{chip}: right, with {sum(each.lost_cycles for each in run.bank_conflicts)} cycles of bank conflicts"
    )
