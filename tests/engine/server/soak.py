"""Mixed requests, with hang-ups and bad ones, to `terrazzo serve` in a process of its own.

For a real model: `PYTHONPATH=tests python -m engine.server.soak MODEL [REQUESTS]`.
"""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
from engine.server.served import CHAT, TEXT, Client, events_of, wait_until

from terrazzo.engine.chat_template import load_chat_template
from terrazzo.engine.engine import Engine

WORDS = [
    "the",
    "a",
    "cat",
    "sat",
    "on",
    "what",
    "is",
    "why",
    "blue",
    "sky",
    "tell",
    "me",
    "about",
    "é",
    "中文",
    "🙂",
    "one",
    "two",
    "three",
]
SCHEMA = {"type": "object", "properties": {"is_so": {"type": "boolean"}}, "additionalProperties": False}
BAD = [b"{", b"[" * 9999, b'{"prompt": "\\ud800"}', {"prompt": [-1]}, {"prompt": "a b " * 10**5}]
BAD.append(
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}
)
CASES, CLIENTS = 40, 16


@contextmanager
def serve_command(model, *options, **environment):
    command = [sys.executable, "-m", "terrazzo", "serve", str(model), "--port", "0", *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            address, _, port = process.stdout.readline().rpartition(":")
            assert address.endswith(" at http://127.0.0.1")
            yield process, Client(int(port), environment.get("TERRAZZO_API_KEY"))
        finally:
            process.kill()


def make_case(engine, template, draw):
    """A path, a body, and what the engine gives for it when it runs alone."""
    text = "Here is a start that many prompts share. " * draw.choice([0, 4])
    text += " ".join(draw.choices(WORDS, k=draw.randint(1, 30)))
    options = {
        "temperature": draw.choice([0, 0, 0.8]),
        "seed": draw.randrange(99),
        "stop": draw.choice([[], ["e"]]),
    }
    count = draw.randint(1, 16)
    body = {"max_tokens": count, **options}
    if draw.random() < 0.5:
        messages = [{"role": "user", "content": text}]
        (alone,) = engine.generate([template.encode(messages)], count, continues_prompt=False, **options)
        return CHAT, body | {"messages": messages}, alone
    if draw.random() < 0.3:
        options["json_schema"] = SCHEMA
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    return (
        TEXT,
        body | {"prompt": text, "logprobs": draw.choice([None, 2])},
        engine.generate([text], count, **options)[0],
    )


def text_of(choice):
    return (
        choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content", "")
    )


def send(client, cases, seed):
    """Make one request, and name its outcome."""
    draw = random.Random(seed)
    (path, body, alone), kind, streams = draw.choice(cases), draw.random(), draw.random() < 0.5
    if kind < 0.15:
        return "refused" if client.ask(TEXT, draw.choice(BAD))[0] == 400 else "wrong"
    if kind < 0.3:
        with client.begin(
            path, body | {"max_tokens": 200, "ignore_eos": True, "stream": streams}
        ) as connection:
            connection.recv(draw.randint(1, 999)) if streams else None
            time.sleep(draw.choice([0, 0.002, 0.02]))
        return "hung up"
    status, answer = client.ask(path, body | {"stream": streams, "stream_options": {"include_usage": True}})
    if status != 200:
        return "lost"
    parts = events_of(answer) if streams else [answer]
    choices = [choice for part in parts for choice in part["choices"]]
    found = (
        "".join(map(text_of, choices)),
        choices[-1]["finish_reason"],
        parts[-1]["usage"]["completion_tokens"],
    )
    return "right" if found == (alone.text, alone.finish_reason, len(alone.token_ids)) else "wrong"


def soak(model, requests=1000, kv_cache_bytes=64 << 20, max_step_tokens=512):
    """Return the outcomes' counts, and the server's resident MB and open files after each fifth of them."""
    engine, draw = Engine(model, kv_cache_bytes=kv_cache_bytes, prefix_cache=False), random.Random(0)
    template = load_chat_template(engine.checkpoint.folder, engine.tokenizer)
    cases = [make_case(engine, template, draw) for _ in range(CASES)]
    outcomes, megabytes, files = Counter(), [], []
    options = "--kv-cache-bytes", str(kv_cache_bytes), "--max-sequences", "8"
    options += "--max-step-tokens", str(max_step_tokens)
    with serve_command(model, *options) as (process, client), ThreadPoolExecutor(CLIENTS) as pool:
        for fifth in range(5):
            outcomes.update(pool.map(lambda seed: send(client, cases, seed), range(fifth, requests, 5)))
            wait_until(client.is_idle)
            megabytes.append(psutil.Process(process.pid).memory_info().rss >> 20)
            files.append(psutil.Process(process.pid).num_fds())
        process.terminate()
        assert process.wait(120) == 0
    return outcomes, megabytes, files


if __name__ == "__main__":
    print(*soak(sys.argv[1], *map(int, sys.argv[2:])), sep="\n")
