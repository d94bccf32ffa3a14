"""Which architecture serves each `model_type`. An architecture's file is imported only when it is used."""

from importlib import import_module

from terrazzo.diagnostics import printable
from terrazzo.models.config import Config, Unsupported
from terrazzo.models.model import Model

ARCHITECTURES = {
    "deepseek_v3": "deepseek_v3.DeepseekV3",
    "deepseek_v32": "deepseek_v32.DeepseekV32",
    "deepseek_v4": "deepseek_v4.DeepseekV4",
    "gemma3_text": "gemma3.Gemma3",
    "glm4_moe": "glm4_moe.Glm4Moe",
    "glm_moe_dsa": "deepseek_v32.Glm5",
    "gpt_oss": "gpt_oss.GptOss",
    "granite": "granite.Granite",
    "granitemoe": "granite.GraniteMoe",
    "kimi_k2": "deepseek_v3.DeepseekV3",
    "llama": "llama.Llama",
    "minimax_m2": "minimax_m2.MiniMaxM2",
    "ministral": "mistral.Mistral",
    "ministral3": "ministral3.Ministral3",
    "mistral": "mistral.Mistral",
    "mixtral": "mistral.Mixtral",
    "qwen2": "qwen.Qwen2",
    "qwen2_moe": "qwen.Qwen2Moe",
    "qwen3": "qwen.Qwen3",
    "qwen3_5_moe_text": "qwen3_next.Qwen35Moe",
    "qwen3_5_text": "qwen3_next.Qwen35",
    "qwen3_moe": "qwen.Qwen3Moe",
    "qwen3_next": "qwen3_next.Qwen3Next",
}
# Multimodal models that give text to their text model, and take its logits, unchanged. For each, the
# defaults of the text model's type and of the outer `tie_word_embeddings`.
MULTIMODAL = {
    "gemma3": ("gemma3_text", True),
    "kimi_k25": ("deepseek_v3", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}


def architecture_of(config: Config) -> tuple[type[Model], Config]:
    """Return a checkpoint's architecture, and the config of its text model with the defaults filled in."""
    if _model_type(config) in MULTIMODAL:
        config = _text_config(config, *MULTIMODAL[_model_type(config)])
    if (model_type := _model_type(config)) not in ARCHITECTURES:
        raise Unsupported(printable(f"{config.source}: the engine has no architecture {model_type!r:.80}"))
    # transformers takes these in any model's config.
    config.fix("is_causal", True)
    config.refuse("per_layer_config")
    file, name = ARCHITECTURES[model_type].split(".")
    architecture: type[Model] = getattr(import_module(f"terrazzo.models.architectures.{file}"), name)
    return architecture, config.with_defaults(architecture.defaults)


def _text_config(outer: Config, model_type: str, is_tied: bool) -> Config:
    """A tie at either level counts. It matters only where the checkpoint holds no output matrix."""
    text = outer.section("text_config").with_defaults({"model_type": model_type})
    text.refuse("final_logit_softcapping")  # transformers' multimodal Gemma 3 skips it, unlike its text model
    outer.fix("is_causal", True)
    ties = {"tie_word_embeddings": True} if outer.flag("tie_word_embeddings", is_tied) else {}
    return Config({**text.settings, **ties}, text.source)


def _model_type(config: Config) -> str:
    model_type = config.settings.get("model_type")
    config.check(isinstance(model_type, str), "model_type", "name an architecture")
    return str(model_type)
