"""Times models through the code that `terrazzo generate` runs, with the contenders taking turns."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from terrazzo.bench.environment import describe_environment
from terrazzo.bench.models.accuracy import LIMIT, Accuracy, measure_accuracy
from terrazzo.bench.report import Goal, count_threads, without_non_finite
from terrazzo.bench.timing import FAR_BEHIND, settle
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.generate import Generation, generate_tokens
from terrazzo.integrations.transformers.metadata import read_tokenizer
from terrazzo.runtime import set_num_threads

OURS = "terrazzo"
ROUNDS = 3
SHORT_PROMPT, NEW_TOKENS, LONG_PROMPT, CHECKED_TOKENS = 8, 32, 512, 64
# Speed over the faster stock model's. Reading fewer bytes gains more where more of them are quantised.
DENSE_GOAL, EXPERTS_GOAL, PREFILL_GOAL = 2.2, 3.0, 1.0
_STOCK = {"stock-f32": torch.float32, "stock-bf16": torch.bfloat16}


@dataclass(frozen=True)
class Times:
    """For each round: tokens a second after the first two, and seconds to the first after a long prompt."""

    decode: list[float]
    prefill: list[float]


@dataclass(frozen=True)
class ModelReport:
    environment: dict[str, Any]
    model: str
    scheme: str
    threads: int
    prefill_tokens: int
    times: dict[str, Times]
    accuracy: Accuracy
    goals: list[Goal]

    def to_json(self) -> str:
        return json.dumps(asdict(self, dict_factory=without_non_finite), indent=2, default=str)


def _timed(model: Any, tokenizer: Any, prompt: torch.Tensor, count: int) -> Generation:
    settle()
    return generate_tokens(model, tokenizer, prompt[0].tolist(), count)


def _load(name: str, scheme: str, progress: Callable[[str], None]) -> tuple[dict[str, Any], Any]:
    """Each contender's model, and the tokenizer if the checkpoint has one."""
    progress(f"Loading {name}")
    checkpoint = Checkpoint(name)
    if checkpoint.is_quantized:
        raise ValueError(f"{name} is quantised; --model should be the float original, for the stock models")
    folder, tokenizer = checkpoint.folder, None
    with suppress(FileNotFoundError):
        tokenizer = read_tokenizer(checkpoint)
    models: dict[str, Any] = {OURS: load_model(folder, scheme)}
    for contender, dtype in _STOCK.items():
        models[contender] = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    for model in models.values():  # greedy, and with no token that ends the text
        model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
    return models, tokenizer


def _race(
    models: dict[str, Any], tokenizer: Any, tokens: torch.Tensor, progress: Callable[[str], None]
) -> dict[str, Times]:
    times, short = {name: Times([], []) for name in models}, tokens[:, :SHORT_PROMPT]
    progress("Warming up")
    for model in models.values():
        _timed(model, tokenizer, short, 4)
    for number in range(ROUNDS):
        progress(f"Round {number + 1} of {ROUNDS}")
        for name, model in models.items():
            rate = _timed(model, tokenizer, short, NEW_TOKENS + 2).tokens_per_second
            assert rate is not None
            times[name].decode.append(rate)
        for name, model in models.items():
            ours, theirs = times[OURS].prefill, times[name].prefill
            if not theirs or min(theirs) < FAR_BEHIND * min(ours):
                theirs.append(_timed(model, tokenizer, tokens, 1).first_token_seconds)
    return times


def _goals(times: dict[str, Times], accuracy: Accuracy, decode_goal: float, case: str) -> list[Goal]:
    decode = median(times[OURS].decode) / max(median(times[name].decode) for name in _STOCK)
    prefill = min(median(times[name].prefill) for name in _STOCK) / median(times[OURS].prefill)
    speeds = [
        Goal(f"{name}, to the faster stock model", case, f"{goal:g}x", ratio, f"{ratio:.2f}x", ratio >= goal)
        for name, ratio, goal in (("Decode", decode, decode_goal), ("Prefill", prefill, PREFILL_GOAL))
    ]
    error = Goal(
        "Logits", case, f"within {LIMIT:g}", accuracy.error, f"{accuracy.error:.1e}", accuracy.is_met
    )
    return [*speeds, error]


def run(name: str, scheme: str, threads: int, progress: Callable[[str], None]) -> ModelReport:
    set_num_threads(threads)
    torch.set_num_threads(threads)
    models, tokenizer = _load(name, scheme, progress)
    config = models[OURS].config.get_text_config()
    length = min(LONG_PROMPT, getattr(config, "max_position_embeddings", LONG_PROMPT + 1) - 1)
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    times = _race(models, tokenizer, tokens, progress)
    progress("Checking the logits")
    accuracy = measure_accuracy(models[OURS], models["stock-f32"], tokens[:, :CHECKED_TOKENS])
    decode_goal = EXPERTS_GOAL if hasattr(config, "num_experts_per_tok") else DENSE_GOAL
    goals = _goals(times, accuracy, decode_goal, count_threads(threads))
    return ModelReport(describe_environment(), name, scheme, threads, length, times, accuracy, goals)
