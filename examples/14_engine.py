"""Batch, stream and reuse a prefix with the engine, on a small random Llama that needs no download."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import terrazzo as tz

V, D = 67, 128
config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4}
config |= {"vocab_size": V, "hidden_size": D, "intermediate_size": D}
layer = {f"self_attn.{name}_proj": (D, D) for name in "qkvo"}
layer |= {f"mlp.{name}_proj": (D, D) for name in ("gate", "up", "down")}
layer |= {"input_layernorm": D, "post_attention_layernorm": D}
shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
shapes |= {"model.embed_tokens": (V, D), "model.norm": D, "lm_head": (V, D)}

rng = np.random.default_rng(0)
with tempfile.TemporaryDirectory() as folder:
    weights = {f"{name}.weight": rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}
    save_file(weights, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))
    engine = tz.Engine(folder)  # or a name on the hub; with a tokenizer, prompts may be strings

    document = rng.integers(V, size=200).tolist()
    first, second = engine.generate([[*document, 1], [*document, 2]], max_new_tokens=8)
    print(first.token_ids, second.token_ids, f"{second.cached_tokens} prompt tokens were shared")
    assert second.cached_tokens == 192

    updates = engine.stream([*document, 1], tz.SamplingParams(max_new_tokens=8))
    assert [update.token_id for update in updates] == first.token_ids
    print(engine.stats())
