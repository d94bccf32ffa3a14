"""The engine's interface, on the fake model: checks, text, threads and interrupts."""

import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiers
import tokenizers
from engine.fake_model import BOMB, POISON, VOCABULARY, FakeEngine, random_tokens
from interrupting import interrupts

import terrazzo as tz
from terrazzo.engine import sampler
from terrazzo.engine.prompts import ContextOverflow
from terrazzo.engine.request import Completion, StopStrings

LETTERS = "abcdefghijklmnopqrstu"


@pytest.fixture
def with_tokenizer(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(LETTERS)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def drain(engine):
    updates = {}
    while engine.has_work:
        for update in engine.step():
            updates.setdefault(update.request, []).append(update)
    return {request: Completion.of(each) for request, each in updates.items()}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_sequences": 0}, ValueError, "max_sequences is 0"),
        ({"max_step_tokens": None}, TypeError, "max_step_tokens is None"),
        ({"max_context": 5000}, ValueError, "the model's limit is 4,096"),
        ({"kv_cache_bytes": 100}, ValueError, "16 tokens needs a KV cache of 256 bytes"),
        (
            {"kv_cache_bytes": 1000, "max_context": 64},
            ValueError,
            "64 tokens needs a KV cache of 1,024 bytes",
        ),
        ({"kv_cache_bytes": 1e9}, TypeError, "kv_cache_bytes is"),
        ({"kv_cache_dtype": "int4"}, ValueError, "kv_cache_dtype is 'int4'"),
        ({"kv_cache_dtype": "fp8"}, ValueError, "no cache of this model"),
        ({"kv_cache_dtype": "float16"}, ValueError, "'float16', but no cache of this model"),
        ({"kv_cache_dtype": "float16", "dtype": "bfloat16"}, ValueError, "with dtype bfloat16"),
        ({"dtype": "int8"}, TypeError, "dtype is int8"),
        ({"device": "tpu"}, ValueError, "device is 'tpu'"),
        ({"prefix_cache": "no"}, TypeError, "prefix_cache is"),
        ({"config": {"eos_token_id": "2"}}, ValueError, "eos_token_id is '2'"),
    ],
)
def test_bad_options(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        FakeEngine(tmp_path, **options)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ("abc", {}, TypeError, "prompts is 'abc'; it should be a list"),
        ([1, 2], {}, TypeError, r"prompts\[0\] is 1"),
        ([[1], []], {}, ValueError, r"prompts\[1\] is empty"),
        ([[1, VOCABULARY]], {}, ValueError, "has the token 23"),
        ([[-1]], {}, ValueError, "has the token -1"),
        ([[1.0]], {}, TypeError, "holds a float"),
        ([[True]], {}, TypeError, "holds a bool"),
        ([[1] * 48], {}, ContextOverflow, "48 tokens, but the context holds 48, and one is needed"),
        (["abc"], {}, ValueError, "is a string, but .* has no tokenizer"),
        ([[1]], {"stop": "a"}, ValueError, "stop is given, but"),
        ([[1]], {"json_schema": {}}, ValueError, "needs a tokenizer"),
        ([[1]], {"logit_bias": {VOCABULARY: 1}}, ValueError, "logit_bias has the token 23"),
        ([[1]], {"temperature": -1}, ValueError, "temperature is -1"),
        ([[1]], {"beams": 2}, TypeError, "beams"),
    ],
)
def test_bad_requests_are_refused_before_any_runs(prompts, options, error, message, tmp_path):
    engine = FakeEngine(tmp_path, kv_cache_bytes=1000)
    with pytest.raises(error, match=message):
        engine.generate(prompts, **options)
    assert not engine.has_work and not engine.model.steps


def test_the_context_ends_a_text(tmp_path):
    engine = FakeEngine(tmp_path, max_context=20)
    [done] = engine.generate(np.ones((1, 15), np.int64), logprobs=True)
    assert (len(done.token_ids), done.finish_reason, done.text) == (5, "length", "")
    engine.check_result(done)
    engine.check_result(engine.generate([[2] * 20], 0, prompt_logprobs=True)[0])
    assert engine.generate([]) == [] and engine.step() == []
    assert (
        engine.stats()._asdict().items() >= {"steps": 6, "prompt_tokens": 35, "generated_tokens": 5}.items()
    )


def test_end_tokens_come_from_both_configs(with_tokenizer):
    [free] = FakeEngine(with_tokenizer).generate(["abc"], 30)
    assert free.text == "".join(LETTERS[each] for each in free.token_ids)
    end = free.token_ids[5]
    (with_tokenizer / "generation_config.json").write_text(json.dumps({"eos_token_id": [POISON, end]}))
    engine = FakeEngine(with_tokenizer, config={"text_config": {"eos_token_id": BOMB}})
    assert engine.eos_token_ids == {end, POISON, BOMB}
    [done], at = engine.generate(["abc"], 30), free.token_ids.index(end)
    assert (done.token_ids, done.text, done.finish_reason) == (
        free.token_ids[: at + 1],
        free.text[:at],
        "stop",
    )
    assert engine.generate(["abc"], 30, ignore_eos=True)[0].text == free.text


def test_no_part_of_a_stop_string_is_streamed(with_tokenizer):
    engine = FakeEngine(with_tokenizer)
    text = engine.generate(["abc"], 30)[0].text
    updates = list(engine.stream("abc", tz.SamplingParams(30, stop=[text[10:14], text[2:5] + "?"])))
    assert "".join(each.text for each in updates) == text[:10]
    assert [each.finish_reason for each in updates] == [None] * 13 + ["stop"]
    assert engine.generate(["abc"], 13, stop=text[10:14])[0].text == text[:13]


def test_stop_strings_in_random_pieces():
    rng = np.random.default_rng(0)
    for _ in range(500):
        stops = ["".join(rng.choice(list("ab"), rng.integers(2, 7))) for _ in range(2)]
        search, text, shown = StopStrings(stops), "", ""
        for at in range(8):
            text += (piece := "".join(rng.choice(list("abc"), rng.integers(3))))
            shown += search.add(piece, is_last=at == 7)
            assert search.is_found == any(each in text for each in stops)
            if search.is_found:
                break
        assert shown == text[: min(text.find(each) if each in text else len(text) for each in stops)]


def test_a_grammar_constrains_the_text_and_its_failure_is_its_own(with_tokenizer):
    pytest.importorskip("llguidance")
    engine = FakeEngine(with_tokenizer, config={"eos_token_id": 20})
    params = tz.SamplingParams(grammar="start: /[a-c]{5}d/")
    plain = engine.submit("abc", tz.SamplingParams(9, ignore_eos=True))
    good, broken = engine.submit("abc", params), engine.submit("abc", params)
    broken.matcher._matcher.consume_token(15)  # as if the parser had hit a limit
    results = drain(engine)
    assert set(results[good].text[:5]) <= set("abc") and results[good].text[5:] == "d"
    assert (results[good].finish_reason, results[broken].finish_reason) == ("stop", "error")
    engine.check_result(results[plain])
    with pytest.raises(ValueError, match="grammar"):
        engine.submit("abc", tz.SamplingParams(grammar="start: ("))


def test_a_failed_batch_changes_no_other_requests_draws(tmp_path, monkeypatch):
    engine, options = FakeEngine(tmp_path, "hybrid"), {"temperature": 1, "seed": 5, "presence_penalty": 1}
    expected, draw, calls = engine.generate([[1], [2]], 12, **options), sampler.Sampler.sample, []

    def fail_once(self, *arguments):
        calls.append(drawn := draw(self, *arguments))
        if len(calls) == 5:
            raise MemoryError
        return drawn

    monkeypatch.setattr(sampler.Sampler, "sample", fail_once)
    assert engine.generate([[1], [2]], 12, **options) == expected


def test_a_seed_gives_the_same_tokens_inside_and_outside_the_graph(tmp_path):
    engine = FakeEngine(tmp_path)
    options = {"temperature": 1.3, "top_k": 9, "top_p": 0.8, "min_p": 0.2, "seed": 1}
    alone, scored = (engine.generate([[1]], 40, logprobs=each, **options)[0] for each in (False, True))
    beside = engine.submit([1], tz.SamplingParams(40, **options))
    [greedy] = engine.generate([[1]], 40)
    engine.check_result(greedy)
    assert alone.token_ids == scored.token_ids == drain(engine)[beside].token_ids != greedy.token_ids


def test_closing_a_stream_frees_its_pages(tmp_path):
    engine = FakeEngine(tmp_path)
    stream = engine.stream([1, 2, 3])
    request = next(stream).request
    assert engine.stats().running == 1 and engine.stats().kv_cache_usage > 0
    stream.close()
    assert engine.stats()[:3] == (0, 0, 0) and not engine.has_work
    engine.abort(request)
    assert engine.step() == []


def test_threads_share_their_steps(tmp_path):
    engine, rng = FakeEngine(tmp_path, "everything", max_sequences=5), np.random.default_rng(0)
    submitted = engine.submit([5], tz.SamplingParams(7))
    batches = [[random_tokens(rng, 30) for _ in range(2)] for _ in range(12)]
    with ThreadPoolExecutor(4) as threads:
        for prompts, results in zip(
            batches, threads.map(lambda each: engine.generate(each, 15), batches), strict=True
        ):
            assert [(each.prompt_token_ids, len(each.token_ids)) for each in results] == [
                (each, 15) for each in prompts
            ]
            for each in results:
                engine.check_result(each)
    assert len(drain(engine)[submitted].token_ids) == 7
    engine.check_books()


@pytest.mark.parametrize(
    "files",
    [["loop"], pytest.param(["engine", "scheduler", "kv_cache", "pages", "request"], marks=tiers.slow)],
)
def test_ctrl_c_anywhere_leaves_the_engine_right(files, tmp_path):
    engine, rng = (
        FakeEngine(tmp_path, "everything", kv_cache_bytes=8000, max_context=99, max_step_tokens=64),
        np.random.default_rng(0),
    )
    paths = {str(Path(sampler.__file__).with_name(f"{name}.py")) for name in files}
    prompt, lost = random_tokens(rng, 47), []
    bystander = engine.submit(prompt, params := tz.SamplingParams(2))
    for _ in interrupts(lambda: engine.generate([prompt], 2), lambda code: code.co_filename in paths):
        done = drain(engine)[bystander]
        engine.check_result(done)
        engine.check_books()
        assert engine.stats()[:3] == (0, 0, 0)
        assert len(done.token_ids) == 2 or "interrupted" in str(done.error)
        lost.append(done.error is not None)
        bystander = engine.submit(prompt := random_tokens(rng, 47), params)
    assert np.mean(lost) < 0.3


def test_an_engine_is_not_queued_or_pickled(tmp_path):
    engine = FakeEngine(tmp_path)
    with tz.Stream(), pytest.raises(RuntimeError, match="cannot run in a stream"):
        engine.generate([[1]])
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(engine)
    assert not engine.has_work


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "terrazzo.engine.tokenizer", raising=False)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r"tokenizers is missing: .*\[engine\]"):
        FakeEngine(tmp_path)
