import json
import sys
from unittest import mock

import pytest
import torch
from integrations import tiny_models as tiny
from typer.testing import CliRunner

from terrazzo.cli import app, chat, generate
from terrazzo.cli.model_options import ModelOptions
from terrazzo.engine.interactive.answer import Generation
from terrazzo.engine.interactive.conversation import Conversation
from terrazzo.integrations.transformers.quantize import quantize_checkpoint

TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w3', 'user': 'w1', 'assistant': 'w2'}[m.role] }} {{ m.content }} "
    "{% endfor %}w2"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source, output = tiny.save_model(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("fp8")
    tiny.save_tokenizer(source, TEMPLATE)
    quantize_checkpoint(source, output, "fp8-block128")
    return output


def talk(folder, lines, *options):
    return CliRunner().invoke(app, ["chat", str(folder), *map(str, options)], input=lines)


def test_each_answer_follows_from_the_whole_conversation(folder):
    reference, tokens, expected = tiny.reference_model(folder), [3, 5], []
    for message in (7, 8), (9,):
        tokens = reference.generate(torch.tensor([[*tokens, 1, *message, 2]]), max_new_tokens=5)[0].tolist()
        expected.append(" ".join(f"w{token}" for token in tokens[-5:]))
    result = talk(folder, "w7 w8\n\n  \nw9\r\n/clear\nw7 w8", "--system", "w5", "-n", 5)
    assert (result.exit_code, result.stdout.splitlines()) == (0, [*expected, expected[0]])
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["6", "14", "6"]


def test_a_later_turn_reuses_the_earlier_ones(folder):
    model = ModelOptions(str(folder))
    conversation = Conversation(
        model.checkpoint(), model.engine, system=None, dtype="float32", max_new_tokens=4
    )
    for text in ("w7 " * 36, "w8"):
        conversation.reply(text, lambda piece, is_reasoning: None)
    assert conversation.engine.stats().cached_tokens >= 32


def test_sampling_follows_the_model_unless_told_otherwise(folder, tmp_path):
    for file in folder.iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 5.0}))
    greedy = talk(folder, "w7", "-n", 8).stdout
    texts = [talk(tmp_path, "w7", "-n", 8, "--seed", seed).stdout for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2] != greedy
    for option in (("--temperature", 0), ("--top-k", 1), ("--top-p", 1e-6), ("--min-p", 1)):
        assert talk(tmp_path, "w7", "-n", 8, *option).stdout == greedy


def test_ctrl_c_stops_only_the_answer(folder, monkeypatch):
    monkeypatch.setattr(chat, "show_text", mock.Mock(side_effect=[None, KeyboardInterrupt, *[None] * 5]))
    result = talk(folder, "w7\nw8\n", "-n", 5)
    stopped, timing = result.stderr.splitlines()
    assert (result.exit_code, stopped) == (0, "Stopped.") and timing.startswith("Tokens: 8 in, 5 out.")


def test_a_full_context_is_explained(folder):
    result = talk(folder, "w7 " * 70 + "\n" + "w7 " * 59 + "\nw8\n/clear\n" + "w9 " * 61)
    too_long, timing, full, no_room, after_clearing, _ = result.stderr.splitlines()
    assert result.exit_code == 0 and "would have 72 tokens, and the context holds 64" in too_long
    assert "61 in, 3 out" in timing and "context is full" in full and "/clear" in no_room
    assert "63 in, 1 out" in after_clearing


@pytest.mark.parametrize(
    ("markup", "pieces"),
    [
        ("</think>", ["<thi", "nk>w5", "</think>\n\nw6"]),
        (
            "<|channel|><|message|>",
            ["<|channel|>analysis<|message|>w5<|end|>", "<|channel|>final<|message|>w6"],
        ),
    ],
)
def test_reasoning_goes_to_stderr_and_stays_out_of_later_turns(tmp_path, monkeypatch, markup, pieces):
    tiny.save_tokenizer(tiny.save_model(tmp_path), f"{{# {markup} #}}{TEMPLATE}")
    prompts = []

    def scripted(engine, prompt, params, on_text, **options):
        prompts.append(prompt)
        for piece in pieces:
            on_text(piece)
        return Generation("", len(prompt), 1, 0, None)

    monkeypatch.setattr("terrazzo.engine.interactive.conversation.stream_answer", scripted)
    result = talk(tmp_path, "w7\nw8\n")
    assert (result.stdout, prompts[1]) == ("w6\nw6\n", [1, 7, 2, 6, 1, 8, 2]) and result.stderr.startswith(
        "w5\n"
    )


def test_a_model_without_a_template_is_refused(tmp_path):
    tiny.save_tokenizer(tiny.save_model(tmp_path))
    result = talk(tmp_path, "w7\n")
    assert result.exit_code == 2 and "has no chat template" in result.stderr


def test_a_terminal_gets_no_control_codes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    generate.show_text("a\x1b[2J\x07\n")
    assert capsys.readouterr().out == "a\\x1b[2J\\x07\n"
