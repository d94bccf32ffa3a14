"""`terrazzo quantize` with texts: calibration, and the KL divergence in its report."""

import copy
import json
import re
import tracemalloc

import numpy as np
import pytest
import torch
from integrations import tiny_models as tiny
from models.random_models import load_stock, random_model, stock_logits
from models.stepping import logits_in_steps, random_sequences, worst_row
from models.test_loading import SETTINGS
from tiers import slow
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.cli import app
from terrazzo.engine import passages
from terrazzo.engine.prompts import tokenizer_of
from terrazzo.models.divergence import prefill
from terrazzo.models.loading import load_model
from terrazzo.models.streamed import streamed_model

INT4 = "int4-group32"


def saved(folder, model_type="llama", **settings):
    """Token 5 is the word "w5", and token 1 starts a text."""
    model = random_model(
        model_type, **{"intermediate_size": 96} | copy.deepcopy(SETTINGS[model_type]) | settings
    )
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(67)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "w1 $A w2", special_tokens=[("w1", 1), ("w2", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def written(file, count, seed=0):
    tokens = np.random.default_rng(seed).integers(3, 67, count).tolist()
    file.write_text(" ".join(f"w{each}" for each in tokens))
    return tokens


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("source"))


def quantize(source, output, *arguments, scheme=INT4):
    arguments = source, "-o", output, "--scheme", scheme, *arguments
    return CliRunner().invoke(app, ["quantize", *map(str, arguments)])


def report_of(*arguments, **options):
    result = quantize(*arguments, "--json", **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_calibration_lowers_the_divergence_that_transformers_finds(source, tmp_path):
    written(seen := tmp_path / "seen", 1022)
    tokens = written(unseen := tmp_path / "unseen", 600, seed=1)
    plain = report_of(source, tmp_path / "plain", "--evaluate", unseen)
    report = report_of(source, tmp_path / "gptq", "--evaluate", unseen, "--calibrate", seen)
    assert (report["calibration_tokens"], report["kl_tokens"], report["kl_text"]) == (1024, 602, str(unseen))
    assert report["kl_divergence"] < 0.7 * plain["kl_divergence"] and not report["uncalibrated"]

    layouts = [
        {name: (tensor.dtype, tensor.shape) for name, tensor in tiny.stored_tensors(tmp_path / each).items()}
        for each in ("plain", "gptq")
    ]
    assert layouts[0] == layouts[1]
    sequences = [1, *tokens[:511]], [1, *tokens[511:]]
    pair = load_stock(source), AutoModelForCausalLM.from_pretrained(tmp_path / "gptq", dtype=torch.float32)
    with torch.no_grad():
        p, q = (
            torch.tensor(np.concatenate(stock_logits(each, sequences))).double().log_softmax(1)
            for each in pair
        )
    assert report["kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-3)


def test_the_end_of_the_text_is_held_out(source, tmp_path):
    text = tmp_path / "text"
    for ending in ("w11 ", "w22 "):
        written(text, 400)
        text.write_text(text.read_text() + " " + ending * 90)
        result = quantize(source, tmp_path / ending, "--calibrate", text)
        assert re.search(r"GPTQ +on 39\d tokens of the first four fifths of .*text\n", result.stdout)
        assert re.search(r"KL +0\.\d+ .* over 9\d tokens of the last fifth of .*text\n", result.stdout)
    first, second = ((tmp_path / each / "model.safetensors").read_bytes() for each in ("w11 ", "w22 "))
    assert first == second


def test_measuring_on_what_calibration_saw_is_warned_of(source, tmp_path, caplog):
    written(text := tmp_path / "text", 200)
    report_of(source, tmp_path / "output", "--calibrate", text, "--evaluate", text)
    assert "mostly repeats what calibration sees" in caplog.text


def test_the_sample_is_the_default_and_is_skipped_with_a_reason(tmp_path):
    report = report_of(source := saved(tmp_path / "source"), tmp_path / "output")
    assert report["kl_divergence"] > 0 and report["kl_text"] == "the built-in sample"
    (source / "tokenizer.json").unlink()
    result = quantize(source, tmp_path / "output", "--force")
    assert result.exit_code == 0 and re.search("KL +not measured: .* has no tokenizer.json", result.stdout)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b" \r\n", [], "holds no text"),
        ("w5 é".encode("cp1252"), [], "is not UTF-8"),
        ("w5".encode("utf-16-le"), [], "NUL bytes"),
        (b"w5 " * 1001, [], "has over 3,000 characters"),
        (b"w5 " * 100, [], "calibration needs 128"),
        (b"w5 " * 900, ["--calibration-tokens", 5], "--calibration-tokens is 5"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_text_is_one_line_and_writes_nothing(source, tmp_path, monkeypatch, content, options, message):
    monkeypatch.setattr(passages, "MAX_CHARACTERS", 3000)
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = quantize(source, tmp_path / "output", "--calibrate", tmp_path / "text", *options)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr and not (tmp_path / "output").exists()


def test_a_model_that_the_engine_lacks_is_not_calibrated(tmp_path):
    tiny.save_tokenizer(source := tiny.save_model(tmp_path / "source", "gpt_neox"))
    written(tmp_path / "text", 300)
    result = quantize(source, tmp_path / "output", "--calibrate", tmp_path / "text")
    assert result.exit_code == 2 and "only a model that Terrazzo's engine runs" in result.stderr


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_layernorm.weight", 1e30, r"inputs of .*q_proj.weight are not finite"),
        ("self_attn.q_proj.weight", torch.nan, "q_proj.weight holds NaN"),
        ("self_attn.q_proj.weight", 1e7, "q_proj.weight holds values too large for int4-group32"),
    ],
)
def test_what_overflows_is_named(tmp_path, name, value, message):
    source, name = saved(tmp_path / "source"), f"model.layers.0.{name}"
    tiny.edit_tensors(source, {name: torch.full_like(tiny.stored_tensors(source)[name], value)})
    written(tmp_path / "text", 300)
    result = quantize(source, tmp_path / "output", "--calibrate", tmp_path / "text")
    assert result.exit_code == 2 and re.search(message, result.stderr)
    assert {each.name for each in tmp_path.iterdir()} == {"source", "text"}


def test_windows_text_reads_the_same(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffé\r\nb\r\n\r\n".encode())
    assert passages.read_text(tmp_path / "text") == "é\nb"


def test_passages_come_from_all_of_a_long_text(source):
    text = "".join(f"w{word} " * 20_000 for word in (10, 20, 30, 40))
    found = passages.passages_of(text, tokenizer_of(Checkpoint(source)), 64, 4096)
    assert {(len(each), each[0]) for each in found} == {(64, 1)} and len(found) == 64
    assert {each[32] for each in found} == {10, 20, 30, 40}


@slow
@pytest.mark.parametrize("model_type", [each for each in SETTINGS if each != "kimi_k2"])
def test_every_architecture_streams_and_calibrates(tmp_path, model_type):
    checkpoint, sequences = (
        Checkpoint(source := saved(tmp_path / "source", model_type)),
        random_sequences(150, 21),
    )
    expected = np.concatenate(logits_in_steps(load_model(checkpoint), sequences, [150, 21]))
    assert worst_row(prefill(streamed_model(checkpoint), sequences), expected) < 1e-4

    written(seen := tmp_path / "seen", 2044)
    written(unseen := tmp_path / "unseen", 511, seed=1)
    scheme = "mxfp4" if model_type == "gpt_oss" else INT4
    plain = report_of(source, tmp_path / "plain", "--evaluate", unseen, scheme=scheme)
    report = report_of(source, tmp_path / "gptq", "--evaluate", unseen, "--calibrate", seen, scheme=scheme)
    assert report["kl_divergence"] < plain["kl_divergence"]
    left = "down_proj" if model_type == "gpt_oss" else "kv_b_proj|o_a_proj|wo_a"
    assert all(re.search(left, each) for each in report["uncalibrated"])


@slow
@pytest.mark.parametrize("scheme", [INT4, "int4-group128", "nvfp4", "fp8-block128", "fp8-tensor"])
@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_an_expert_that_sees_no_token_is_only_searched(tmp_path, model_type, scheme):
    source = saved(tmp_path / "source", model_type, num_hidden_layers=1)
    router = next(
        name for name in tiny.stored_tensors(source) if re.search(r"\.(gate|router.*)\.weight", name)
    )
    tiny.edit_tensors(source, {router: torch.zeros(4, 160)})  # Ties go to experts 0 and 1.
    written(tmp_path / "text", 1000)
    report_of(source, tmp_path / "plain", scheme=scheme)
    report_of(source, tmp_path / "gptq", "--calibrate", tmp_path / "text", scheme=scheme)
    plain, gptq = (
        load_model(Checkpoint(tmp_path / each)).layers[0].feed_forward.experts for each in ("plain", "gptq")
    )
    for ours, theirs in ((gptq.w1, plain.w1), (gptq.w2, plain.w2)):
        same = np.isclose(ours.dequantize(), theirs.dequantize(), rtol=1e-6, atol=0).all(axis=(1, 2))
        assert same.tolist() == [False, False, True, True]


@slow
def test_memory_does_not_grow_with_the_layers(tmp_path):
    written(tmp_path / "text", 640)
    peaks = []
    for layers in (1, 2, 16):  # The first compiles.
        source = saved(tmp_path / f"source{layers}", num_hidden_layers=layers)
        tracemalloc.start()
        report_of(source, tmp_path / f"output{layers}", "--calibrate", tmp_path / "text")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
