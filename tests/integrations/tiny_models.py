"""Tiny random checkpoints, and references for them that use no Terrazzo code."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 67
TOKENS = torch.tensor([[3, 14, 15, 9, 26, 53, 58], [9, 7, 9, 32, 38, 46, 26]])


def save_model(
    folder: Path,
    model_type: str = "llama",
    *,
    stored: torch.dtype = torch.bfloat16,
    shard_size: str = "1GB",
    **settings: Any,
) -> Path:
    """By default the sizes make partial blocks, among them 192, which two blocks would divide evenly."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 192,
        "intermediate_size": 331,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | settings))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif name.endswith("proj.weight"):
            # Neighbouring blocks differ strongly, so that a misplaced scale shows.
            parameter.data[128:] *= 3
            parameter.data[:, 128:] *= 0.2
    model.to(stored).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def save_tokenizer(folder: Path, chat_template: str | None = None) -> None:
    """Token 5 is the word "w5"."""
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template).save_pretrained(folder)


def stored_tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def stored_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def edit_config(folder: Path, **changes: Any) -> None:
    (folder / "config.json").write_text(json.dumps(stored_config(folder) | changes))


def edit_tensors(folder: Path, changes: dict[str, torch.Tensor | None]) -> None:
    tensors = {name: t.clone() for name, t in (stored_tensors(folder) | changes).items() if t is not None}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def dequantized_tensors(folder: Path) -> dict[str, torch.Tensor]:
    tensors = {name: tensor.float() for name, tensor in stored_tensors(folder).items()}
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        height, width = stored_config(folder)["quantization_config"]["weight_block_size"]
        weight = tensors[name.removesuffix("_scale_inv")]
        rows, columns = (torch.arange(size) for size in weight.shape)
        weight *= tensors.pop(name)[rows // height][:, columns // width]
    return tensors


def reference_model(folder: Path) -> Any:
    """Stock transformers on dequantised f32 weights."""
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        architecture = type(AutoModelForCausalLM.from_config(config))
    weights = dequantized_tensors(folder)
    model = architecture.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)
    return model.requires_grad_(False)


def logit_error(model: Any, reference: Any, tokens: torch.Tensor = TOKENS) -> float:
    """The relative L2 error at the worst position."""
    actual, expected = model(tokens).logits.double(), reference(tokens).logits.double()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
