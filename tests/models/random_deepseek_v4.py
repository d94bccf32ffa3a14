"""A small random DeepSeek-V4 as DeepSeek publishes it, beside stock transformers. No Terrazzo code."""

import json
import tempfile
from pathlib import Path

import torch
from models.random_models import load_stock
from safetensors.torch import save_file

# The published config.json of DeepSeek-V4-Flash, with fewer layers.
FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "attention_bias": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "compress_ratios": [0, 4, 128, 0],  # the last is for the MTP layer
    "compress_rope_theta": 160000,
    "expert_dtype": "fp4",
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 512,
    "hidden_act": "silu",
    "hidden_size": 4096,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "max_position_embeddings": 1048576,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 64,
    "num_experts_per_tok": 6,
    "num_hash_layers": 1,
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
    "rms_norm_eps": 1e-6,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "swiglu_limit": 10.0,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
}
# With fewer heads in the indexer, scores of exactly 0 would tie. The limit is low enough to clamp.
TINY = {
    "vocab_size": 67,
    "hidden_size": 160,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "num_attention_heads": 4,
    "q_lora_rank": 136,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_head_dim": 32,
    "index_n_heads": 32,
    "index_topk": 6,
    "sliding_window": 20,
    "moe_intermediate_size": 96,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _scales(rms, *shape):
    """Powers of two around `rms`, of which neighbours differ."""
    return torch.exp2(torch.tensor(rms).log2().round() + torch.randint(-1, 2, shape))


def _fp8(N, K):
    codes, scale = (
        (32 * torch.randn(N, K)).to(torch.float8_e4m3fn),
        _scales(K**-0.5 / 40, -(-N // 128), -(-K // 128)),
    )
    return codes, scale, lambda: codes.float() * scale[torch.arange(N) // 128][:, torch.arange(K) // 128]


def _fp4(N, K):
    codes, scale = torch.randint(0, 256, (N, K // 2), dtype=torch.uint8), _scales(K**-0.5 / 4, N, K // 32)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    return codes.view(torch.int8), scale, lambda: E2M1[nibbles.long()] * scale.repeat_interleave(32, 1)


def _tensors(config):
    """Floats and integers, or for a quantised matrix its codes, its scales and what makes its values."""
    V, D, n, W = (config[key] for key in ("vocab_size", "hidden_size", "hc_mult", "head_dim"))
    H, rank, width = (config[key] for key in ("num_attention_heads", "q_lora_rank", "moe_intermediate_size"))
    G, E, index_heads = (config[key] for key in ("o_groups", "n_routed_experts", "index_n_heads"))

    def matrix(N, K):
        return (torch.randn(N, K) * K**-0.5).bfloat16()

    def gains(size):
        return (1 + 0.2 * torch.randn(size)).bfloat16()

    def connection(name, count, kinds):
        parts = {
            "fn": matrix(count, n * D).float(),
            "base": torch.randn(count),
            "scale": 0.5 + torch.rand(kinds),
        }
        return {f"{name}_{part}": tensor for part, tensor in parts.items()}

    def compressor(name, ratio, size):
        wide, ratio = (2 * size, 4) if ratio == 4 else (size, config.get("compress_rate_hca", ratio))
        parts = {"ape": torch.randn(ratio, wide), "norm.weight": gains(size)}
        parts |= {"wkv.weight": matrix(wide, D), "wgate.weight": matrix(wide, D)}
        return {f"{name}.{part}": tensor for part, tensor in parts.items()}

    def mlp(name, form):
        return {f"{name}.w1": form(width, D), f"{name}.w2": form(D, width), f"{name}.w3": form(width, D)}

    def layer(index, ratio):
        own = connection("hc_attn", (2 + n) * n, 3) | connection("hc_ffn", (2 + n) * n, 3)
        own |= {"attn_norm.weight": gains(D), "ffn_norm.weight": gains(D), "attn.attn_sink": torch.randn(H)}
        own |= {"attn.wq_a": _fp8(rank, D), "attn.q_norm.weight": gains(rank), "attn.wq_b": _fp8(H * W, rank)}
        own |= {"attn.wkv": _fp8(W, D), "attn.kv_norm.weight": gains(W), "ffn.gate.weight": matrix(E, D)}
        inner = G * config["o_lora_rank"]
        own |= {"attn.wo_a": _fp8(inner, H * W // G), "attn.wo_b": _fp8(D, inner)}
        if ratio:
            own |= compressor("attn.compressor", ratio, W)
        if ratio == 4:
            own |= compressor("attn.indexer.compressor", ratio, config["index_head_dim"])
            own["attn.indexer.wq_b"] = _fp8(index_heads * config["index_head_dim"], rank)
            own["attn.indexer.weights_proj.weight"] = matrix(index_heads, D)
        if index < config["num_hash_layers"]:
            own["ffn.gate.tid2eid"] = torch.rand(V, E).topk(config["num_experts_per_tok"]).indices
        else:
            own["ffn.gate.bias"] = 0.2 * torch.randn(E)
        for expert in range(E):
            own |= mlp(f"ffn.experts.{expert}", _fp4 if config["expert_dtype"] == "fp4" else _fp8)
        return own | mlp("ffn.shared_experts", _fp8)

    tensors = {
        "embed.weight": torch.randn(V, D).bfloat16(),
        "norm.weight": gains(D),
        "head.weight": matrix(V, D),
    }
    tensors |= connection("hc_head", n, 1) | {"mtp.0.e_proj": _fp8(D, D), "mtp.0.enorm.weight": gains(D)}
    for index, ratio in enumerate(config["compress_ratios"][: config["num_hidden_layers"]]):
        tensors |= {f"layers.{index}.{name}": each for name, each in layer(index, ratio).items()}
    return tensors


def publish_v4(folder: Path, *, with_stock=True, **settings):
    """Write FP8 blocks and FP4 experts under DeepSeek's own names. Returns stock on the same values."""
    torch.manual_seed(0)
    config = FLASH | TINY | settings
    tensors = _tensors(config)
    floats = {name: each for name, each in tensors.items() if torch.is_tensor(each)}
    quantized = {name: each for name, each in tensors.items() if name not in floats}
    codes = {f"{name}.weight": each[0] for name, each in quantized.items()}
    scales = {f"{name}.scale": each[1].to(torch.float8_e8m0fnu) for name, each in quantized.items()}
    _write(folder, config, floats | codes | scales)
    if not with_stock:
        return None
    del config["quantization_config"], config["expert_dtype"]
    with tempfile.TemporaryDirectory() as other:
        _write(
            Path(other), config, floats | {f"{name}.weight": each[2]() for name, each in quantized.items()}
        )
        return load_stock(other)


def _write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
