"""What others write, we read. Kernels take seconds to compile, so logits are compared in slow runs."""

import shutil

import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from integrations.published import slow_case
from tiers import RUNS_SLOW

from terrazzo.integrations.transformers import load_model

QUANTIZED = {"llama": 7, "qwen3_moe": 6}


def check(folder, values, count, rtol=0.0):
    model, stock = load_model(folder), published.stock_model(folder, values)
    assert published.assert_same_matrices(model, stock, rtol) == count
    if RUNS_SLOW:
        print(f"logits within {(error := tiny.logit_error(model, stock)):.1e}")
        assert error < 1e-4 + 2 * rtol

    model.load_state_dict(stored := tiny.stored_tensors(folder))
    saved = model.state_dict()
    assert saved.keys() == stored.keys()
    for name, tensor in stored.items():
        assert torch.equal(saved[name].float(), tensor.float()), name
    return model


@pytest.mark.parametrize(
    ("block", "scale_type", "suffix", "settings"),
    [
        ([128, 128], torch.bfloat16, "weight_scale_inv", {"ignored_layers": ["lm_head"]}),
        ([128, 128], torch.float8_e8m0fnu, "scale", {"scale_fmt": "ue8m0"}),
        ([128, 128], torch.uint8, "weight_scale_inv", {"scale_fmt": "ue8m0"}),
        slow_case([256, 256], torch.float32, "weight_scale_inv", {"modules_to_not_convert": ["lm_head"]}),
        slow_case([64, 64], torch.float32, "weight_scale_inv", {}),
        ([7, 96], torch.float32, "weight_scale_inv", {}),
        slow_case([100, 100], torch.float32, "weight_scale_inv", {}),
        slow_case([1, 32], torch.uint8, "weight_scale_inv", {"quant_method": "mxfp8"}),
        slow_case(None, torch.float32, "weight_scale", {}),
    ],
)
def test_fp8(tmp_path, block, scale_type, suffix, settings):
    tiny.save_model(tmp_path, num_hidden_layers=1)
    check(tmp_path, published.to_fp8(tmp_path, block, scale_type, suffix, **settings), 7)


@pytest.mark.parametrize(("width", "scheme"), [(128, "fp8-block128"), (72, "fp8-group128")])
def test_fp8_experts_keep_their_own_blocks(tmp_path, width, scheme):
    published.save_aligned(tmp_path, "qwen3_moe", moe_intermediate_size=width)
    model = check(tmp_path, published.to_fp8(tmp_path, [128, 128]), 6)
    assert model.model.layers[0].mlp.experts.w1.scheme == scheme


@pytest.mark.parametrize(
    ("model_type", "preset", "settings"),
    [
        ("llama", "FP8_BLOCK", {}),
        ("llama", "FP8_DYNAMIC", {}),
        slow_case("llama", "FP8", {}),
        ("llama", "W8A8", {}),
        slow_case("llama", "W8A16", {}),
        slow_case("llama", "W8A16", {"strategy": "group", "group_size": 128}),
        slow_case("llama", "W8A16", {"strategy": "group", "group_size": 128, "symmetric": False}),
        slow_case("llama", "W4A16", {}),
        slow_case("llama", "W4A16", {"strategy": "channel", "group_size": None}),
        ("llama", "W4A16_ASYM", {"group_size": 32}),
        slow_case("llama", "MXFP8A16", {}),
        slow_case("llama", "MXFP4A16", {}),
        slow_case("llama", "NVFP4", {}),
        slow_case("qwen3_moe", "FP8_BLOCK", {}),
        slow_case("qwen3_moe", "FP8", {}),
        slow_case("qwen3_moe", "W4A16_ASYM", {}),
        slow_case("qwen3_moe", "NVFP4A16", {}),
    ],
)
def test_compressed_tensors(tmp_path, model_type, preset, settings):
    published.save_aligned(tmp_path, model_type)
    values = published.to_compressed(tmp_path, preset, **settings)
    # The library rounds NVFP4's values to bf16.
    check(tmp_path, values, QUANTIZED[model_type], 2**-7 if "NVFP4" in preset else 0)


def test_mxfp4_experts_of_gpt_oss(tmp_path):
    published.save_aligned(tmp_path, "gpt_oss")
    values, changes = tiny.dequantized_tensors(tmp_path), {}
    for name in [name for name in values if name.endswith("_proj")]:
        codes, exponents, stack = published.random_mxfp4(values[name].mT.shape)
        changes |= {name: None, f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": exponents}
        values[name] = stack.mT.contiguous()
    tiny.edit_tensors(tmp_path, changes)
    tiny.edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    check(tmp_path, values, 2)


def test_fp4_experts_beside_fp8_layers(tmp_path):
    published.save_aligned(tmp_path, "qwen3_moe")
    values = published.to_fp8(tmp_path, [128, 128], torch.float8_e8m0fnu, "scale", expert_dtype="fp4")
    changes = {}
    for name in [name for name in values if ".experts." in name]:
        codes, exponents, values[name] = published.random_mxfp4(values[name].shape)
        scale = name.removesuffix("weight") + "scale"
        changes |= {name: codes.view(torch.int8), scale: exponents.view(torch.float8_e8m0fnu)}
    tiny.edit_tensors(tmp_path, changes)
    check(tmp_path, values, 6)


def test_deepseek_v3(tmp_path):
    """Its kv_a_proj_with_mqa has 144 rows, so a partial block, as the real one has."""
    values = published.to_fp8(published.save_aligned(tmp_path, "deepseek_v3"), [128, 128])
    check(tmp_path, values, 18)


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    folder = published.save_aligned(tmp_path_factory.mktemp("int4"), "qwen3_moe")
    published.to_compressed(folder, "W4A16")
    return folder


EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict.fromkeys([f"{EXPERT}_{part}" for part in ("packed", "scale", "shape")]), f"no tensor {EXPERT}"),
        ({f"{EXPERT}_scale": None}, f"{EXPERT}_scale is missing"),
        ({f"{EXPERT}_shape": None}, f"{EXPERT}_shape is missing"),
        ({f"{EXPERT}_scale": torch.ones(128, 3)}, rf"{EXPERT}_scale has shape \[128, 3\]"),
        ({f"{EXPERT}_scale": torch.ones(128, 2)}, f"{EXPERT}_packed is stored unlike"),
        ({f"{EXPERT}_shape": torch.tensor([128, 512])}, f"{EXPERT}_packed has shape"),
        ({f"{EXPERT}_zero_point": torch.ones(16, 2).int()}, f"{EXPERT}_zero_point has no use"),
        ({f"{EXPERT}_g_idx": torch.zeros(256).int()}, f"{EXPERT}_g_idx should put 128 columns in each"),
        ({f"{EXPERT}_g_idx": torch.arange(256).int() % 2}, f"{EXPERT}_g_idx reorders .* in experts"),
    ],
)
def test_inconsistent_experts_are_named(int4, tmp_path, changes, message):
    shutil.copytree(int4, tmp_path, dirs_exist_ok=True)
    tiny.edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        load_model(tmp_path)
