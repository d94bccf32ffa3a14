"""`terrazzo serve` itself."""

import socket
import sys

import pytest
import tiers
from engine.server.served import TEXT
from engine.server.soak import serve_command, soak
from typer.testing import CliRunner

from terrazzo.cli import app
from terrazzo.engine import server


def refusal(*options):
    result = CliRunner().invoke(app, ["serve", "/no/such/model", *options])
    assert result.exit_code == 2
    return result.stderr


def test_bad_options_are_refused_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1, port {port}: Address already in use" in refusal(
            "--port", str(port)
        )
    assert "API key" in refusal("--api-key", "")
    assert "did you mean hermes" in refusal("--tool-format", "herme")
    assert "--host is empty" in refusal("--host", "")


@pytest.mark.parametrize(
    ("source", "message"),
    [("", "never reads `messages`"), ("{{ messages }}\n{% if %}", "line 2"), ("{{ messages | f }}", "'f'")],
)
def test_a_bad_template_is_refused_before_the_model_is_read(source, message, tmp_path):
    (tmp_path / "template").write_text(source)
    assert message in refusal("--chat-template", str(tmp_path / "template"))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "terrazzo.engine.server.serving")
    monkeypatch.delattr(server, "serving")
    assert "[serve]" in refusal()


@tiers.slow
def test_a_served_process_drains_on_sigterm(published):
    with serve_command(published[0], TERRAZZO_API_KEY="secret") as (process, client):
        assert client.ask(TEXT, {"prompt": "a"}, {"Authorization": ""})[0] == 401
        options = {"max_tokens": 1000, "extra_body": {"ignore_eos": True}, "logprobs": 0}
        stream = client.openai.completions.create(model=str(published[0]), prompt="a", stream=True, **options)
        process.terminate()
        assert len(list(stream)) == 1000 and process.wait(120) == 0
        with pytest.raises(ConnectionRefusedError):
            client.ask("/health")


@tiers.slow
def test_a_served_process_survives_a_thousand_mixed_requests(published, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # Else each thread's high-water mark would hide a small leak.
    # Operators keep a replay for each size of step, up to a bound. With short steps they soon have them all.
    outcomes, megabytes, files = soak(published[0], kv_cache_bytes=1 << 20, max_step_tokens=32)
    assert set(outcomes) == {"right", "refused", "hung up"} and outcomes.total() == 1000
    assert megabytes[-1] - megabytes[1] <= 16 and files[-1] <= files[0] + 2
