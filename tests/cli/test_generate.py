import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from integrations import tiny_models as tiny
from integrations.adapter.model_pairs import counting_replays
from transformers import AutoTokenizer
from typer.testing import CliRunner

import terrazzo as tz
from terrazzo.cli import app
from terrazzo.engine.interactive import answer
from terrazzo.integrations.transformers.generate import generate_tokens
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.models.config import Unsupported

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


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(params=["engine", "transformers"])
def backend(request, monkeypatch):
    if request.param == "transformers":
        monkeypatch.setattr(answer, "generate_on_engine", mock.Mock(side_effect=Unsupported("a test")))
    return request.param


on_both = pytest.mark.usefixtures("backend")


@contextmanager
def decoding_as_a_graph(backend, tokens):
    """The engine runs two decode steps eagerly and records the third."""
    replaying = mock.patch.object(tz.Graph, "replay", autospec=True, side_effect=tz.Graph.replay)
    with replaying if backend == "engine" else counting_replays() as replays:
        yield
    assert replays.call_count == tokens - (4 if backend == "engine" else 1)


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)])


def report(*arguments):
    result = generate(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("options", "prompt", "lead"), [((), [1, 7, 8, 2], ""), (["--no-chat"], [7, 8], " ")]
)
def test_streams_the_greedy_answer_from_the_graph(folder, backend, caplog, options, prompt, lead):
    reference, tokens = tiny.reference_model(folder), list(prompt)
    for _ in range(6):
        tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))

    with decoding_as_a_graph(backend, 6):
        result = generate(folder, "w7 w8", "-n", 6, *options)
    assert caplog.messages == [] and ("Falling back" in result.stderr) == (backend == "transformers")
    assert result.exit_code == 0, result.output
    assert result.stdout == lead + " ".join(f"w{token}" for token in tokens[len(prompt) :]) + "\n"
    assert re.search(rf"{len(prompt)} in, 6 out.* [\d.]+ tokens/s", result.stderr)


def test_torch_has_one_thread_only_while_the_graph_decodes(folder):
    before, seen = (torch.get_num_threads(), tz.get_num_threads()), set()

    def note(text):
        seen.add((torch.get_num_threads(), tz.get_num_threads()))

    tokenizer = AutoTokenizer.from_pretrained(folder)
    for model, expected in (tz.load_model(folder), (1, before[1])), (tiny.reference_model(folder), before):
        seen.clear()
        generate_tokens(model, tokenizer, [7, 8], 3, on_text=note)
        assert seen == {expected} and (torch.get_num_threads(), tz.get_num_threads()) == before


@on_both
def test_one_token_has_no_rate(folder):
    result = report(folder, "w7", "-n", 1, "--precision", "fast", "--dtype", "bfloat16")
    assert (result["prompt_tokens"], result["new_tokens"], result["tokens_per_second"]) == (3, 1, None)


@on_both
def test_sampling_repeats_with_a_seed(folder):
    texts = [report(folder, "w7", "-n", 8, "--temperature", 2, "--seed", seed)["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@on_both
def test_extreme_temperatures(folder):
    greedy = report(folder, "w7", "-n", 4)["text"]
    for temperature in ("1e-19", "1e-40", "1e-320"):
        assert report(folder, "w7", "-n", 4, "--temperature", temperature)["text"] == greedy
    assert report(folder, "w7", "-n", 4, "--temperature", "1e300")["new_tokens"] == 4


@on_both
def test_stops_at_the_end_of_the_context(folder, caplog):
    assert report(folder, "w7 " * 60, "--no-chat")["new_tokens"] == 4
    assert caplog.messages == ["the answer was cut short at the end of the model's context, 64 tokens"]


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 36}, 72),
        ({"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}, 64),
        ({"type": "linear", "factor": 1.125}, 72),
        ({"type": "dynamic", "factor": 1.125}, 72),
    ],
)
@on_both
def test_scaled_rope_stretches_the_context(copy, scaling, context):
    config = tiny.stored_config(copy)
    del config["rope_parameters"]
    (copy / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4, "rope_scaling": scaling}))
    assert report(copy, "w7 " * (context - 3), "--no-chat")["new_tokens"] == 3


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer_config.json", "config.json"])
@on_both
def test_stops_at_a_stop_token_from_any_file(folder, copy, file):
    words = report(folder, "w7 w8", "-n", 8)["text"].split()
    stop = next(word for word in words if word != words[0])
    settings = {"eos_token": stop} if "tokenizer" in file else {"eos_token_id": int(stop[1:])}
    if "tokenizer" in file:
        (copy / "generation_config.json").write_text('{"eos_token_id": 66}')  # the base model's
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | settings))
    result = report(copy, "w7 w8", "-n", 8)
    assert (result["text"].split(), result["new_tokens"]) == (
        words[: words.index(stop)],
        words.index(stop) + 1,
    )


@pytest.mark.parametrize(
    "settings", [{"use_cache": False}, {"cache_implementation": "offloaded"}, {"output_hidden_states": True}]
)
def test_no_setting_takes_the_command_off_the_graph(folder, copy, backend, settings):
    (copy / "generation_config.json").write_text(json.dumps(settings))
    with decoding_as_a_graph(backend, 6):
        text = report(copy, "w7", "-n", 6)["text"]
    assert text == report(folder, "w7", "-n", 6)["text"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("eos_token_id", "2"),
        ("eos_token_id", [1, 2.5]),
        ("forced_eos_token_id", 999),
        ("repetition_penalty", "1.1"),
        ("no_repeat_ngram_size", "2"),
        ("bad_words_ids", [[999]]),
        ("pad_token_id", "0"),
        ("max_time", "long"),
    ],
)
@on_both
def test_a_bad_setting_is_named_with_its_file(copy, key, value):
    (copy / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 5, key: value}))
    result = generate(copy, "w7", "-n", 3, "--temperature", 1)
    assert result.exit_code == 2 and re.search(rf"generation_config\.json.*{key}", result.stderr), (
        result.stderr
    )


@on_both
def test_the_cache_that_gemma_names_is_no_cause_for_a_warning(copy, caplog):
    (copy / "generation_config.json").write_text('{"cache_implementation": "hybrid"}')
    assert (report(copy, "w7", "-n", 2)["new_tokens"], caplog.messages) == (2, [])


def test_a_rope_factor_that_is_no_number_is_blamed_on_the_config(copy, backend):
    tiny.edit_config(copy, rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": "2"})
    result = generate(copy, "w7")
    blame = ": rope_parameters: factor is '2'" if backend == "engine" else " describes no valid model"
    assert result.exit_code == 2 and f"config.json{blame}" in result.stderr


@on_both
def test_non_finite_logits_are_an_error(copy):
    name = "model.layers.0.input_layernorm.weight"
    tiny.edit_tensors(copy, {name: torch.full((192,), 6e4)})
    result = generate(copy, "w7", "--dtype", "float16")
    assert (result.exit_code, result.stdout) == (2, "")
    assert (
        "logits are NaN or infinite after 3 tokens: activations may have overflowed float16" in result.stderr
    )
    tiny.edit_tensors(copy, {name: torch.full((192,), torch.nan)})
    result = generate(copy, "w7")
    assert (result.exit_code, result.stdout) == (2, "") and name in result.stderr


@on_both
def test_a_tokenizer_of_another_model_is_refused(copy):
    words = copy / "tokenizer.json"
    words.write_text(words.read_text().replace('"w7": 7', '"w7": 700'))
    assert "gives token 700" in generate(copy, "w7").stderr


@on_both
def test_settings_that_a_model_comes_with(folder, copy):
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


@on_both
def test_files_saved_on_windows(folder, copy):
    for file in [*copy.glob("*.json"), copy / "chat_template.jinja"]:
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert report(copy, "w7", "-n", 3)["text"] == report(folder, "w7", "-n", 3)["text"]


def test_bad_input_is_one_line(folder, tmp_path, backend):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for arguments, message in [
        ((folder, "", "--no-chat"), "prompt is empty"),
        ((folder, "w7 " * 70), "context is 64"),
        ((bare, "w7"), "no tokenizer files"),
    ]:
        result = generate(*arguments)
        lines = 1 if backend == "engine" else 2  # the first says why it falls back
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", lines)
        assert message in result.stderr


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 5.0}, {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}]
)
def test_the_engine_applies_the_models_settings(copy, settings):
    (copy / "generation_config.json").write_text(json.dumps(settings))
    penalty = settings.get("repetition_penalty")
    tokens = tiny.reference_model(copy).generate(
        torch.tensor([[1, 7, 2]]), max_new_tokens=12, repetition_penalty=penalty
    )
    result = generate(copy, "w7", "-n", 12, "--temperature", 0 if penalty else 3)
    assert result.stdout.split() == [f"w{token}" for token in tokens[0, 3:]]
    assert "Falling back" not in result.stderr


def test_a_setting_that_the_engine_lacks_falls_back(folder, copy):
    first = report(folder, "w7", "-n", 1)["text"]
    (copy / "generation_config.json").write_text(json.dumps({"suppress_tokens": [int(first[1:])]}))
    result = generate(copy, "w7", "-n", 3)
    assert result.exit_code == 0 and first not in result.stdout.split()
    assert re.match(r"Falling back on transformers: .*generation_config.json: suppress_tokens", result.stderr)


def test_an_architecture_that_the_engine_lacks_falls_back(tmp_path):
    tiny.save_tokenizer(tiny.save_model(tmp_path, "gpt2"))
    result = generate(tmp_path, "w7 w8", "-n", 3)
    assert result.exit_code == 0 and len(result.stdout.split()) == 3
    assert re.match(r"Falling back on transformers: .* no architecture 'gpt2'\n", result.stderr)
    for option in (("--device", "cuda:0"), ("--head-scheme", "int8-row")):
        result = generate(tmp_path, "w7", *option)
        assert result.exit_code == 2 and f"{option[0]} needs the engine" in result.stderr


def test_the_engines_own_options(folder):
    assert report(folder, "w7", "-n", 2, "--head-scheme", "fp8-block128")["new_tokens"] == 2
    for option in ("--device", "--head-scheme"):
        result = generate(folder, "w7", option, "nonsense")
        assert result.exit_code == 2 and "nonsense" in result.stderr


def test_a_warm_start_imports_no_slow_library(folder):
    expected = generate(folder, "w7", "-n", 6).stdout
    command = [sys.executable, "-X", "importtime", "-m", "terrazzo", "generate", folder, "w7", "-n", "6"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout == expected and "tokenizers" in imported
    assert not imported & {"torch", "transformers", "ml_dtypes", "huggingface_hub", "rich"}
