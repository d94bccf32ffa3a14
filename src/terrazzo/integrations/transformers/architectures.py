"""Reads a checkpoint's configs and tokenizer, and builds the model that they describe on the meta device.

transformers' `Auto` classes take only a folder, and read it as plain UTF-8. Checkpoints may have byte-order
marks or UTF-16, so those classes are given a temporary folder that holds just the checked files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from terrazzo.checkpoints import files
from terrazzo.checkpoints.files import MAX_BUFFER_BYTES
from terrazzo.checkpoints.reader import Checkpoint

# How many more parameters a model may register than its checkpoint has tensors. Ties and splits add some.
_SPARE_PARAMETERS = 10_000

# The names that routers and configs have for each number.
_EXPERTS = ("num_experts", "n_routed_experts", "num_local_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Re-raise any error as a ValueError about `subject`: for a bad value, transformers raises all types."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{subject}: {type(error).__name__}: {error}") from error


def with_known_type(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a config's settings under transformers' name for the architecture: Kimi-K2 is DeepSeek-V3."""
    return settings | {"model_type": "deepseek_v3"} if settings.get("model_type") == "kimi_k2" else settings


def read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    settings = with_known_type(checkpoint.config)
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"{checkpoint.config_file}: transformers does not know model_type {model_type!r}, "
            "and a checkpoint's own code is never run"
        )
    with TemporaryDirectory() as folder, error_context(f"{checkpoint.config_file} is not a valid config"):
        files.write_json(Path(folder, files.CONFIG), settings)
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = str(checkpoint.folder)
    return config


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    file = files.settings_file(checkpoint.folder)
    settings = files.read_json(file)
    parse: Any = GenerationConfig.from_dict
    if file.name == files.CONFIG:
        # The config's class drops generation settings, but has defaults for the special tokens.
        parse, settings = GenerationConfig.from_model_config, settings | read_config(checkpoint).to_dict()
    try:
        config: GenerationConfig = parse(dict(settings))
        return config
    except Exception as error:  # of any type, and it may not name the key
        given: dict[str, Any] = {}
        for key, value in settings.items():
            given[key] = value
            with error_context(f"{file}: {key} is {value!r:.80}"):
                parse(dict(given))
        raise ValueError(f"{file} is not a valid config: {error}") from error


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    # Without a vocabulary, transformers would make an empty tokenizer and say nothing.
    if not any(any(checkpoint.folder.glob(pattern)) for pattern in files.VOCABULARIES):
        raise FileNotFoundError(f"{checkpoint.folder} has no tokenizer files, such as tokenizer.json")
    config = read_config(checkpoint)
    with TemporaryDirectory() as folder:
        files.copy_companions(checkpoint.folder, Path(folder))
        files.write_json(Path(folder, files.CONFIG), checkpoint.config)
        with error_context(f"the tokenizer in {checkpoint.folder} cannot be loaded"):
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


class NotLoaded(nn.Module):
    """Stands in for a part of a multimodal model that text does not pass through."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.reason = f"{name} is not loaded: Terrazzo runs only the text model of this checkpoint"

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(self.reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(vars(self).get("reason", name))


def build_text_model(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """Build the causal language model, or else the multimodal model without its encoders and projectors.

    The multimodal wrapper stays, since it may set the positions, the mask or the scale of the logits.
    """
    config = read_config(checkpoint)
    subject = f"{checkpoint.config_file}: {config.model_type}"
    if not config.is_encoder_decoder:
        if _is_encoder(config):
            raise ValueError(f"{subject} is an encoder, not a causal language model")
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return _build(AutoModelForCausalLM, config, checkpoint, dtype)
        if (model := build_multimodal_model(checkpoint, dtype)) and _keep_only_text(model):
            return model
    raise ValueError(f"{subject} is not a causal language model")


def build_multimodal_model(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel | None:
    """Build the whole model of a multimodal checkpoint; return None for any other checkpoint."""
    config = read_config(checkpoint)
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    return _build(AutoModelForImageTextToText, config, checkpoint, dtype)


def _is_encoder(config: PreTrainedConfig) -> bool:
    """Whether a config is of BERT's kind, whose causal class attends both ways unless told otherwise."""
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_causal


def _build(
    auto_class: Any, config: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype
) -> PreTrainedModel:
    registered, limit = count(1), _SPARE_PARAMETERS + 2 * len(checkpoint.tensors)

    def count_parameter(*registration: Any) -> None:
        if next(registered) > limit:
            raise ValueError(
                f"it has over {limit:,} parameters, for {len(checkpoint.tensors):,} stored tensors"
            )

    with (
        torch.device("meta"),
        register_module_parameter_registration_hook(count_parameter),
        error_context(f"{checkpoint.config_file} describes no valid model"),
    ):
        try:
            # Implementations are reset because a config can name one that is code on the hub.
            model: PreTrainedModel = auto_class.from_config(
                config,
                dtype=dtype,
                trust_remote_code=False,
                attn_implementation=None,
                experts_implementation=None,
            )
        except KeyError as error:  # from a table of activations or of RoPE types, which names only the value
            if not (keys := _keys_of(error.args, checkpoint.config)):
                raise
            raise ValueError(f"{' or '.join(keys)} is {error}, which transformers does not know") from error
    return model


def _keys_of(values: tuple[Any, ...], settings: dict[str, Any]) -> list[str]:
    """Return the dotted keys, at any level of a config, that have one of these values."""
    keys = [key for key, value in settings.items() if isinstance(value, str) and value in values]
    nested = {key: value for key, value in settings.items() if isinstance(value, dict)}
    return keys + [f"{key}.{inner}" for key, value in nested.items() for inner in _keys_of(values, value)]


def _keep_only_text(model: Any) -> bool:
    """Replace all but the decoder and the output layer. False if the model has no such decoder."""
    decoder, output = model.get_decoder(), model.get_output_embeddings()
    text_config = model.config.get_text_config()
    if output is None or decoder is model or text_config.is_encoder_decoder or not model.can_generate():
        return False

    def prune(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if child in (decoder, output) or next(child.parameters(), None) is None:
                continue
            if any(module in (decoder, output) for module in child.modules()):
                prune(child)
            else:
                setattr(parent, name, NotLoaded(name))

    prune(model)
    return True


def compute_buffers(model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """Fill the buffers, such as rotary frequencies, that checkpoints do not hold."""
    stored = model.state_dict()
    sizes = {name: buffer.nbytes for name, buffer in model.named_buffers() if name not in stored}
    if (total := sum(sizes.values())) > MAX_BUFFER_BYTES:
        raise ValueError(
            f"{checkpoint.config_file} asks for {total:,} bytes of buffers, most of all for "
            f"{max(sizes, key=sizes.__getitem__)}; the limit is {MAX_BUFFER_BYTES:,}. "
            "They usually grow with max_position_embeddings"
        )
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    with error_context(f"{checkpoint.config_file} describes no valid model"):
        model.initialize_weights()  # type: ignore[no-untyped-call]


def check_counts(model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """Refuse numbers in the config that no tensor's shape contradicts, but with which `forward` fails."""
    config = model.config.get_text_config()

    def require(is_met: bool, key: str, value: int, wanted: str) -> None:
        if not is_met:
            raise ValueError(f"{checkpoint.config_file}: {key} is {value}; it should {wanted}")

    heads, kv_heads = _number(config, "num_attention_heads"), _number(config, "num_key_value_heads")
    for module in model.modules():
        if heads and kv_heads and _number(module, "num_key_value_groups") == heads // kv_heads:
            require(heads % kv_heads == 0, "num_key_value_heads", kv_heads, f"divide the {heads} query heads")
        top_k, experts = _number(module, "top_k"), _number(module, *_EXPERTS)
        if top_k is None or experts is None:
            continue
        key = next((key for key in _TOP_K if hasattr(config, key)), _TOP_K[0])
        require(0 < top_k <= experts, key, top_k, f"be from 1 to the number of experts, {experts}")
        groups, top_groups = _number(module, "num_group", "n_group"), _number(module, "topk_group")
        if groups is not None and top_groups is not None:
            require(groups > 0 and experts % groups == 0, "n_group", groups, f"divide the {experts} experts")
            require(0 < top_groups <= groups, "topk_group", top_groups, f"be from 1 to n_group, {groups}")


def _number(owner: Any, *names: str) -> int | None:
    """Return the first of the named attributes that is an integer."""
    values = (vars(owner).get(name) for name in names)
    return next((value for value in values if type(value) is int), None)
