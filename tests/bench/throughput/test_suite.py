import json
import os
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from bench.throughput import fake_llama
from integrations import tiny_models as tiny
from tiers import slow
from typer.testing import CliRunner

from terrazzo.bench.throughput import summary
from terrazzo.bench.throughput.cases import CASES, Case
from terrazzo.bench.throughput.ours import TimedEngine
from terrazzo.cli import app

pytestmark = pytest.mark.usefixtures("quick_bench")

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size": 64}
TABLE, ATTENTION = tiny.VOCABULARY * 192, 2 * 192 * 192 + 2 * 96 * 192
WEIGHTS = 2 * (ATTENTION + 3 * 331 * 192) + TABLE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.save_tokenizer(folder := tiny.save_model(tmp_path_factory.mktemp("model")))
    return folder


@pytest.fixture(scope="module")
def quantized(folder, tmp_path_factory):
    output = tmp_path_factory.mktemp("quantized") / "model"
    done = CliRunner().invoke(app, ["quantize", str(folder), "-o", str(output)])
    assert done.exit_code == 0, done.output
    return output


@pytest.fixture
def short_cases(monkeypatch):
    for name, prompt in {"prefill": 40, "decode": 0, "context": 48, "batch": 8}.items():
        monkeypatch.setitem(CASES, name, replace(CASES[name], prompt=prompt, steps=min(CASES[name].steps, 5)))


def bench(*options):
    return CliRunner().invoke(app, ["bench", "--threads", "1", *map(str, options)])


def report_of(*options):
    result = bench(*options, "--rounds", 1, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.usefixtures("short_cases")
def test_every_case_is_judged_against_the_better_peer(folder, tmp_path, gguf):
    slower = fake_llama.build(tmp_path / "slower", weights=WEIGHTS + TABLE, record={"model_type": "\x1b[2J"})
    faster = fake_llama.build(tmp_path / "faster", weights=WEIGHTS + TABLE, is_ik=True, rates={"01": 5e6})
    options = "--model", folder, "--gguf", gguf, "--llama-bench", slower, "--llama-bench", faster
    report = report_of(*options)
    assert list(report["cases"]) == ["prefill", "decode", "context", "batch"]
    for case, goal in zip(report["cases"].values(), report["goals"], strict=True):
        assert case["best_setups"]["ik_llama.cpp"] == "-fa 0 -rtr 1"
        assert goal["value"] == pytest.approx(case["tokens_per_second"]["terrazzo"] / 5e6)
        assert (goal["target"], goal["met"]) == ("1x", False)
    if hasattr(os, "sched_getaffinity"):
        assert {each["cores"] for each in fake_llama.calls(faster)} == {len(os.sched_getaffinity(0))}
    text = bench(*options, "--cases", "decode", "--rounds", 1).stdout
    assert "-fa 0 -rtr 1" in text and "4.50" in text and "\x1b[2J" not in text and "Prefill" not in text


@pytest.mark.usefixtures("short_cases")
def test_the_share_of_bandwidth_needs_no_peer(folder, monkeypatch):
    monkeypatch.setattr(summary, "LARGE_MODEL", WEIGHTS)
    report = report_of("--model", folder, "--peers", "none", "--cases", "decode")
    (goal,), footprint = report["goals"], report["footprint"]
    assert footprint["weights"] == WEIGHTS and 8 < footprint["bits_per_weight"] < 10
    assert goal["value"] == pytest.approx(footprint["nbytes"] * report["cases"]["decode"]["rates"][0] / 30e9)


def test_a_prefill_is_computed_in_full_and_a_context_is_reused(folder):
    engine = TimedEngine(folder, "fp8-block128")
    for seed in range(2):
        engine.rate(Case("prefill", 48, 0), seed)
    assert engine.stats()[-4:-1] == (96, 0, 2)
    for seed in range(2):
        engine.rate(Case("context", 49, 5), seed)
    assert engine.stats()[-4:-1] == (96 + 98, 48, 2 + 12)


@slow
@pytest.mark.usefixtures("short_cases")
def test_a_peer_whose_sequences_share_their_experts_meets_equal_sequences(tmp_path, gguf):
    folder = tiny.save_model(tmp_path / "model", "granitemoe", **EXPERTS)
    weights = sum(each.numel() for each in tiny.stored_tensors(folder).values())
    options = ["--model", folder, "--gguf", gguf, "--cases", "batch"]
    for name, is_ik in (("first", False), ("second", True)):
        options += ["--llama-bench", fake_llama.build(tmp_path / name, weights=weights, is_ik=is_ik)]
    rivals = {name: list(case["best_setups"]) for name, case in report_of(*options)["cases"].items()}
    assert rivals == {"batch": ["llama.cpp"], "uniform-batch": ["ik_llama.cpp"]}


def test_a_quantised_checkpoint_is_timed_as_it_is_stored(quantized, text):
    options = "--model", quantized, "--peers", "none", "--cases", "none"
    assert "needs the float model, as --original" in bench(*options, "--text", text).stderr
    report = report_of(*options)
    assert report["scheme"] is None and report["footprint"]["bits_per_weight"] < 10


@pytest.fixture
def text(tmp_path):
    words = np.random.default_rng(0).integers(tiny.VOCABULARY, size=150)
    (file := tmp_path / "text.txt").write_text(" ".join(f"w{each}" for each in words))
    return file


def stock_log_probabilities(folder, tokens):
    with torch.no_grad():
        return tiny.reference_model(folder)(tokens).logits[:, 32:63].double().log_softmax(-1).numpy()


def test_both_sides_diverge_from_one_reference_on_the_same_tokens(folder, quantized, tmp_path, gguf, text):
    peer = fake_llama.build(tmp_path / "build", weights=WEIGHTS)
    broken = fake_llama.build(
        tmp_path / "broken", weights=WEIGHTS, code="assert 'kl_divergence' not in dir()"
    )
    options = ["--model", quantized, "--original", folder, "--text", text, "--cases", "none", "--gguf", gguf]
    quality = report_of(*options, "--llama-bench", peer, "--llama-bench", broken)["quality"]
    tokens = torch.tensor([int(each[1:]) for each in text.read_text().split()[:128]]).reshape(2, 64)
    p, q = (stock_log_probabilities(each, tokens) for each in (folder, quantized))
    ours = pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=0.01)
    assert quality["from_original"] == {"terrazzo": ours, "llama.cpp": 0.123456}
    assert (quality["tokens"], quality["from_exact"], [*quality["failures"]]) == (62, None, ["llama.cpp #2"])

    base = peer.with_name("base").read_bytes()
    assert struct.unpack_from("8s3i128i", base) == (b"_logits_", 64, 67, 2, *tokens.flatten().tolist())
    rows = np.frombuffer(
        base, [("scale", "f4", (1,)), ("offset", "f4", (1,)), ("codes", "u2", 68)], offset=532
    )
    stored = rows["scale"] * rows["codes"][:, :67] + rows["offset"]
    np.testing.assert_allclose(stored, p.reshape(62, 67), atol=2e-4)


@slow
def test_int8_has_the_higher_goal_and_a_bound_on_what_it_adds(tmp_path, gguf, text):
    tiny.save_tokenizer(folder := tiny.save_model(tmp_path / "model", max_position_embeddings=128))
    peer = fake_llama.build(tmp_path / "build", weights=WEIGHTS)
    options = "--model", folder, "--text", text, "--cases", "decode", "--gguf", gguf, "--llama-bench", peer
    report = report_of(*options, "--precision", "int8", "--head-scheme", "int8-row")
    assert report["kv_cache_dtype"] == "float16"
    speed, added = report["goals"]
    assert (speed["target"], added["target"], added["met"]) == ("1.25x", "under 0.005", True)
    assert added["value"] == report["quality"]["from_exact"] < report["quality"]["from_original"]["terrazzo"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--precision fast", "--precision needs --model, with either --llama-bench or --peers none"),
        ("--gguf GGUF", "--gguf needs --model"),
        ("--llama-bench PEER", "--llama-bench and --gguf go together"),
        ("--llama-bench PEER --peers none", "leave out --peers"),
        ("--peers none --cases prefil", "did you mean prefill?"),
        ("--peers none --original x", "which needs --text"),
        ("--peers none --text GGUF", "is too short; --text needs at least 64 tokens"),
        ("--llama-bench PEER --gguf GGUF --cases none --text GGUF", "needs llama-perplexity beside"),
        ("--peers none --rounds 0", "--rounds is 0"),
        ("--peers none --cases context", "a context of 64 tokens, and the case context needs 2,113"),
        ("--llama-bench PEER --gguf GGUF", "has no llama-batched-bench; build it, or leave batch out"),
        ("--llama-bench PEER --gguf GGUF --cases none", "has 1,000 weights, and"),
    ],
)
def test_bad_options_are_named_before_anything_is_timed(folder, tmp_path, gguf, options, message):
    paths = {"PEER": fake_llama.build(tmp_path / "build", programs=["llama-bench"]), "GGUF": gguf}
    result = bench("--model", folder, *(paths.get(each, each) for each in options.split()))
    assert result.exit_code == 2 and message in result.stderr and "warming up" not in result.stderr
