"""Softmax, one row for each workgroup: masked loads and reductions."""

import math

import numpy as np

import terrazzo as tz


@tz.kernel(fast_math=True)
def softmax(x: tz.Tensor, out: tz.Tensor, block: tz.Const[int]) -> None:
    tz.require(x.shape[1] <= block, f"x has {x.shape[1]} columns, more than a block")
    row, cols = tz.program_id(0), tz.span(0, block)
    values = x.load((row, cols), fill=-math.inf)  # the fill stands in past the edge
    weights = tz.exp(values - tz.max(values))
    out[row, cols] = weights / tz.sum(weights)


x = np.random.default_rng(0).standard_normal((64, 1000), np.float32)
out = np.empty_like(x)
softmax[len(x)](x, out, block=1024)

np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=1e-5)
print("softmax matches NumPy")
