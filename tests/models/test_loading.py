import copy
import json
import re
from unittest import mock

import numpy as np
import pytest
import tiers
import torch
from integrations.adapter import families
from integrations.tiny_models import edit_config, edit_tensors, stored_config, stored_tensors
from models.random_deepseek_v4 import FLASH, TINY
from models.random_models import publish, random_model

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.weights import Weight
from terrazzo.host.tensors import as_dtype, numpy_dtype
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.models.catalog import HEAD, TABLE
from terrazzo.models.config import Unsupported
from terrazzo.models.divergence import prefill
from terrazzo.models.loading import load_model, outline_model
from terrazzo.models.stored import StoredWeights
from terrazzo.ops import QuantizedTensor, quantize

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
SETTINGS = families.SETTINGS | dict.fromkeys(["mixtral", "granitemoe", "gpt_oss"], EXPERTS)
SETTINGS["deepseek_v4"] = {
    key: value for key, value in (FLASH | TINY).items() if key not in ("model_type", "quantization_config")
}
QUICK = {"llama", "granitemoe", "deepseek_v32"}


def saved(folder, model_type="llama", **settings):
    model = random_model(model_type, **copy.deepcopy(SETTINGS[model_type]) | settings)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def values(matrix):
    if isinstance(matrix, QuantizedTensor):
        return matrix.dequantize()
    return matrix.view(numpy_dtype(as_dtype(matrix.dtype, "matrix"))).astype(np.float32)


def all_weights(folder, **options):
    """Each weight that the model asks for, as its scheme and its values."""
    made = []

    def noting(*arguments):
        made.append(StoredWeights(*arguments))
        return made[0]

    with mock.patch.object(StoredWeights, "load"):
        load_model(Checkpoint(folder), weights=noting, **options)
    read = {key: weight.read() for key, weight in made[0].catalog.sources.items()}
    return {key: (getattr(each, "scheme", None), values(each).tobytes()) for key, each in read.items()}


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [
        *(
            pytest.param(each, "fp8-block128", marks=() if each in QUICK else tiers.slow)
            for each in SETTINGS
            if each not in ("gpt_oss", "kimi_k2")
        ),
        *(
            pytest.param(*each, marks=tiers.slow)
            for each in [
                ("llama", "int4-group32"),
                ("mixtral", "fp8-tensor"),
                ("mixtral", "nvfp4"),
                ("mixtral", "int4-group128"),
                ("granitemoe", "fp8-tensor"),
                ("gpt_oss", "mxfp4"),
            ]
        ),
    ],
)
def test_a_scheme_gives_the_weights_that_quantize_writes(tmp_path, model_type, scheme):
    quantize_checkpoint(saved(tmp_path / "floats", model_type), tmp_path / "written", scheme)
    written = all_weights(tmp_path / "written", scheme=scheme)
    assert any(kind for kind, _ in written.values())
    assert all_weights(tmp_path / "floats", scheme=scheme) == written


def test_listed_and_stacked_experts_are_the_same(tmp_path):
    model = random_model("mixtral", **EXPERTS).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "listed")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert stored_tensors(tmp_path / "listed").keys() != stored_tensors(tmp_path / "stacked").keys()
    for layout in ("listed", "stacked"):
        experts = load_model(Checkpoint(tmp_path / layout)).layers[1].feed_forward.experts
        assert np.array_equal(
            values(experts.w1), model.model.layers[1].mlp.experts.gate_up_proj.float().detach()
        )


@pytest.mark.parametrize("is_tied", [False, True])
def test_head_scheme_quantises_only_the_output_matrix(tmp_path, is_tied):
    checkpoint = Checkpoint(saved(tmp_path, tie_word_embeddings=is_tied))
    plain, model = load_model(checkpoint), load_model(checkpoint, head_scheme="fp8-block128")
    assert (plain.head.weight is plain.embedding.table) == is_tied
    expected = quantize(checkpoint.tensors[TABLE if is_tied else HEAD].read(), "fp8-block128")
    assert np.array_equal(values(model.head.weight), expected.dequantize())
    assert np.array_equal(values(model.embedding.table), values(plain.embedding.table))


def test_a_stored_output_matrix_wins_over_the_tie(tmp_path):
    expected = all_weights(saved(tmp_path))
    edit_config(tmp_path, tie_word_embeddings=True)
    assert all_weights(tmp_path) == expected


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.", "lm_head."),
        ("", "lm_head."),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, caplog, body, head):
    publish(random_model("mistral"), tmp_path)
    expected, tensors, config = all_weights(tmp_path), stored_tensors(tmp_path), stored_config(tmp_path)
    moved = {
        re.sub(r"^lm_head\.", head, re.sub(r"^model\.", body, name)): each for name, each in tensors.items()
    }
    edit_tensors(tmp_path, dict.fromkeys(tensors) | moved | {"vision_tower.layers.0.weight": torch.ones(3)})
    outer = {"model_type": "mistral3", "quantization_config": config.pop("quantization_config")}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": config}))
    assert all_weights(tmp_path) == expected and re.search("skipped .*vision_tower", caplog.text)


def test_the_outer_config_may_tie(tmp_path):
    config = stored_config(saved(tmp_path, "mistral", tie_word_embeddings=True))
    outer = {"model_type": "mistral3", "text_config": config | {"tie_word_embeddings": False}}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert (weights := all_weights(tmp_path))[HEAD] == weights[TABLE]
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"has no tensor lm_head\.weight"):
        load_model(Checkpoint(tmp_path))


def test_tensors_that_are_skipped(tmp_path):
    expected = all_weights(saved(tmp_path))
    spare = ("model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight", "mtp.fc.weight")
    edit_tensors(
        tmp_path, dict.fromkeys([*spare, "model.layers.0.self_attn.rotary_emb.inv_freq"], torch.ones(2))
    )
    assert all_weights(tmp_path) == expected


EXPERT = "model.layers.1.block_sparse_moe.experts."


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"num_hidden_layers": 1}, {}, r"layers\.1\..* has no place in the Mixtral"),
        ({"num_hidden_layers": 3}, {}, r"has no tensor model\.layers\.2\."),
        ({"num_local_experts": 3}, {}, r"needs \[3, 160\]"),
        ({"vocab_size": 2**31 - 1}, {}, r"has shape \[67, 160\], but config.json needs \[2147483647, 160\]"),
        ({"num_attention_heads": 2**30}, {}, r"q_proj\.weight has shape"),
        ({"intermediate_size": 2**31 - 1}, {}, r"experts\.0\.w\d\.weight has shape"),
        ({"hidden_size": 10**30}, {}, "hidden_size is"),
        ({}, {f"{EXPERT}2.w3.weight": None}, r"has no tensor .*experts\.2\.w3\.weight"),
        ({}, {f"{EXPERT}4.w2.weight": torch.ones(160, 96)}, "describes 4 experts"),
        ({}, {f"{EXPERT}3.w2.weight": torch.ones(160, 96)}, "experts should be alike"),
        ({}, {f"{EXPERT}3.w2.bias": torch.ones(160)}, "has no place"),
        ({}, {"model.layers.1.self_attn.o_proj.bias": torch.ones(160)}, "has no place"),
        ({}, {"model.norm.weight": torch.ones(160, dtype=torch.int32)}, "has type I32"),
        ({}, {"language_model.lm_head.weight": torch.ones(67, 160)}, "which another tensor"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_a_matrix_is_read(tmp_path, config, tensors, message):
    edit_config(saved(tmp_path, "mixtral"), **config)
    edit_tensors(tmp_path, tensors)
    with (
        mock.patch.object(Weight, "read", side_effect=AssertionError),
        pytest.raises(ValueError, match=message),
    ):
        load_model(Checkpoint(tmp_path))


def test_an_outline_has_the_sizes_and_reads_no_matrix(tmp_path):
    with mock.patch.object(Weight, "read", side_effect=AssertionError):
        outline = outline_model(Checkpoint(saved(tmp_path)))
    assert (outline.vocab_size, outline.max_length) == (67, 1024)
    assert repr(outline.needs) == repr(load_model(Checkpoint(tmp_path)).needs)
    edit_config(tmp_path, model_type="gpt2")
    with pytest.raises(Unsupported, match="no architecture 'gpt2'"):
        outline_model(Checkpoint(tmp_path))


def test_bad_options_are_named(tmp_path):
    publish(random_model("llama"), tmp_path)
    for options, message in [
        ({"scheme": "int8-row"}, "is already in another"),
        ({"head_scheme": "fp9"}, "fp9"),
        ({"precision": "rough"}, "precision"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_model(Checkpoint(tmp_path), **options)


def test_a_subclass_reads_shards(tmp_path):
    class FirstRows(StoredWeights):
        def shard(self, name):
            return {HEAD: ([range(16)], None), "up_proj.bias": ([range(8)],)}.get(name)

    checkpoint = Checkpoint(saved(tmp_path, tie_word_embeddings=True, mlp_bias=True))
    model = load_model(checkpoint, weights=FirstRows)
    assert np.array_equal(values(model.head.weight), values(model.embedding.table)[:16])
    bias = checkpoint.tensors["model.layers.0.mlp.up_proj.bias"].read()
    assert np.array_equal(model.layers[0].feed_forward.gate_and_up[1].bias, bias[:8].astype(np.float32))


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [
        ("llama", "fp8-block128"),
        pytest.param("granitemoe", "fp8-block128", marks=tiers.slow),
        pytest.param("granitemoe", "int4-group32", marks=tiers.slow),
        pytest.param("gpt_oss", "mxfp4", marks=tiers.slow),
        pytest.param("deepseek_v32", "fp8-block128", marks=tiers.slow),
        pytest.param("deepseek_v4", "fp8-block128", marks=tiers.slow),
    ],
)
def test_int8_precision_is_close_and_leaves_the_exact_weights_alone(tmp_path, caplog, model_type, scheme):
    checkpoint, tokens = Checkpoint(saved(tmp_path, model_type)), [list(range(3, 40))]

    def logits(precision):
        model = load_model(checkpoint, scheme=scheme, head_scheme="int8-row", precision=precision)
        assert model.head.precision == "exact" and model.head.weight.scheme == "int8-row"
        return np.array(prefill(model, tokens))

    exact, rounded = logits("exact"), logits("int8")
    original = prefill(load_model(checkpoint), tokens)
    errors, of_scheme = (np.linalg.norm(each - exact, axis=1) for each in (rounded, original))
    assert np.median(errors) < np.median(of_scheme)  # a router may choose otherwise at a few positions
    assert errors.any() or "ignored on" in caplog.text
    assert "ignored for" not in caplog.text
    assert np.array_equal(logits("exact"), exact) and np.array_equal(logits("int8"), rounded)
