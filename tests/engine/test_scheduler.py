"""Scheduling and the KV cache, on a fake model that any wrong or stale page gives away."""

from collections import defaultdict

import numpy as np
import pytest
import tiers
from engine.fake_model import BOMB, KINDS, POISON, VOCABULARY, FakeEngine, FakeModel, random_tokens

import terrazzo as tz
from terrazzo.engine.cache_layout import cache_groups
from terrazzo.engine.request import Completion

every_kind = pytest.mark.parametrize("kind", KINDS)


def least_bytes(kind, context, chunk):
    return sum(each.peak(context, chunk) * each.page_bytes for each in cache_groups(FakeModel(kind).needs))


def random_prompt(rng, earlier, context):
    """Something new, or all or the start of an earlier text and then perhaps more."""
    start = earlier[rng.integers(len(earlier))] if earlier and rng.random() < 0.8 else []
    start = start[: rng.integers(len(start) + 1)] if rng.random() < 0.4 else start
    prompt = start + random_tokens(rng, rng.choice([0, 1, 5, 40, 130]))
    return prompt[: context - 1] or [0]


def run_traffic(folder, kind, seed):
    rng = np.random.default_rng(seed)
    context, chunk = 260, int(rng.choice([7, 33, 64, 300]))
    budget = int(least_bytes(kind, context, chunk) * rng.choice([1, 1.3, 2.5, 8]))
    options = {"max_step_tokens": chunk, "max_sequences": int(rng.choice([2, 5, 64]))}
    engine = FakeEngine(
        folder, kind, kv_cache_bytes=budget, prefix_cache=bool(seed % 7 != 6), **options, max_context=context
    )
    assert engine.stats().kv_cache_bytes <= budget

    updates, texts, live, aborted, left = defaultdict(list), [], [], set(), 25
    for _ in range(10_000):
        while left and rng.random() < 0.15:
            prompt, left = random_prompt(rng, texts, context), left - 1
            texts.append(prompt)
            if rng.random() < 0.1:
                prompt = [*prompt[:-1], int(rng.choice([POISON, BOMB]))]
            new = int(rng.choice([0, 1, 6, 45]))
            logprobs, is_scored = (rng.random(2) < [0.5, 0.15]).tolist()
            params = tz.SamplingParams(new, logprobs=logprobs, prompt_logprobs=is_scored)
            live.append(engine.submit(prompt, params))
        if live and rng.random() < 0.02:
            aborted.add(victim := live[rng.integers(len(live))])
            engine.abort(victim)
        for update in engine.step():
            updates[request := update.request].append(update)
            assert request in live
            if update.finish_reason is not None:
                live.remove(request)
                engine.check_result(done := Completion.of(updates[request]))
                last, wanted = request.prompt_token_ids[-1], request.params.max_new_tokens
                if request in aborted:
                    assert done.finish_reason == "abort"
                elif last == BOMB or (last == POISON and wanted):
                    assert done.finish_reason == "error" and not done.token_ids
                else:
                    assert done.finish_reason == "length", done.error
                    assert len(done.token_ids) == min(wanted, context - len(done.prompt_token_ids))
                    assert (done.prompt_logprobs is not None) == request.params.prompt_logprobs
                    texts += [done.prompt_token_ids + done.token_ids] * (last < POISON)
        engine.check_books()
        if not left and not engine.has_work:
            break
    assert not left and not live and engine.stats()[:3] == (0, 0, 0)
    assert max(map(sum, engine.model.steps)) <= chunk
    assert max(map(len, engine.model.steps)) <= options["max_sequences"]
    return engine.stats()


@every_kind
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 14), marks=tiers.slow)], ids=["few", "many"]
)
def test_mixed_traffic_is_right_and_leaks_nothing(kind, seeds, tmp_path):
    assert sum(run_traffic(tmp_path, kind, seed).cached_tokens for seed in seeds)


@pytest.mark.parametrize("kind", ["full", "compressed", "hybrid", "everything"])
def test_preempted_requests_finish_and_keep_their_seeds(kind, tmp_path):
    prompts = [[token] for token in range(5)]
    options = {"max_new_tokens": 190, "temperature": 1, "seed": 3, "frequency_penalty": 0.1}
    limits = {"max_context": 200, "max_step_tokens": 16}
    tight = FakeEngine(tmp_path, kind, kv_cache_bytes=2 * least_bytes(kind, 200, 16), **limits)
    roomy = FakeEngine(tmp_path, kind, **limits)
    results = [[each.token_ids for each in engine.generate(prompts, **options)] for engine in (tight, roomy)]
    assert results[0] == results[1] and roomy.stats().preemptions == 0
    assert 0 < tight.stats().preemptions < 15


@every_kind
def test_a_second_turn_computes_little_more_than_its_new_tokens(kind, tmp_path):
    engine, rng = FakeEngine(tmp_path, kind), np.random.default_rng(0)
    prompt = random_tokens(rng, 1000)
    [first] = engine.generate([prompt], 37)
    # The whole conversation; one whose template has rewritten the answer; and another question.
    for known, at_least in ((prompt + first.token_ids, 1024), (prompt[:-3], 992), (prompt[:-30], 944)):
        [second] = engine.generate([known + random_tokens(rng, 20)], 3, logprobs=True)
        engine.check_result(second)
        assert at_least <= second.cached_tokens <= len(known)


@every_kind
def test_prompts_in_flight_compute_their_common_prefix_once(kind, tmp_path):
    engine, rng = FakeEngine(tmp_path, kind), np.random.default_rng(0)
    common = random_tokens(rng, 700)
    results = engine.generate([common + random_tokens(rng, 200) for _ in range(3)], 3, logprobs=True)
    assert [each.cached_tokens for each in results] == [0, 688, 688]
    for each in results:
        engine.check_result(each)


@every_kind
def test_a_shared_system_prompt_is_found_by_the_third_request(kind, tmp_path):
    engine, rng = FakeEngine(tmp_path, kind), np.random.default_rng(0)
    system = random_tokens(rng, 320)
    for _ in range(3):
        [done] = engine.generate([system + random_tokens(rng, 300)], 2)
    assert done.cached_tokens >= 256
    engine.check_result(done)


def test_a_window_needs_no_memory_for_the_tokens_that_have_left_it(tmp_path):
    engine = FakeEngine(tmp_path, "window", kv_cache_bytes=least_bytes("full", 128, 64), max_step_tokens=64)
    assert engine.max_context == 4096
    engine.check_result(engine.generate([random_tokens(np.random.default_rng(0), 4000)], 40)[0])


def test_the_least_recently_used_prefix_goes_first(tmp_path):
    engine = FakeEngine(tmp_path, kv_cache_bytes=least_bytes("full", 13 * 16, 512))
    a, b, c, d = ([token] * 65 for token in range(4))
    cached = [engine.generate([each], 1)[0].cached_tokens for each in (a, b, c, a, d, a, c, b)]
    assert cached == [0, 0, 0, 64, 0, 64, 64, 0]


@pytest.mark.parametrize("kind", ["mixed", "hybrid"])
def test_resident_memory_levels_off_unless_a_budget_is_given(kind, tmp_path):
    rng, touched = np.random.default_rng(0), []
    for options in ({}, {"kv_cache_bytes": 1 << 20}):
        engine = FakeEngine(tmp_path, kind, **options)
        for _ in range(2):
            for _ in range(20):
                engine.generate([random_tokens(rng, 500)], 1)
            touched.append(sum(pool.touched for pool in engine.cache.pools))
    assert touched[0] == touched[1] < touched[2] < touched[3]


def test_decode_goes_on_beside_a_long_prefill(tmp_path):
    engine = FakeEngine(tmp_path, max_step_tokens=32)
    short = engine.submit([1, 2], tz.SamplingParams(20))
    engine.submit([3] * 100, tz.SamplingParams(2))
    assert all(short in [each.request for each in engine.step()] for _ in range(6))
    assert engine.model.steps == [[2, 30], [1, 31], [1, 31], [1, 8], [1, 1], [1]]


def test_scoring_a_prompt_holds_few_logits(tmp_path, monkeypatch):
    monkeypatch.setattr("terrazzo.engine.loop.MAX_LOGITS", 10 * VOCABULARY)
    engine, prompt = FakeEngine(tmp_path), random_tokens(np.random.default_rng(0), 95)
    engine.generate([prompt], 1)
    engine.model.steps.clear()
    [done] = engine.generate([prompt], 2, prompt_logprobs=True, top_logprobs=3)
    engine.check_result(done)
    assert max(map(sum, engine.model.steps)) == 10 and done.cached_tokens == 0
    assert [each and len(each) for each in done.prompt_top_logprobs] == [None] + [3] * 94


def test_nothing_that_gave_nan_is_reused(tmp_path, caplog):
    engine = FakeEngine(tmp_path)
    [failed] = engine.generate([[1] * 40 + [POISON]], 1)
    assert isinstance(failed.error, FloatingPointError) and "NaN" in caplog.text
    assert engine.generate([[1] * 41], 1)[0].cached_tokens == 0
