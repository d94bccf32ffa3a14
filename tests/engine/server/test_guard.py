"""Bad requests, bad clients, overload and failure."""

import gc
import json
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from engine.server.served import CHAT, TEXT, events_of, serving, wait_until

from terrazzo.engine.grammar import GrammarError
from terrazzo.engine.server import guard, worker
from terrazzo.engine.server import serving as life

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 1000}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_CALL = {"function": {"name": "f", "arguments": "{"}}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not valid JSON"),
        (b"[]", 400, "should be an object"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', 400, "temperature"),
        pytest.param(b"[" * 100_000, 400, "recursion", id="deep"),
        pytest.param(b"[" + b"0," * 2_000_001, 413, "commas", id="many"),
        ({"prompt": None}, 400, "prompt: Field required"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "prompt: it should be"),
        ({"prompt": [1, True]}, 400, "prompt: it should be"),
        ({"prompt": [[1], [10**30]]}, 400, "token"),
        ({"prompt": [-1]}, 400, "token"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "130 choices"),
        ({"prompt": "a" * 1024}, 400, "context_length_exceeded"),
        ({"prompt": "a" * 10**7}, 400, "context_length_exceeded"),
        ({"max_tokens": 1024}, 400, "context_length_exceeded"),
        ({"max_tokens": "3"}, 400, "max_tokens"),
        ({"max_tokens": 1000, "logprobs": 20, "n": 100}, 400, "logprobs"),
        ({"top_p": 2}, 400, "top_p"),
        ({"seed": 2**70}, 400, "seed"),
        ({"stop": [3]}, 400, "stop"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"a": 1}}, 400, "logit_bias"),
        ({"best_of": 2}, 400, "best_of"),
        ({"suffix": "b"}, 400, "suffix"),
        ({"min_tokens": 2}, 400, "'min_tokens' is not supported"),
        ({"skip_special_tokens": False}, 400, "is not supported, unless it is true"),
        (schema({"type": "colour"}), 400, "schema"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "messages.0"),
        ({"messages": [{"role": "<|im_end|>", "content": ""}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]}, 400, "arguments to f"),
        ({"messages": HELLO, "tool_choice": "required"}, 400, "no tools"),
        ({"messages": HELLO, "tool_choice": "any"}, 400, "tool_choice: it should be 'auto'"),
        ({"messages": HELLO, "tool_choice": TOOL}, 400, "not in tools"),
        ({"messages": HELLO, "tools": [TOOL, TOOL]}, 400, "same name"),
        ({"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
        ({"messages": HELLO, "reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"messages": HELLO, **schema({"$ref": "#/missing"})}, 400, "schema"),
    ],
)
def test_a_bad_request_is_told_why(client, body, status, message):
    is_chat = isinstance(body, dict) and "messages" in body
    body = {"prompt": "a", "stream": True} | body if isinstance(body, dict) and not is_chat else body
    found, answer = client.ask(CHAT if is_chat else TEXT, body)
    assert found == status and message in json.dumps(answer)
    assert set(answer["error"]) == {"message", "type", "param", "code"}
    wait_until(client.is_idle)


def test_a_refused_body_is_freed_without_the_garbage_collector(client):
    body = json.dumps({"prompt": "a", "model": "other", "user": "u" * 10**6}).encode()
    gc.disable()
    tracemalloc.start()
    try:
        assert [client.ask(TEXT, body)[0] for _ in range(20)] == [404] * 20
        assert tracemalloc.get_traced_memory()[0] < 5 * 10**6
    finally:
        tracemalloc.stop()
        gc.enable()


def test_routes_that_do_not_exist(client):
    for path, status in (("/v1/embeddings", 404), (TEXT, 405), ("/docs", 404)):
        found, answer = client.ask(path)
        assert found == status and path in answer["error"]["message"]


def test_harmless_fields_and_nulls_pass(client):
    assert client.ask(TEXT, SHORT | {"user": "u", "stop": None, "unknown": None, "store": False})[0] == 200
    defaults = {"max_tokens": 1, "min_tokens": 0, "stop_token_ids": [], "skip_special_tokens": True}
    assert client.ask(TEXT, defaults | {"prompt": "a", "suffix": ""})[0] == 200
    assert client.ask(CHAT, defaults | {"messages": HELLO, "add_generation_prompt": True})[0] == 200


def test_slow_grammars_hold_up_no_other_request(engine, monkeypatch):
    may_compile, matcher = threading.Event(), engine.grammars.matcher
    monkeypatch.setattr(engine.grammars, "matcher", lambda *given: may_compile.wait() and matcher(*given))
    with serving(engine) as client, ThreadPoolExecutor(8) as pool:
        slow = pool.map(lambda _: client.ask(TEXT, SHORT | schema({"type": "object"}))[0], range(8))
        try:
            wait_until(lambda: len(client.server.worker._jobs) == 8)
            assert client.ask(TEXT, SHORT)[0] == 200
        finally:
            may_compile.set()
        assert list(slow) == [200] * 8


def test_keys_and_web_pages(client, engine):
    assert client.ask(TEXT, SHORT, {"Origin": "null"})[0] == 403
    with serving(engine, api_key="secret") as keyed:
        for given in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer é"):
            headers = {"Authorization": given}
            assert keyed.ask(TEXT, SHORT, headers)[0] == keyed.ask("/v1/models", None, headers)[0] == 401
            assert keyed.ask("/health", None, headers) == (200, {"status": "ok"})
        assert keyed.openai.completions.create(model="tiny", prompt="a", max_tokens=1).usage.total_tokens == 2


def test_large_and_slow_bodies(client, monkeypatch):
    with client.begin(TEXT, {}, length=guard.MAX_BODY_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(99)
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 1000)
    assert client.ask(TEXT, iter([b" " * 600] * 2))[0] == 413  # chunked, with no length
    with client.begin(TEXT, {"prompt": "a" * 500}, length=999):
        assert client.ask(TEXT, SHORT)[0] == 200
        monkeypatch.setattr(guard, "MAX_HELD_BYTES", 520)
        assert client.ask(TEXT, SHORT)[0] == 429
    wait_until(lambda: client.ask(TEXT, SHORT)[0] == 200)
    monkeypatch.setattr(guard, "UPLOAD_SECONDS", 0.01)
    with client.begin(TEXT, {}, length=999) as connection:
        assert b" 408 " in connection.recv(99)


def test_headers_that_never_end(client, monkeypatch):
    monkeypatch.setattr(life, "STALL_SECONDS", 0.05)
    with socket.create_connection(client.address, timeout=120) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        assert connection.recv(1) == b""


def test_a_full_queue_and_hang_ups(engine):
    with serving(engine, max_queue=1) as client:
        client.ask(TEXT, SHORT)
        step = engine.step
        engine.step = lambda: (step(), engine.stats().running and engine.is_free.clear())[0]
        engine.is_free.clear()
        connections = [client.begin(TEXT, LONG | {"stream": index % 2 == 0}) for index in range(5)]
        wait_until(lambda: engine.stats().waiting == 5)
        engine.is_free.set()
        wait_until(lambda: engine.stats()[:2] == (1, 4) and not engine.is_free.is_set())
        status, answer = client.ask(TEXT, SHORT)
        assert (status, answer["error"]["code"]) == (429, "queue_full") and not client.is_idle()
        for connection in connections:
            connection.close()
        wait_until(
            lambda: client.metric('terrazzo_responses_total{route="/v1/completions",status="499"') == 5
        )
        engine.step = step
        engine.is_free.set()
        wait_until(client.is_idle)
        assert client.metric("terrazzo_generated_tokens_total") == 3 + 4
        assert client.ask(TEXT, SHORT | {"n": 5})[0] == 200 and client.ask(TEXT, SHORT | {"n": 6})[0] == 400
        assert client.metric("terrazzo_time_to_first_token_seconds_count") >= 6


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(worker, "MAX_UNREAD_TOKENS", 50), (life, "STALL_SECONDS", 0.1)]
)
def test_a_client_that_does_not_read_is_dropped(engine, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    with serving(engine) as client:
        client.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with client.begin(TEXT, LONG | {"n": 40, "logprobs": 20, "stream": True}):
            wait_until(lambda: engine.stats().generated_tokens and not engine.has_work)
            assert engine.stats().generated_tokens < 40_000


@pytest.mark.parametrize(("kind", "expected"), [(ValueError, 500), (GrammarError, 400)])
def test_one_failure_touches_no_other_request(engine, monkeypatch, caplog, kind, expected):
    def fail(matcher, token):
        raise kind("too complex")

    monkeypatch.setattr("terrazzo.engine.grammar.Matcher.advance", fail)
    good, bad = SHORT | {"temperature": 0, "max_tokens": 30}, LONG | schema({"type": "object"})
    with serving(engine) as client, ThreadPoolExecutor() as pool:
        engine.is_free.clear()
        answers = pool.map(lambda body: client.ask(TEXT, body), [good, bad, bad | {"stream": True}])
        wait_until(lambda: engine.stats().waiting == 3)
        engine.is_free.set()
        (_, fine), (status, failed), (_, stream) = answers
    assert fine["choices"][0]["text"] == engine.generate(["a"], 30, ignore_eos=True)[0].text
    assert "too complex" in failed["error"]["message"] and events_of(stream) == [failed]
    assert status == expected and ("too complex" in caplog.text) == (status == 500)


def test_a_broken_engine_stops_the_server(engine):
    engine.step = lambda: 1 / 0
    with serving(engine) as client:
        assert client.ask(TEXT, SHORT)[0] == 500
        wait_until(lambda: client.server.should_exit)
    assert isinstance(client.server.worker.failure, ZeroDivisionError)


@pytest.mark.parametrize(("drain_timeout", "status"), [(120, 200), (0, 503)])
def test_stopping_drains(engine, drain_timeout, status):
    with serving(engine, drain_timeout=drain_timeout) as client, ThreadPoolExecutor() as pool:
        engine.is_free.clear()
        answer = pool.submit(client.ask, TEXT, SHORT)
        wait_until(lambda: engine.has_work)
        client.server.stop()
        wait_until(lambda: not client.server.servers[0].is_serving())
        if drain_timeout:
            engine.is_free.set()
        assert answer.result()[0] == status
