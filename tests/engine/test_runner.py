"""The whole engine on small checkpoints, beside stock transformers: graphs, pools and modelled GPUs."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tiers
import torch
from models import test_deepseek_v3 as latent
from models import test_gqa_architectures as gqa
from models.random_deepseek_v4 import publish_v4
from models.random_models import publish, random_model, stock_logits
from models.stepping import random_sequences
from models.test_qwen3_next import EXPERTS, hybrid
from runtime.processes import run, write_script

import terrazzo as tz
from terrazzo.engine import runner


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, publish(random_model("llama"), folder)


def assert_same_as(stock, results, limit=1e-3):
    """Each token is stock's best, or as good, and each logprob is stock's."""
    for done in results:
        assert done.finish_reason == "length", done.error
        tokens, first = done.prompt_token_ids + done.token_ids, len(done.prompt_token_ids) - 1
        logprobs = torch.from_numpy(stock_logits(stock, [tokens])[0][:-1]).double().log_softmax(-1).numpy()
        expected = logprobs[np.arange(len(logprobs)), tokens[1:]]
        np.testing.assert_allclose(done.logprobs, expected[first:], atol=limit)
        np.testing.assert_allclose(done.logprobs, logprobs[first:].max(1), atol=limit)
        if done.prompt_logprobs:
            np.testing.assert_allclose(done.prompt_logprobs[1:], expected[:first], atol=limit)


def graphs_of(engine):
    return [each.graph for each in engine._loop.runner._decodes.values() if each.graph]


def check_conversations(folder, stock, **options):
    """A ragged batch in chunks, whose decode crosses a bucket of lengths; and then a second turn of each."""
    engine = tz.Engine(folder, max_step_tokens=100, **options)
    first = engine.generate(random_sequences(250, 150, 3), 20, logprobs=True)
    turns = [each.prompt_token_ids + each.token_ids + [5, 6, 7] for each in first]
    second = engine.generate(turns, 6, logprobs=True)
    scored = engine.generate(turns[1:], 1, logprobs=True, prompt_logprobs=True)
    assert_same_as(stock, first + second + scored)
    assert second[0].cached_tokens >= 256 and second[1].cached_tokens >= 160 and graphs_of(engine)


def test_llama(llama):
    check_conversations(*llama)


@tiers.slow
@pytest.mark.parametrize(
    "case", ["mistral", "qwen2_moe", "granitemoe", "gpt_oss", "gemma3_text", "glm4_moe", "minimax_m2"]
)
def test_architectures_on_gqa(case, tmp_path):
    check_conversations(tmp_path, gqa.published(case, tmp_path)[1])


@tiers.slow
@pytest.mark.parametrize("case", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_architectures_on_latent_attention(case, tmp_path):
    check_conversations(tmp_path, publish(latent.build(case), tmp_path, latent.QUANTIZED))


@tiers.slow
def test_deepseek_v4(tmp_path):
    check_conversations(tmp_path, publish_v4(tmp_path))


@tiers.slow
def test_qwen3_next(tmp_path):
    check_conversations(tmp_path, publish(hybrid("qwen3_next", **EXPERTS), tmp_path))


def test_preemption_and_a_bound_on_graphs(llama, monkeypatch):
    monkeypatch.setattr(runner, "MAX_GRAPHS", 2)
    engine = tz.Engine(llama[0], kv_cache_bytes=160 << 10)
    assert engine.max_context == 160
    assert_same_as(llama[1], engine.generate(random_sequences(9, 20, 14, 5), 60, logprobs=True))
    assert engine.stats().preemptions and len(engine._loop.runner._decodes) == 2


def test_a_decode_step_runs_none_of_the_models_python(llama, monkeypatch):
    engine = tz.Engine(llama[0])
    expected = engine.generate([[1, 2]], 8, logprobs=True)
    stream = engine.stream([1, 2], tz.SamplingParams(8, logprobs=True))
    updates = [next(stream)]
    monkeypatch.setattr(engine._loop.runner.model, "layers", None)
    assert [each.logprob for each in (*updates, *stream)] == expected[0].logprobs


def test_layers_and_graphs_share_their_results_memory(tmp_path):
    blocks = []
    for layers in (3, 6):
        publish(random_model("llama", num_hidden_layers=layers), tmp_path / str(layers))
        engine = tz.Engine(tmp_path / str(layers))
        engine.generate(random_sequences(40, 3), 6)
        recyclers = engine._loop.runner._eager_memory, engine._loop.runner._graph_memory
        blocks.append([sum(map(len, each._blocks.values())) for each in recyclers])
    assert blocks[0] == blocks[1] and all(blocks[0])


@tiers.slow
@pytest.mark.parametrize(
    ("options", "limit", "share"),
    [
        ({"kv_cache_dtype": "fp8"}, 0.5, 4),
        ({"dtype": "bfloat16"}, 0.2, 2),
        ({"kv_cache_dtype": "float16"}, 0.01, 2),
        ({"kv_cache_dtype": "bfloat16"}, 0.1, 2),
    ],
)
def test_narrower_caches_hold_more_tokens(llama, options, limit, share):
    engine = tz.Engine(llama[0], kv_cache_bytes=64 << 10, **options)
    assert engine.max_context == 64 * share
    assert_same_as(llama[1], engine.generate(random_sequences(70, 9), 8, logprobs=True), limit)


@tiers.slow
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_overflowing_a_float16_cache_is_an_error(projection, tmp_path):
    model = random_model("llama")
    getattr(model.model.layers[-1].self_attn, projection).weight.data[0] *= 1e7
    publish(model, tmp_path)
    for dtype, reason in (("bfloat16", "length"), ("float16", "error")):
        (done,) = tz.Engine(tmp_path, precision="int8", kv_cache_dtype=dtype).generate(random_sequences(9), 2)
        assert done.finish_reason == reason
    assert "overflow float16, choose another kv_cache_dtype" in str(done.error)


@tiers.slow
def test_only_int8_precision_defaults_to_a_float16_cache(llama):
    for options, dtype in (
        ({}, tz.float32),
        ({"precision": "int8"}, tz.float16),
        ({"precision": "int8", "kv_cache_dtype": "float32"}, tz.float32),
        ({"precision": "int8", "dtype": "bfloat16"}, tz.bfloat16),
    ):
        engine = tz.Engine(llama[0], kv_cache_bytes=64 << 10, **options)
        assert (engine.kv_cache_dtype, engine.max_context) == (dtype, 256 // dtype.itemsize)


@tiers.slow
def test_memory_is_flat_over_mixed_requests(llama, monkeypatch):
    monkeypatch.setattr(
        sys.modules["terrazzo.host.operator"], "_MAX_REPLAYS", 16
    )  # so that they level off soon
    engine, rng, sizes = tz.Engine(llama[0], max_sequences=8), np.random.default_rng(0), []
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(300):
                prompt = rng.integers(67, size=rng.integers(1, 300))
                engine.submit(prompt, tz.SamplingParams(int(rng.integers(12)), temperature=rng.choice(2) / 2))
            while engine.has_work:
                assert not any(each.error for each in engine.step())
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 2 << 20


@tiers.slow
def test_a_process_imports_neither_torch_nor_transformers(llama):
    code = (
        "import sys, terrazzo as tz; print(*tz.Engine(sys.argv[1]).generate([[1, 2]], 5)[0].token_ids, "
        "*{'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code, llama[0]], capture_output=True, text=True, check=True
    )
    assert output.stdout.split() == list(map(str, tz.Engine(llama[0]).generate([[1, 2]], 5)[0].token_ids))


def count_launches(device):
    launches, run = [], device.run
    device.run = lambda launch: (launches.append(launch), run(launch))
    return launches


@tiers.slow
@pytest.mark.parametrize("device", ["cpu", "rocm:0"])
def test_under_the_emulator(llama, device):
    engine = tz.Engine(llama[0])
    with tz.emulate("gfx950") as emulator:
        launches, engine = (
            count_launches(emulator),
            engine if device == "cpu" else tz.Engine(llama[0], device=device),
        )
        assert_same_as(llama[1], engine.generate(random_sequences(19, 3), 6, logprobs=True), 0.05)
    assert launches and graphs_of(engine)
    launches.clear()
    # Only an engine that was asked for a GPU stays on the emulator.
    assert_same_as(llama[1], engine.generate(random_sequences(19, 3), 3, logprobs=True), 0.05)
    assert bool(launches) == (device != "cpu")


@tiers.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux places memory by node")
def test_many_threads_and_nodes_change_no_bit(tmp_path):
    """Prefill and replayed decode steps through linear, moe and attention, in a process without torch."""
    sizes = {"hidden_size": 512, "vocab_size": 4099, "num_attention_heads": 16, "num_key_value_heads": 8}
    experts = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
    publish(random_model("qwen3_moe", **sizes, **experts), tmp_path)
    body = """
        from terrazzo.host import numa, threads

        def logprobs(count):
            tz.set_num_threads(count)
            prompts = np.random.default_rng(0).integers(4099, size=(3, 150))
            engine = tz.Engine(sys.argv[1], prefix_cache=False)
            runs = [engine.generate(each, 6, logprobs=True) for each in (prompts, prompts[:1])]
            return [(each.token_ids, each.logprobs) for run in runs for each in run]

        expected, cpus = logprobs(1), frozenset(os.sched_getaffinity(0))
        print(np.isfinite([each for _, each in expected]).all(), logprobs(64) == expected)
        numa.plan = lambda: numa.Plan(dict.fromkeys(range(4), cpus))
        print(logprobs(96) == expected, logprobs(193) == expected, bool(threads.refresh_pool().granted.nodes))
    """
    assert run(write_script(tmp_path, body), tmp_path) == ["True"] * 5
