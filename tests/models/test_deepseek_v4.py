import json

import numpy as np
import pytest
import tiers
from gpu_support import running
from models.random_deepseek_v4 import FLASH, publish_v4
from models.random_models import stock_logits
from models.stepping import assert_same_logits, random_sequences

import terrazzo as tz
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.models.config import Unsupported
from terrazzo.models.loading import load_model, outline_model

# The first is past the window, the indexer's top-k, and two groups of 128.
SEQUENCES = random_sequences(270, 140, 45, 18)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    stock = publish_v4(folder)
    return folder, stock, stock_logits(stock, SEQUENCES)


def edited(folder, copy, **settings):
    """The same tensors under a changed config. A setting of None is left out."""
    config = json.loads((folder / "config.json").read_text()) | settings
    (copy / "model.safetensors").symlink_to(folder / "model.safetensors")
    (copy / "config.json").write_text(
        json.dumps({key: each for key, each in config.items() if each is not None})
    )
    return Checkpoint(copy)


def test_logits_are_those_of_transformers(published):
    folder, _, expected = published
    assert_same_logits(load_model(Checkpoint(folder)), SEQUENCES, expected)


def test_a_context_within_the_top_k_needs_no_indexer(published):
    folder, _, expected = published
    assert_same_logits(load_model(Checkpoint(folder)), [SEQUENCES[0][:27]], [expected[0][:27]])


@tiers.slow
@pytest.mark.parametrize("original_names", [True, False])
def test_what_transformers_saves_loads(published, tmp_path, original_names):
    _, stock, expected = published
    stock.save_pretrained(tmp_path, save_original_format=original_names)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES[1:], expected[1:])


@tiers.slow
@pytest.mark.parametrize(
    "settings",
    [
        {
            "expert_dtype": "fp8",
            "compress_ratios": [128, 4, 4],
            "num_hash_layers": 3,
        },  # as in the base models
        {"hc_mult": 3, "hc_sinkhorn_iters": 2, "o_lora_rank": 48, "o_groups": 4, "scoring_func": "sigmoid"},
    ],
    ids=["FP8 experts", "odd sizes"],
)
def test_other_shapes(tmp_path, settings):
    stock, sequences = publish_v4(tmp_path, **settings), SEQUENCES[1:]
    assert_same_logits(load_model(Checkpoint(tmp_path)), sequences, stock_logits(stock, sequences))


@tiers.slow
def test_the_published_attention_widths(tmp_path):
    widths = "head_dim", "qk_rope_head_dim", "index_head_dim", "index_n_heads", "sliding_window"
    settings = {key: FLASH[key] for key in (*widths, "num_attention_heads", "o_groups", "swiglu_limit")}
    stock = publish_v4(tmp_path, **settings, index_topk=32)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, stock_logits(stock, SEQUENCES))


def logprob_errors(stock, prompts, completions):
    """How far the logprob of each new token is from stock's."""
    whole = [prompt + done.token_ids for prompt, done in zip(prompts, completions, strict=True)]
    errors = []
    for done, logits in zip(completions, stock_logits(stock, whole), strict=True):
        rows = logits[-len(done.token_ids) - 1 : -1].astype(np.float64)
        wanted = rows[np.arange(len(rows)), done.token_ids] - np.logaddexp.reduce(rows, 1)
        errors += list(abs(wanted - done.logprobs))
    return np.array(errors)


@tiers.slow
def test_the_engine_resumes_a_cached_prefix_and_completes_groups_in_decode(published):
    folder, stock, _ = published
    engine = tz.Engine(folder, max_step_tokens=50, kv_cache_bytes=1 << 24)
    for prompts in [SEQUENCES[0][:215], SEQUENCES[2]], [SEQUENCES[0][:250]]:
        done = engine.generate(prompts, max_new_tokens=10, logprobs=True)
        assert logprob_errors(stock, prompts, done).max() < 1e-4
    assert done[0].cached_tokens > 128


@tiers.slow
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"kv_cache_dtype": "fp8"}])
def test_narrow_activations_and_caches(published, options):
    """Rounding changes a few tokens' experts or rows, so the typical token is judged."""
    folder, stock, _ = published
    done = tz.Engine(folder, **options).generate(SEQUENCES, max_new_tokens=20, logprobs=True)
    assert np.median(logprob_errors(stock, SEQUENCES, done)) < 0.03


@tiers.slow
@pytest.mark.parametrize("way", ["emulated gfx950", "simulated sm_90"])
def test_the_whole_model_on_a_gpu(tmp_path, way):
    settings = {"compress_ratios": [4, 128], "num_hidden_layers": 2, "compress_rate_hca": 8}
    stock, prompts = publish_v4(tmp_path, **settings, sliding_window=6, index_topk=2), random_sequences(14, 3)
    with running(way):
        engine = tz.Engine(tmp_path, device="cuda", kv_cache_bytes=1 << 20)
        done = engine.generate(prompts, max_new_tokens=3, logprobs=True)
    assert logprob_errors(stock, prompts, done).max() < 1e-3


NESTED = {
    name: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.25}
    for name, theta in (("main", 500), ("compress", 900))
}


@pytest.mark.parametrize(
    "settings",
    [
        dict.fromkeys(
            ["rope_scaling", "rope_theta", "compress_rope_theta", "qk_rope_head_dim", "sliding_window"]
        ),
        {"rope_parameters": NESTED, "rope_scaling": None},
        {"rope_parameters": NESTED},
    ],
    ids=["defaults", "newer keys", "both eras"],
)
def test_positions_are_configured_as_in_transformers(published, tmp_path, settings):
    folder, stock, _ = published
    checkpoint = edited(folder, tmp_path, **settings)
    config, model = type(stock.config).from_pretrained(tmp_path), outline_model(checkpoint)
    rotary = type(stock.model.rotary_emb)(config)
    for (window, rope, *_), name in zip(model.layer_needs, ("main", "compress", "compress"), strict=True):
        frequencies = np.frombuffer(rope.frequencies, np.float32)
        np.testing.assert_allclose(frequencies, getattr(rotary, f"{name}_inv_freq"), rtol=1e-6)
        assert (window.window, rope.gain) == (config.sliding_window, 1)


def test_only_compressed_rows_outlast_a_window(published):
    needs = outline_model(Checkpoint(published[0])).needs
    lasting = [(each.name, each.ratio) for each in needs if getattr(each, "window", 0) is None]
    assert lasting == [("compressor", 4), ("indexer", 4), ("compressor", 128)]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"n_shared_experts": 2}, Unsupported, "n_shared_experts is 2"),
        ({"norm_topk_prob": False}, Unsupported, "norm_topk_prob is"),
        ({"scoring_func": "softmax"}, Unsupported, "scoring_func has 'softmax'"),
        ({"attention_bias": True}, Unsupported, "attention_bias is True"),
        ({"head_dim": 1024}, Unsupported, "head_dim is 1024"),
        ({"compress_ratios": [0, 8, 128]}, ValueError, "compress_ratios is .* 0, 4 or 128"),
        ({"compress_ratios": [0, 4]}, ValueError, "for each of 3 layers"),
        ({"o_groups": 3}, ValueError, "o_groups is 3; it should divide the 4 heads"),
        ({"num_hash_layers": 2}, ValueError, "has no tensor model.layers.1.mlp.gate.tid2eid"),
    ],
)
def test_other_configs_are_refused(published, tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        outline_model(edited(published[0], tmp_path, **settings))
