import ml_dtypes
import numpy as np
import pytest
from gpu_support import BEST_WAYS, running
from tiers import slow

from terrazzo.ops import penalize, sample
from terrazzo.ops.sampling import reference
from terrazzo.ops.sampling.logprobs import token_logprobs

every_way = pytest.mark.parametrize("way", [None, *(pytest.param(each, marks=slow) for each in BEST_WAYS)])


def random_options(rng, rows, vocabulary):
    choices = {
        "temperature": np.float32([0, 1e-40, 0.3, 1, 2.5, 1e30]),
        "top_k": np.int32([0, 0, 1, 2, 40, vocabulary, 2**31 - 1]),
        "top_p": np.float32([1, 1, 0, 0.313, 0.917]),
        "min_p": np.float32([0, 0, 0.05, 1]),
    }
    return {name: rng.choice(values, rows) for name, values in choices.items()}


def assert_draws(logits, uniforms, options):
    for b, token in enumerate(sample(logits, uniforms, **options)):
        wanted = reference.probabilities(
            logits[b], **{name: each[b].item() for name, each in options.items()}
        )
        assert reference.draw_error(wanted, uniforms[b], token) < 1e-5, b


@every_way
@pytest.mark.parametrize("vocabulary", [1, 67, 2500])
def test_a_draw_inverts_the_filtered_distribution(way, vocabulary):
    rng, rows = np.random.default_rng(vocabulary), 6 if way else 300
    logits = rng.standard_normal((rows, vocabulary), np.float32) * 3
    logits[::3] = logits[::3].round()  # ties
    logits[:, 1:][rng.random((rows, vocabulary - 1)) < 0.2] = -np.inf
    uniforms = rng.random(rows, np.float32)
    uniforms[::7], uniforms[1::7] = 0, 1
    with running(way):
        assert_draws(logits, uniforms, random_options(rng, rows, vocabulary))


@slow
@pytest.mark.parametrize("way", BEST_WAYS)
def test_a_gpu_s_shortlist_spans_several_tiles(way):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((6, 20_000), np.float32) * np.float32([4, 0.1, 4, 0, 4, 1])[:, None]
    logits[4, 30:] = -np.inf
    options = {"temperature": np.ones(6, np.float32), "min_p": np.zeros(6, np.float32)}
    options |= {
        "top_k": np.int32([0, 0, 50, 9, 40, 15_000]),
        "top_p": np.float32([0.9, 0.99, 0.8, 1, 1, 0.9]),
    }
    with running(way):
        assert_draws(logits, rng.random(6, np.float32), options)


@slow
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_and_strided_logits(dtype):
    rng = np.random.default_rng(0)
    logits = (rng.standard_normal((301, 40)) * 3).astype(dtype).T
    assert_draws(logits, rng.random(40, np.float32), random_options(rng, 40, 301))


def test_the_filters_are_those_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits = np.random.default_rng(0).standard_normal(500, np.float32) * 2
    filters = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(60),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.03),
        ]
    )
    theirs = filters(None, torch.tensor(logits[None])).softmax(1)[0]
    np.testing.assert_allclose(reference.probabilities(logits, 0.8, 60, 0.9, 0.03), theirs, atol=1e-6)


@every_way
def test_greedy_takes_the_first_best_and_flags_bad_rows(way):
    logits = np.random.default_rng(0).standard_normal((5, 1500), np.float32) - 9
    logits[0, [1100, 1499]], logits[1, 1400], logits[2, 3], logits[3] = 7, np.nan, np.inf, -np.inf
    with running(way):
        assert sample(logits).tolist() == [1100, -1, -1, -1, logits[4].argmax()]


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", np.nan), ("top_k", -1), ("top_p", 2), ("min_p", -1)],
)
def test_an_option_out_of_range_is_named(name, value):
    options = {"temperature": np.float32([1]), "top_k": np.int32([0])}
    options |= {"top_p": np.float32([1]), "min_p": np.float32([0])}
    options[name][0] = value
    with pytest.raises(ValueError, match=rf"{name}\[0\] is"):
        sample(np.zeros((1, 5), np.float32), np.float32([0.5]), **options)
    with pytest.raises(ValueError, match="uniforms is None"):
        sample(np.zeros((1, 5), np.float32), **options)


@every_way
def test_penalties_bias_and_mask(way):
    rng, (B, V, n) = np.random.default_rng(0), (3, 1111, 300)
    logits, bias = rng.standard_normal((B, V), np.float32), rng.standard_normal((B, n), np.float32)
    tokens = np.int32([rng.permutation(V + 200)[:n] - 200 for _ in range(B)])
    counts = rng.integers(-1, 4, (B, n), np.int32)
    factors = {"repetition": np.float32([1.3, 1, 0.5]), "presence": np.float32([0, 1.5, -1])}
    factors |= {"frequency": np.float32([0.25, -2, 0]), "bias": bias}
    factors["allowed"] = rng.integers(-(2**31), 2**31, (B, 35), np.int32)
    with running(way):
        actual = penalize(logits, tokens, counts, **factors)
    np.testing.assert_allclose(actual, reference.penalize(logits, tokens, counts, **factors), atol=2e-6)
    if way is None:
        with pytest.raises(ValueError, match="there are 1111 logits"):
            penalize(logits, tokens + V, counts, **factors)


@every_way
def test_logprobs(way):
    logits = np.random.default_rng(0).standard_normal((3, 1500), np.float32) * 30
    logits[0, 5], logits[2, 9] = -np.inf, np.nan
    with running(way):
        actual = token_logprobs(logits, np.int32([[5, 1499], [0, -1], [0, 1]]))
    exact = logits[:2] - np.logaddexp.reduce(logits[:2].astype(np.float64), axis=1, keepdims=True)
    expected = [exact[0, [5, 1499]], [exact[1, 0], np.nan], [np.nan] * 2]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
