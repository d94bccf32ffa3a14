"""The formats that some publishers use in place of DeepSeek's FP8 blocks, beside stock transformers."""

import json

import numpy as np
import pytest
import tiers
import torch
from integrations.tiny_models import edit_tensors, stored_config, stored_tensors
from models import test_deepseek_v3, test_gqa_architectures
from models.random_models import PROJECTIONS, publish_as, random_model, stock_logits, to_fp8
from models.stepping import assert_same_logits, random_sequences

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.models.loading import load_model

SEQUENCES = random_sequences(45, 23, 18)


def in_blocks(weight):
    codes, scale, values = to_fp8(weight)
    return {"weight": codes, "weight_scale_inv": scale}, values


def by_row(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def by_tensor(weight):
    scale = (weight.abs().max() / 440).bfloat16()
    codes = (weight / scale).to(torch.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale_inv": scale, "activation_scale": torch.tensor(0.1).bfloat16()}
    return parts, codes.float() * scale


def in_int4(weight):
    """Groups of 32, with eight codes to a word, each with 8 added."""
    groups = weight.unflatten(1, (-1, 32))
    scale = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
    codes = (groups / scale).round().clamp(-8, 7)
    words = ((codes.long() + 8).reshape(len(weight), -1, 8) << 4 * torch.arange(8)).sum(2).int()
    shape = torch.tensor(np.int32(weight.shape))
    parts = {"weight_packed": words, "weight_scale": scale[..., 0], "weight_shape": shape}
    return parts, (codes * scale).flatten(1)


def compressed(form, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FLOAT8 = {"type": "float", "num_bits": 8}
BY_TOKEN = FLOAT8 | {"strategy": "token", "dynamic": True}
FORMATS = {
    "minimax_m2": (in_blocks, FP8 | {"fmt": "float8_e4m3fn"}),
    "glm4_moe": (by_row, compressed("float-quantized", BY_TOKEN, **FLOAT8, strategy="channel")),
    "ministral3": (by_tensor, FP8 | {"activation_scheme": "static", "weight_block_size": None}),
}


@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=() if each == "minimax_m2" else tiers.slow) for each in FORMATS]
)
def test_other_forms_of_fp8(model_type, tmp_path):
    model = random_model(model_type, **json.loads(json.dumps(test_gqa_architectures.CASES[model_type])))
    stock = publish_as(model, tmp_path, PROJECTIONS, *FORMATS[model_type])
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, stock_logits(stock, SEQUENCES))


@tiers.slow
def test_the_int4_experts_of_kimi(tmp_path):
    """As in K2-Thinking, and then inside a multimodal model, as in K2.5."""
    method = compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=32)
    model = test_deepseek_v3.build("kimi_k2", moe_intermediate_size=96)
    stock = publish_as(model, tmp_path, r".*\.experts\..*", in_int4, method)
    test_deepseek_v3.write_config(tmp_path, "kimi_k2", moe_intermediate_size=96)
    expected = stock_logits(stock, SEQUENCES)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, expected)

    tensors = stored_tensors(tmp_path)
    moved = {f"language_model.{name}": each for name, each in tensors.items()}
    vision = {
        f"{part}.0.weight": torch.ones(3) for part in ("vision_tower.encoder.blocks", "mm_projector.proj")
    }
    edit_tensors(tmp_path, dict.fromkeys(tensors) | moved | vision)
    outer = {"model_type": "kimi_k25", "tie_word_embeddings": False, "text_config": stored_config(tmp_path)}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, expected)
