import json
import re
import shutil

import pytest
import torch
from integrations import tiny_models as tiny
from typer.testing import CliRunner

from terrazzo.cli import app
from terrazzo.integrations.transformers.quantize import quantize_checkpoint

TEMPLATE = "w1 {{ messages[0].content }}{% if add_generation_prompt %} w2{% endif %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = tiny.save_model(tmp_path_factory.mktemp("source"))
    tiny.save_tokenizer(source, TEMPLATE)
    # The command is greedy even where the model prefers sampling.
    (source / "generation_config.json").write_text('{"do_sample": true, "temperature": 5.0}')
    output = tmp_path_factory.mktemp("modèle fp8")
    quantize_checkpoint(source, output, "fp8-block128")
    return output


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)])


def report(*arguments):
    result = generate(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(("options", "prompt"), [((), [1, 7, 8, 2]), (["--no-chat"], [7, 8])])
def test_streams_the_greedy_answer(folder, options, prompt):
    reference, tokens = tiny.reference_model(folder), list(prompt)
    for _ in range(6):
        tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))

    result = generate(folder, "w7 w8", "-n", 6, *options)
    assert result.exit_code == 0, result.output
    assert result.stdout == " ".join(f"w{token}" for token in tokens[len(prompt) :]) + "\n"
    assert re.search(rf"{len(prompt)} in, 6 out.* [\d.]+ tokens/s", result.stderr)


def test_one_token_has_no_rate(folder):
    result = report(folder, "w7", "-n", 1, "--precision", "fast", "--dtype", "bfloat16")
    assert (result["prompt_tokens"], result["new_tokens"], result["tokens_per_second"]) == (3, 1, None)


def test_sampling_repeats_with_a_seed(folder):
    texts = [report(folder, "w7", "-n", 8, "--temperature", 2, "--seed", seed)["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_stops_at_the_end_of_the_context(folder):
    assert report(folder, "w7 " * 60, "--no-chat")["new_tokens"] == 4


def test_settings_that_a_model_comes_with(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    arguments = "w7 w8", "-n", 24
    plain = report(folder, *arguments)

    def report_with(**settings):
        (copy / "generation_config.json").write_text(json.dumps(settings))
        return report(copy, *arguments)

    assert report_with(num_beams=3, num_return_sequences=2)["text"] == plain["text"]
    speculated = report_with(prompt_lookup_num_tokens=3)
    assert (speculated["text"], speculated["new_tokens"]) == (plain["text"], 24)
    # To match stop strings, transformers needs a tokenizer that can spell this word.
    words = copy / "tokenizer.json"
    words.write_text(words.read_text().replace('"w0"', '"abcdef"'))
    first = plain["text"].split()[0]
    assert report_with(stop_strings=[first])["text"] == first


def test_files_saved_on_windows(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for file in [*copy.glob("*.json"), copy / "chat_template.jinja"]:
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert report(copy, "w7", "-n", 3)["text"] == report(folder, "w7", "-n", 3)["text"]


def test_bad_input_is_one_line(folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for arguments, message in [
        ((folder, "", "--no-chat"), "prompt is empty"),
        ((folder, "w7 " * 70), "context is 64"),
        ((bare, "w7"), "no tokenizer files"),
    ]:
        result = generate(*arguments)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert message in result.stderr
