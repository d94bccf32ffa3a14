"""GPTQ (Frantar et al., 2022): chooses a matrix's codes for the least error in its outputs on sample inputs.

With inputs X in the original model, and Y in the one whose earlier layers are quantised, it minimises
`|X W' - Y Q'|^2` over Q. So a layer also makes up for the errors of those before it.
"""

import numpy as np

from terrazzo.checkpoints.tensors import Array
from terrazzo.formats import Scheme
from terrazzo.ops import QuantizedTensor
from terrazzo.ops.quantization.feedback import round_columns
from terrazzo.ops.quantization.search import quantize_weight, with_scales

_PANEL = 128
_TOKENS_AT_ONCE = 2048
# Damping pulls Q towards W, by this share of the Hessian's diagonal, and more when tokens are few.
_DAMPING, _DAMPING_PER_COLUMN = 0.01, 0.25


class Gptq:
    """The quantiser for the matrices that read these inputs, X and Y, both float32 [tokens, K].

    The fewer the tokens, the closer its result is to `quantize_weight`'s. With none, the two are the same.

    Raises:
        FloatingPointError: If the inputs are not finite, or too large.
    """

    def __init__(self, original: Array, inputs: Array) -> None:
        T, K = inputs.shape
        hessian, drift = np.zeros((2, K, K), np.float32)
        for start in range(0, T, _TOKENS_AT_ONCE):
            X, Y = original[start : start + _TOKENS_AT_ONCE], inputs[start : start + _TOKENS_AT_ONCE]
            with np.errstate(all="ignore"):
                hessian += Y.T @ Y
                drift += Y.T @ (X - Y)
        if not (np.isfinite(hessian).all() and np.isfinite(drift).all()):
            raise FloatingPointError("the inputs' products are not finite")
        diagonal = hessian.diagonal().copy()
        # The median, since a few columns can be thousands of times the others.
        typical = np.median(diagonal[diagonal > 0]) if diagonal.any() else 1
        damping = _DAMPING + _DAMPING_PER_COLUMN * K / max(T, 1)
        hessian[np.diag_indices(K)] += damping * (diagonal + typical)
        # `W + W @ correction` is the best Q, if it did not have to be rounded.
        self.correction = np.linalg.solve(hessian, drift).T
        # Columns with the largest inputs are rounded first, while most others can still make up for them.
        self.order = np.argsort(diagonal, kind="stable")
        self.feedback = np.linalg.cholesky(hessian[np.ix_(self.order, self.order)])
        pivots = self.feedback.diagonal().copy()
        self.feedback /= pivots
        self.importance = (pivots[np.argsort(self.order)] / pivots.max()) ** 2

    def __call__(self, matrix: Array, scheme: Scheme) -> QuantizedTensor:
        """Quantise [N, K]. Scales are fixed beforehand, so the result has its columns in their own order."""
        weights = matrix.astype(np.float32)
        weights += weights @ self.correction
        plain = quantize_weight(weights, scheme, self.importance)
        (N, K), (height, width) = weights.shape, scheme.block
        scales = plain.scale.astype(np.float32) * (1 if plain.tensor_scale is None else plain.tensor_scale)
        scales = np.ascontiguousarray(scales[np.arange(N) // (height or N)].T)
        errors = np.ascontiguousarray(weights.T[self.order])
        values = errors.copy()
        for start in reversed(range(0, K, _PANEL)):
            panel, done = slice(start, start + _PANEL), slice(start + _PANEL, K)
            values[panel] += self.feedback[done, panel].T @ errors[done]
            own_scales = scales[self.order[panel] // (width or K)]
            round_columns(
                errors[panel], values[panel], own_scales, self.feedback[panel, panel], scheme.element
            )
        weights[:, self.order] = values.T
        return with_scales(weights, scheme, plain.scale, plain.tensor_scale)
