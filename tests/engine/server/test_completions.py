import json

import numpy as np
import openai
import pytest
from engine.server.served import TEXT, events_of
from models.random_models import stock_logits

GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 24}


def test_models(client):
    assert [each.id for each in client.openai.models.list()] == [client.openai.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="the model is 'tiny'"):
        client.openai.completions.create(model="other", prompt="a")


def test_batches_give_what_the_engine_does(client, engine):
    prompts = ["One", "Two, and then some more", "é中"]
    expected = engine.generate(prompts, 24)
    for given in (prompts, [engine.tokenizer.encode(each) for each in prompts]):
        answer = client.openai.completions.create(prompt=given, n=2, **GREEDY)
        assert [each.index for each in answer.choices] == list(range(6))
        found = [(each.text, each.finish_reason) for each in answer.choices]
        assert found == [(each.text, each.finish_reason) for each in expected for _ in range(2)]
        assert answer.usage.prompt_tokens == len("".join(prompts).encode())
        assert answer.usage.completion_tokens == 2 * sum(len(each.token_ids) for each in expected)
    assert answer.usage.prompt_tokens_details.cached_tokens == 16


def test_a_stream_adds_up_to_the_whole(client):
    request = {"prompt": "Once", "echo": True, "logprobs": 2, **GREEDY}
    whole = client.openai.completions.create(**request)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.openai.completions.create(**request, **options)
    parts = [each.choices[0] for each in chunks]
    assert "".join(each.text for each in parts) == whole.choices[0].text
    assert [token for each in parts for token in each.logprobs.tokens] == whole.choices[0].logprobs.tokens
    assert [each.finish_reason for each in parts] == [None] * (len(parts) - 1) + ["length"]
    assert last.choices == [] and last.usage == whole.usage and len({each.id for each in chunks}) == 1


def test_seeds_and_sampling_options_reach_the_engine(client, engine):
    options = {"temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.3}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    answer = client.openai.completions.create(
        model="tiny", prompt="a", seed=5, n=2, logit_bias={"70": 4}, extra_body=extra, **options
    )
    expected = [engine.generate(["a"], 16, seed=n, logit_bias={70: 4}, **options, **extra)[0] for n in (5, 6)]
    assert [each.text for each in answer.choices] == [each.text for each in expected]
    assert expected[0].text != expected[1].text


def test_a_stop_string_is_never_streamed(client):
    text = client.openai.completions.create(prompt="Stop", **GREEDY).choices[0].text
    stop = text[9:12]
    events = events_of(client.ask(TEXT, {"prompt": "Stop", "stop": [stop], "stream": True, **GREEDY})[1])
    assert "".join(each["choices"][0]["text"] for each in events) == text[: text.index(stop)]
    assert events[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_the_requests_of_lm_eval(client, engine, published, max_tokens):
    prompts = [
        engine.generate([each], 5)[0] for each in ("Question: é?", "A longer question, and its answer:")
    ]
    prompts = [each.prompt_token_ids + each.token_ids for each in prompts]
    request = {
        "model": "tiny",
        "prompt": prompts,
        "temperature": 0,
        "logprobs": 1,
        "seed": 1234,
        "echo": True,
    }
    choices = client.ask(TEXT, request | {"max_tokens": max_tokens})[1]["choices"]
    for choice, prompt, logits in zip(choices, prompts, stock_logits(published[1], prompts), strict=True):
        expected = logits - np.logaddexp.reduce(logits.astype(np.float64), 1, keepdims=True)
        (first, *found), tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"][1:]
        tokens = [*prompt[1:], *[logits[-1].argmax()] * max_tokens]
        assert first is None and len(found) == len(tokens)
        np.testing.assert_allclose(found, expected[range(len(tokens)), tokens], atol=1e-3)
        is_greedy = [each == max(top.values()) for each, top in zip(found, tops, strict=True)]
        assert is_greedy == list(logits.argmax(1)[: len(tokens)] == tokens) and any(is_greedy)
    request = {"prompt": prompts, "model": "tiny", "max_tokens": 8, "temperature": 0, "seed": 1234}
    choices = client.ask(TEXT, request | {"stop": ["\n", "<|im_end|>"]})[1]["choices"]
    assert [each["text"] for each in choices] == [
        each.text for each in engine.generate(prompts, 8, stop="\n")
    ]


def test_offsets_and_the_names_of_partial_characters(client):
    answer = client.openai.completions.create(
        model="tiny", prompt="aé<|im_end|>b", max_tokens=0, echo=True, logprobs=0
    )
    (choice,) = answer.choices
    assert choice.text == "aé<|im_end|>b" and answer.usage.completion_tokens == 0
    assert choice.logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "<|im_end|>", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 12]


def test_a_schema(client):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], {"a": None}]}}}
    answer = client.ask(TEXT, {"prompt": "a", "max_tokens": 500, "response_format": wanted})[1]
    assert json.loads(answer["choices"][0]["text"]) in ([1], {"a": None})
