"""Times `model.generate` as users call it, with the contenders taking turns."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation.streamers import BaseStreamer

from terrazzo.bench.environment import describe_environment
from terrazzo.bench.models.accuracy import LIMIT, Accuracy, measure_accuracy
from terrazzo.bench.report import Goal, count_threads, without_non_finite
from terrazzo.bench.timing import FAR_BEHIND, settle
from terrazzo.checkpoints.hub import locate
from terrazzo.integrations.transformers import load_model
from terrazzo.runtime import set_num_threads

OURS = "terrazzo"
ROUNDS = 3
SHORT_PROMPT, NEW_TOKENS, LONG_PROMPT, CHECKED_TOKENS = 8, 32, 512, 64
# Speed over the faster stock model's. Reading fewer bytes gains more where more of them are quantised.
DENSE_GOAL, EXPERTS_GOAL, PREFILL_GOAL = 2.2, 3.0, 1.0
_STOCK = {"stock-f32": torch.float32, "stock-bf16": torch.bfloat16}


@dataclass(frozen=True)
class Times:
    """For each round: tokens a second after the first, and seconds to the first after a long prompt."""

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


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Every token has been timed."""


def _token_times(model: Any, prompt: torch.Tensor, count: int) -> list[float]:
    """When each new token came, from the start of the call."""
    settle()
    clock, start = _Clock(), time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, streamer=clock)
    return [each - start for each in clock.times[1:]]


def _load(name: str, scheme: str, progress: Callable[[str], None]) -> dict[str, Any]:
    progress(f"Loading {name}")
    folder = locate(name)
    if "quantization_config" in json.loads((folder / "config.json").read_text("utf-8-sig")):
        raise ValueError(f"{name} is quantised; --model should be the float original, for the stock models")
    models: dict[str, Any] = {OURS: load_model(folder, scheme)}
    for contender, dtype in _STOCK.items():
        models[contender] = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    for model in models.values():  # greedy, and with no token that ends the text
        model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
    return models


def _race(models: dict[str, Any], tokens: torch.Tensor, progress: Callable[[str], None]) -> dict[str, Times]:
    times, short = {name: Times([], []) for name in models}, tokens[:, :SHORT_PROMPT]
    progress("Warming up")
    for model in models.values():
        _token_times(model, short, 4)
    for number in range(ROUNDS):
        progress(f"Round {number + 1} of {ROUNDS}")
        for name, model in models.items():
            first, *later = _token_times(model, short, NEW_TOKENS + 1)
            times[name].decode.append(len(later) / (later[-1] - first))
        for name, model in models.items():
            ours, theirs = times[OURS].prefill, times[name].prefill
            if not theirs or min(theirs) < FAR_BEHIND * min(ours):
                theirs.extend(_token_times(model, tokens, 1))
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
    models = _load(name, scheme, progress)
    config = models[OURS].config.get_text_config()
    length = min(LONG_PROMPT, getattr(config, "max_position_embeddings", LONG_PROMPT + 1) - 1)
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    times = _race(models, tokens, progress)
    progress("Checking the logits")
    accuracy = measure_accuracy(models[OURS], models["stock-f32"], tokens[:, :CHECKED_TOKENS])
    decode_goal = EXPERTS_GOAL if hasattr(config, "num_experts_per_tok") else DENSE_GOAL
    goals = _goals(times, accuracy, decode_goal, count_threads(threads))
    return ModelReport(describe_environment(), name, scheme, threads, length, times, accuracy, goals)
