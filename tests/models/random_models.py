"""Small random checkpoints in their publishers' layouts, each beside stock transformers. No Terrazzo code."""

import json
import re
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

# Architectures share these sizes wherever they can, so that they share compiled kernels too.
SIZES = {
    "vocab_size": 67,
    "hidden_size": 160,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
PROJECTIONS = r".*(_proj(_with_mqa)?|\.w[123])\.weight"


def random_model(model_type, **settings):
    """Norms, biases, sinks and routers are moved off their initial values, so that a misplaced one shows."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (
            tensor.ndim == 1 or re.search(r"(gate|router)\.weight|bias", name)
        ):
            tensor += 0.1 * torch.randn_like(tensor)
    return model


def to_fp8(weight, ue8m0=False):
    """Codes, the scales of 128 x 128 blocks, and the values that they stand for."""
    down, across = (torch.arange(size) // 128 for size in weight.shape)
    scale = weight.abs().max() / 448 * (1 + 7 * torch.rand(down[-1] + 1, across[-1] + 1))
    scale = scale.log2().ceil().exp2() if ue8m0 else scale
    spread = scale[down][:, across]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scale, codes.float() * spread


def publish(model, folder: Path, quantized=PROJECTIONS, ue8m0=False):
    """Save in bfloat16, with the matrices that match in FP8. Returns stock on the same values."""

    def encode(weight):
        codes, scale, values = to_fp8(weight, ue8m0)
        return {"weight": codes, "weight_scale_inv": scale}, values

    method = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return publish_as(model, folder, quantized, encode, method | ({"scale_fmt": "ue8m0"} if ue8m0 else {}))


def publish_as(model, folder: Path, quantized, encode, method):
    """As `publish`, where `encode` gives a layer's tensors by name, and the values that they stand for."""
    model.to(torch.bfloat16).save_pretrained(folder)
    file, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    values = dict(stored)
    for name in [each for each in stored if quantized and re.fullmatch(quantized, each)]:
        parts, values[name] = encode(stored.pop(name).float())
        stored |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    save_file(values, file, {"format": "pt"})
    stock = load_stock(folder)
    file.unlink()  # stock may still map it
    save_file(stored, file, {"format": "pt"})
    if quantized:
        config["quantization_config"] = method
    (folder / "config.json").write_text(json.dumps(config))
    return stock


def load_stock(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    stock, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    assert not report["missing_keys"]
    return stock.eval().requires_grad_(False)


def stock_logits(stock, sequences):
    """The logits of every token of each sequence, which runs alone and without a cache."""
    return [stock(torch.tensor(np.array([each])), use_cache=False).logits[0].numpy() for each in sequences]
