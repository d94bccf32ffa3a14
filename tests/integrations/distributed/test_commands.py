"""`terrazzo serve`, `chat` and the fallback of `generate`, as processes with torchrun's environment."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import openai
import pytest
from engine.server.conftest import published  # noqa: F401
from engine.server.served import Client
from integrations import tiny_models as tiny
from integrations.distributed import groups
from integrations.distributed.groups import PATIENCE, loopback_store, torchrun_environment
from integrations.distributed.test_ranks import as_under_torchrun, text_of_one_process
from tiers import slow
from typer.testing import CliRunner

import terrazzo as tz
from terrazzo.cli import app

pytestmark = slow
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
LONG = {"prompt": "a", "max_tokens": 300, "extra_body": {"ignore_eos": True}, "logprobs": 0, "stream": True}


@pytest.fixture
def folder(published):  # noqa: F811
    return str(published[0])


@contextmanager
def started(command, **environment):
    with subprocess.Popen([sys.executable, *command], env=os.environ | environment, **PIPES) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes this on
            try:
                process.wait(60)
            finally:
                process.kill()


@contextmanager
def two_ranks(*arguments):
    """Without torchrun itself, which hides each rank's status."""
    with loopback_store() as port, ExitStack() as stack:
        shared = torchrun_environment(port) | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        yield [
            stack.enter_context(started(["-m", "terrazzo", *arguments], RANK=each, **shared)) for each in "01"
        ]


def client_of(process):
    address, _, port = process.stdout.readline().rpartition(":")
    assert address.endswith(" at http://127.0.0.1"), process.stderr.read()
    return Client(int(port))


def ending(process):
    status = process.wait(PATIENCE)
    return status, [line for line in process.stderr if "whole on every rank" not in line]


def test_the_server_answers_as_one_process_and_drains_under_torchrun(folder):
    command = [groups.__file__, "--nproc-per-node", "2", "-m", "terrazzo", "serve", folder, "--port", "0"]
    with started(command) as torchrun, client_of(torchrun).openai as client:
        prompts = ["Once upon a time", "b"]
        answer = client.completions.create(model=folder, prompt=prompts, max_tokens=12, temperature=0)
        assert [each.text for each in answer.choices] == [
            each.text for each in tz.Engine(folder).generate(prompts, 12)
        ]
        stream = client.completions.create(model=folder, **LONG)
        torchrun.send_signal(signal.SIGINT)
        assert len(list(stream)) == 300
        assert "Error: rank" not in torchrun.communicate(timeout=PATIENCE)[1]


def test_an_idle_server_outlives_the_timeout_and_any_rank_can_end_it(folder):
    # With the kernels in the cache, no rank is late for a step.
    with two_ranks("generate", folder, "a", "-n", "5", "--no-chat") as ranks:
        assert [ending(each)[0] for each in ranks] == [0, 0]
    with two_ranks("serve", folder, "--port", "0", "--rank-timeout", "10") as ranks:
        with client_of(ranks[0]).openai as client:
            time.sleep(12)
            stream = client.completions.create(model=folder, **LONG)
            ranks[1].terminate()
            assert len(list(stream)) == 300
        assert [ending(each) for each in ranks] == [(0, []), (0, [])]


@pytest.mark.parametrize(("victim", "is_busy"), [(1, False), (1, True), (0, False)])
def test_a_server_that_loses_a_rank_exits_with_one_line(folder, victim, is_busy):
    with two_ranks("serve", folder, "--port", "0") as ranks, client_of(ranks[0]).openai as client:
        if is_busy:
            stream = client.completions.create(model=folder, **LONG | {"max_tokens": 1000})
        ranks[victim].kill()
        if is_busy:
            with pytest.raises(openai.APIError, match="lost another rank"):
                list(stream)
        status, (line,) = ending(ranks[1 - victim])
        assert status == 2 and line.startswith(f"Error: rank {1 - victim} of 2 lost another rank")


def test_chat_answers_as_one_process_and_ends_on_ctrl_c(folder):
    arguments = ["chat", folder, "-n", "8", "--temperature", "0"]
    expected = CliRunner().invoke(app, arguments, "hello\nand then?\n").stdout
    with two_ranks(*arguments) as (first, second):
        first.stdin.write("hello\nand then?\n")
        first.stdin.flush()
        for _ in range(2):
            next(line for line in first.stderr if line.startswith("Tokens:"))
        for each in (first, second):
            each.send_signal(signal.SIGINT)
        assert first.wait(PATIENCE) > 128 and ending(second) == (0, [])
        assert first.stdout.buffer.read().decode() == expected and not second.stdout.read()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_generate_falls_back_on_transformers(tmp_path, is_loaded):
    """Only once the engine is loaded does rank 0 find that dynamic RoPE would be needed."""
    tiny.save_tokenizer(tiny.save_model(tmp_path, "llama" if is_loaded else "olmo2"))
    if is_loaded:
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10_000}
        config = tiny.stored_config(tmp_path) | {"rope_parameters": rope, "max_position_embeddings": 6}
        (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = [tmp_path, "w7 w8", "-n", 8, "--temperature", 2, "--seed", 5]
    first, second = as_under_torchrun(2, arguments)
    assert first[:2] == (0, text_of_one_process(*arguments)) and "Falling back" in first[2]
    assert second[:2] == (0, "") and "Falling back" not in second[2]
