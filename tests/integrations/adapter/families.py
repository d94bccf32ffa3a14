"""Small settings for each architecture, and checkpoints of them in their publishers' layouts."""

import copy
import json

import torch
from models.random_deepseek_v4 import publish_v4
from models.random_models import PROJECTIONS, publish, random_model

import terrazzo as tz

GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.07,
    "logits_scaling": 6.0,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 136}
SHARED_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 136}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
GROUPED_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 136}
GROUPED_EXPERTS |= {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
DEEPSEEK = GROUPED_EXPERTS | {"num_key_value_heads": 4, "head_dim": 16, "qk_rope_head_dim": 16}
DEEPSEEK |= {"qk_nope_head_dim": 16, "v_head_dim": 24, "kv_lora_rank": 40, "q_lora_rank": 48}
SPARSE = DEEPSEEK | {"index_topk": 6, "index_n_heads": 32, "index_head_dim": 32}
PUBLISHED_WIDTHS = {
    "head_dim": 64,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "kv_lora_rank": 512,
}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
HYBRID |= {"linear_value_head_dim": 24, "layer_types": ["linear_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2}
SETTINGS = {
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": SPARSE,
    "deepseek_v4": {},
    "gemma3_text": WINDOW,
    "glm4_moe": GROUPED_EXPERTS,
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"]},
    "gpt_oss": WINDOW | LOCAL_EXPERTS,
    "granite": GRANITE,
    "granitemoe": GRANITE | LOCAL_EXPERTS,
    "kimi_k2": DEEPSEEK,
    "llama": {},
    "minimax_m2": LOCAL_EXPERTS | {"rotary_dim": 16},
    "ministral": WINDOW,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    "mistral": {"sliding_window": 4},
    "mixtral": LOCAL_EXPERTS,
    "qwen2": {},
    "qwen2_moe": SHARED_EXPERTS | {"qkv_bias": False},
    "qwen3": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3_5_moe_text": HYBRID | SHARED_EXPERTS,
    "qwen3_5_text": HYBRID,
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": HYBRID | SHARED_EXPERTS,
}


def published_pair(family, folder):
    if family == "deepseek_v4":
        stock = publish_v4(folder)
    else:
        model = random_model(family.replace("kimi_k2", "deepseek_v3"), **copy.deepcopy(SETTINGS[family]))
        for name, tensor in model.state_dict().items():
            if name.endswith(
                "A_log"
            ):  # the initial rates forget within a token, which would hide a lost state
                tensor.copy_(torch.linspace(-5, 1, len(tensor)))
        stock = publish(model, folder, None if family in ("granitemoe", "gpt_oss") else PROJECTIONS)
        config = json.loads((file := folder / "config.json").read_text())
        file.write_text(json.dumps(config | {"model_type": family}))
    return tz.load_model(folder), stock
