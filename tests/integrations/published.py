"""Checkpoints as others publish them: written by compressed-tensors, or by the FP8 format's definition."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints.random_layers import FORMATS
from integrations import tiny_models as tiny
from tiers import slow
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from terrazzo.ops import QuantizedTensor

ALIGNED = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}
MODELS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 96,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "moe_intermediate_size": 128,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
    },
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 32},
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def slow_case(*values):
    return pytest.param(*values, marks=slow)


def save_aligned(folder: Path, model_type: str = "llama", **settings) -> Path:
    return tiny.save_model(folder, model_type, **ALIGNED | MODELS[model_type] | settings)


def _matrices(folder: Path, only: str) -> dict[str, torch.Tensor]:
    tensors = tiny.stored_tensors(folder)
    names = (name for name in sorted(tensors) if name.endswith(("proj.weight", "mqa.weight")))
    return {name: tensors[name] for name in names if only in name}


def _powers_of_two(shape, least: int) -> torch.Tensor:
    return 2.0 ** torch.randint(least, least + 4, shape)


def to_fp8(folder: Path, block, scale_type=torch.float32, suffix="weight_scale_inv", only="", **settings):
    """Converts it in place, and returns the values of its tensors."""
    values, changes = tiny.dequantized_tensors(folder), {}
    for name, weight in _matrices(folder, only).items():
        sizes = zip(weight.shape, block or weight.shape, strict=True)
        down, across = (torch.arange(size) // step for size, step in sizes)
        scale = _powers_of_two((down[-1] + 1, across[-1] + 1), -10)
        if scale_type.itemsize > 1:
            scale *= 1 + torch.rand_like(scale)
        stored = scale.to(torch.float8_e8m0fnu if scale_type is torch.uint8 else scale_type)
        spread = stored.float()[down][:, across]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        values[name] = codes.float() * spread
        stored = stored.view(scale_type) if block else stored.reshape(())
        changes |= {name: codes, name.removesuffix("weight") + suffix: stored}
    tiny.edit_tensors(folder, changes)
    tiny.edit_config(
        folder, quantization_config={"quant_method": "fp8", "weight_block_size": block} | settings
    )
    return values


def to_compressed(folder: Path, preset: str, only="", **weight_settings):
    """Converts it in place with the library, and returns the values that the library reads back."""
    from compressed_tensors import ModelCompressor, quantization

    tree = nn.Module()  # The checkpoint's own layers: transformers would fuse the experts.
    matrices = _matrices(folder, only)
    for name, weight in matrices.items():
        *parents, leaf, _ = name.split(".")
        owner = tree
        for word in parents:
            if not hasattr(owner, word):
                owner.add_module(word, nn.Module())
            owner = getattr(owner, word)
        owner.add_module(leaf, nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
        tree.get_parameter(name).data = weight.clone()

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | weight_settings)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(tree, config)
    for name, parameter in tree.named_parameters():
        if name.endswith("global_scale"):
            parameter.data.fill_(3)
        elif name.endswith("scale"):
            parameter.data.copy_(_powers_of_two(parameter.shape, -7 if scheme.weights.num_bits == 4 else -10))
        elif name.endswith("zero_point"):
            parameter.data.copy_(torch.randint(-3, 4, parameter.shape) * (not scheme.weights.symmetric))

    values, compressor = tiny.dequantized_tensors(folder), ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    tiny.edit_tensors(folder, dict.fromkeys(matrices) | tree.state_dict())
    compressor.update_config(folder)
    compressor.decompress_model(tree)
    return values | {name: tree.get_parameter(name).data.float() for name in matrices}


def random_mxfp4(shape):
    """Codes two to a byte, exponents, and their values."""
    codes = torch.randint(16, shape, dtype=torch.uint8)
    exponents = torch.randint(118, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    values = E2M1[codes.long()] * (2.0 ** (exponents.float() - 127)).repeat_interleave(32, -1)
    return codes[..., 0::2] | codes[..., 1::2] << 4, exponents, values


def stock_model(folder: Path, values: dict[str, torch.Tensor], auto_class=AutoModelForCausalLM):
    config = AutoConfig.from_pretrained(folder)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    with torch.device("meta"):
        architecture = type(auto_class.from_config(copy.deepcopy(config)))
    model, report = architecture.from_pretrained(
        None, config=config, state_dict=values, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.requires_grad_(False)


def assert_same_matrices(ours, stock, rtol: float = 0) -> int:
    """Compares each quantised matrix, or stack of experts, and counts them."""
    count = 0
    for path, module in ours.named_modules():
        for attribute, name in {"weight": "weight", "w1": "gate_up_proj", "w2": "down_proj"}.items():
            if isinstance(weight := getattr(module, attribute, None), QuantizedTensor):
                theirs = stock.get_submodule(path)
                expected = getattr(theirs, name).detach().float()
                is_llama4 = type(theirs).__name__ == "Llama4TextExperts"
                expected = expected.mT if getattr(theirs, "is_transposed", is_llama4) else expected
                if attribute == "w1" and not (is_llama4 or theirs.is_concatenated):
                    expected = torch.cat([expected[:, 0::2], expected[:, 1::2]], 1)
                torch.testing.assert_close(weight.dequantize(), expected, rtol=rtol, atol=0, msg=path)
                count += 1
    return count


def to_format(folder: Path, name: str, only=r"_proj(_with_mqa)?\.weight$", **settings):
    """Replaces matrices by random ones in one of `FORMATS`, and returns the values of its tensors."""
    values, changes, rng = tiny.dequantized_tensors(folder), {}, np.random.default_rng(0)
    for key in sorted(key for key in values if re.search(only, key)):
        tensors, matrix = FORMATS[name].layer(rng, tuple(values[key].shape))
        values[key], changes[key] = torch.from_numpy(matrix).contiguous(), None
        for part, array in tensors.items():
            bits = torch.from_numpy(array.copy(order="C").view(f"i{array.itemsize}"))
            changes[key.removesuffix("weight") + part] = bits.view(getattr(torch, array.dtype.name))
    tiny.edit_tensors(folder, changes)
    tiny.edit_config(folder, quantization_config=FORMATS[name].settings | settings)
    return values
