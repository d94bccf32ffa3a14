"""GPTQ on one matrix, against the paper's recurrence in float64."""

import numpy as np
import pytest
from tiers import slow

from terrazzo.checkpoints.gptq import Gptq
from terrazzo.formats import SCHEMES
from terrazzo.ops.quantization.search import quantize_weight

INT4 = SCHEMES["int4-group32"]
N, K = 70, 288


def problem(tokens, seed=0):
    """Weights, and inputs whose columns are correlated and of very different sizes."""
    rng = np.random.default_rng(seed)
    mixing = rng.standard_normal((K, K)) / np.arange(1, K + 1)[:, None] ** 0.7 * rng.lognormal(size=K)
    return rng.standard_normal((N, K), np.float32), (rng.standard_normal((tokens, K)) @ mixing).astype("f")


def output_error(result, weight, original, inputs=None):
    inputs = original if inputs is None else inputs
    return np.linalg.norm(original.astype(np.float64) @ weight.T - inputs @ result.dequantize().T)


def test_the_codes_are_those_of_optimal_brain_quantisation():
    weight, x = problem(3000)
    result = Gptq(x, x)(weight, INT4)
    hessian = x.T.astype(np.float64) @ x
    diagonal = hessian.diagonal()
    inverse = np.linalg.inv(hessian + np.diag((0.01 + K / 4 / len(x)) * (diagonal + np.median(diagonal))))
    expected = weight.astype(np.float64)
    for k in np.argsort(-diagonal):
        scale = result.scale[:, k // 32].astype(np.float64)
        error = expected[:, k] - np.clip(np.rint(expected[:, k] / scale), -8, 7) * scale
        expected -= np.outer(error, inverse[k]) / inverse[k, k]
        inverse -= np.outer(inverse[k], inverse[k]) / inverse[k, k]
    # A near tie may fall the other way, which changes the rest of its row.
    assert (abs(result.dequantize() - expected).max(axis=1) < 1e-6).mean() > 0.9


@pytest.mark.parametrize(
    "name", [each if each == INT4 else pytest.param(each, marks=slow) for each in SCHEMES]
)
def test_outputs_are_closer_on_other_inputs(name):
    (weight, x), scheme = problem(3000), SCHEMES[name]
    seen, unseen = x[:2000], x[2000:]
    result, plain = Gptq(seen, seen)(weight, scheme), quantize_weight(weight, scheme)
    assert output_error(result, weight, unseen) < 0.7 * output_error(plain, weight, unseen)


def test_it_makes_up_for_errors_in_its_inputs():
    weight, x = problem(3000)
    spoiled = 0.7 * x
    aware, unaware = (Gptq(original, spoiled)(weight, INT4) for original in (x, spoiled))
    assert output_error(aware, weight, x, spoiled) < 0.3 * output_error(unaware, weight, x, spoiled)


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_few_tokens_do_no_harm(tokens):
    weight, x = problem(1000, seed=tokens)
    noisy = x + np.random.default_rng(0).standard_normal(x.shape, np.float32) * 0.1 * x.std(axis=0)
    result, plain = Gptq(x[:tokens], noisy[:tokens])(weight, INT4), quantize_weight(weight, INT4)
    unseen = x[tokens:], noisy[tokens:]
    assert output_error(result, weight, *unseen) < 1.02 * output_error(plain, weight, *unseen)


@pytest.mark.parametrize("tokens", [0, 9])
def test_without_inputs_it_is_the_search(tokens):
    (weight, _), nothing = problem(0), np.zeros((tokens, K), np.float32)
    result = Gptq(nothing, nothing)(weight, INT4)
    assert np.array_equal(result.dequantize(), quantize_weight(weight, INT4).dequantize())
