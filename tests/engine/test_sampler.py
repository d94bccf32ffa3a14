from collections import Counter

import numpy as np
import pytest

from terrazzo.engine.sampler import Sampler, SamplingState
from terrazzo.engine.sampling import SamplingParams

LOGITS = np.random.default_rng(0).standard_normal((40, 67), np.float32) * 2


def run(*params, prompt=(), masks=None):
    """The samples of the first request, when all take each row of LOGITS in turn."""
    states = [each and SamplingState(each, prompt) for each in params]
    return [Sampler().sample(np.tile(row, (len(states), 1)), states, masks)[0] for row in LOGITS]


def test_penalties_follow_the_prompt_and_the_output():
    prompt, bias = list(range(0, 67, 3)), {3: 2.0, 4: 3.0, 50: -100}
    params = SamplingParams(
        repetition_penalty=1.7, presence_penalty=0.5, frequency_penalty=0.3, logit_bias=bias
    )
    counts = Counter()
    for row, chosen in zip(LOGITS.astype(np.float64), run(params, None, prompt=prompt), strict=True):
        for token in {*prompt, *counts}:
            row[token] = (
                min(row[token] / 1.7, row[token] * 1.7) - (token in counts) * 0.5 - counts[token] * 0.3
            )
        row[list(bias)] += list(bias.values())
        assert chosen.token == row.argmax()
        counts[chosen.token] += 1


def test_a_seed_repeats_whatever_shares_the_batch():
    seeded, other = (SamplingParams(temperature=1, top_p=0.9, seed=seed) for seed in (5, -5))
    assert run(seeded) == run(seeded, other, None, SamplingParams(presence_penalty=1, logprobs=True))
    assert run(seeded) != run(other)


def test_logprobs_are_the_models_own_under_a_mask():
    exact = LOGITS - np.logaddexp.reduce(LOGITS.astype(np.float64), axis=1, keepdims=True)
    samples = run(SamplingParams(top_logprobs=3), SamplingParams(top_logprobs=9), masks=[np.int32([6]), None])
    for row, chosen in zip(exact, samples, strict=True):
        assert chosen.token == 1 + row[1:3].argmax()
        assert chosen.logprob == pytest.approx(row[chosen.token], abs=1e-5)
        assert chosen.top == [(each, pytest.approx(row[each], abs=1e-5)) for each in np.argsort(-row)[:3]]
    scores = Sampler().score(LOGITS, range(40), 0)
    np.testing.assert_allclose([each.logprob for each in scores], exact.diagonal(), atol=1e-5)


def test_a_row_with_no_allowed_token_fails():
    assert {each.token for each in run(SamplingParams(temperature=1), masks=[np.int32([0])])} == {-1}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"top_k": -1},
        {"max_new_tokens": 1.5},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": 3},
        {"logit_bias": {-1: 0}},
        {"logprobs": 1},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        SamplingParams(**options)
