"""Layer norm, forward and backward, with a whole row in each tile."""

import numpy as np

import terrazzo as tz


@tz.kernel(fast_math=True)
def layer_norm(
    x: tz.Tensor, weight: tz.Tensor, bias: tz.Tensor, out: tz.Tensor, means: tz.Tensor, rstds: tz.Tensor,
    eps: float, BLOCK: tz.Const[int],
) -> None:  # fmt: skip
    """Normalise one row, and keep its mean and reciprocal standard deviation for the backward pass."""
    tz.require(x.shape[1] <= BLOCK, f"x has {x.shape[1]} columns, more than a block")
    row, cols, N = tz.program_id(0), tz.span(0, BLOCK), x.shape[1]
    values = x[row, cols].to(tz.float32)
    mean = tz.sum(values) / N
    centered = tz.where(cols < N, values - mean, 0)
    rstd = tz.rsqrt(tz.sum(centered * centered) / N + eps)
    means[row], rstds[row] = mean, rstd
    out[row, cols] = centered * rstd * weight[cols] + bias[cols]


@tz.kernel(fast_math=True)
def layer_norm_backward(
    x: tz.Tensor, weight: tz.Tensor, means: tz.Tensor, rstds: tz.Tensor, dout: tz.Tensor,
    dx: tz.Tensor, dweights: tz.Tensor, dbiases: tz.Tensor, BLOCK: tz.Const[int],
) -> None:  # fmt: skip
    """Each workgroup takes every so many rows, and leaves its share of the parameters' gradients in a row."""
    tz.require(x.shape[1] <= BLOCK, f"x has {x.shape[1]} columns, more than a block")
    group, cols, N = tz.program_id(0), tz.span(0, BLOCK), x.shape[1]
    gain, dweight, dbias = weight[cols], tz.zeros(BLOCK), tz.zeros(BLOCK)
    for row in range(group, x.shape[0], tz.num_programs(0)):
        normal, dy = (x[row, cols] - means[row]) * rstds[row], dout[row, cols]
        dnormal = gain * dy
        dx[row, cols] = (dnormal - normal * (tz.sum(dnormal * normal) / N) - tz.sum(dnormal) / N) * rstds[row]
        dweight, dbias = dweight + dy * normal, dbias + dy
    dweights[group, cols], dbiases[group, cols] = dweight, dbias


M, N, GROUPS = 21, 781, 4
rng = np.random.default_rng(0)
(x, dout), (weight, bias) = (rng.standard_normal((2, *shape)).astype(np.float16) for shape in ((M, N), (N,)))
(out, dx), (means, rstds) = np.empty((2, M, N), np.float16), np.empty((2, M), np.float32)
dweights, dbiases = np.empty((2, GROUPS, N), np.float32)
layer_norm[M](x, weight, bias, out, means, rstds, 1e-5, BLOCK=1024)
layer_norm_backward[GROUPS](x, weight, means, rstds, dout, dx, dweights, dbiases, BLOCK=1024)

x, dout = x.astype(np.float64), dout.astype(np.float64)
std = np.sqrt(x.var(1, keepdims=True) + 1e-5)
normal, dnormal = (x - x.mean(1, keepdims=True)) / std, dout * weight
removed = normal * (dnormal * normal).mean(1, keepdims=True) + dnormal.mean(1, keepdims=True)
np.testing.assert_allclose(out, normal * weight + bias, rtol=1e-3, atol=1e-4)
np.testing.assert_allclose(dx, (dnormal - removed) / std, rtol=1e-3, atol=1e-4)
np.testing.assert_allclose(dweights.sum(0), (dout * normal).sum(0), atol=1e-4)
np.testing.assert_allclose(dbiases.sum(0), dout.sum(0), atol=1e-4)
print("layer norm and its gradients match NumPy")
