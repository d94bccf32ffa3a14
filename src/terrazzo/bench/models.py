"""The suite of `--model`: decode, prefill and the logits' error, beside stock transformers.

Models are timed in turns, through the code that `terrazzo generate` runs. Ours is the engine, with
`tz.load_model` beside it; or, for an architecture that the engine lacks, `tz.load_model` alone.
"""

from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from terrazzo.bench.environment import describe_environment
from terrazzo.bench.harness import Options, Progress
from terrazzo.bench.report import OURS, Goal, Report, Table, count_threads
from terrazzo.bench.timing import FAR_BEHIND, settle
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.engine.engine import Engine
from terrazzo.engine.interactive.answer import Generation, stream_answer
from terrazzo.engine.sampling import SamplingParams
from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.architectures import read_tokenizer
from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.generate import generate_tokens
from terrazzo.integrations.transformers.layers import QuantizedLinear
from terrazzo.models.config import Unsupported
from terrazzo.ops import QuantizedTensor
from terrazzo.runtime import set_num_threads

ROUNDS = 3
SHORT_PROMPT, NEW_TOKENS, LONG_PROMPT, CHECKED_TOKENS = 8, 32, 512, 64
# Speed over the faster stock model's. Reading fewer bytes gains more where more of them are quantised.
DENSE_GOAL, EXPERTS_GOAL, PREFILL_GOAL = 2.2, 3.0, 1.0
_STOCK = {"stock-f32": torch.float32, "stock-bf16": torch.bfloat16}
_ADAPTER = "load_model"
LIMIT = 1e-3
# Where the last expert that is chosen leads the next by less than this, rounding may choose either.
NEAR_TIE = 1e-4


@dataclass(frozen=True)
class Accuracy:
    """The logits' worst relative L2 error, at positions without and with a near-tie in a router."""

    positions: int
    error: float
    near_ties: int
    error_at_near_ties: float

    @property
    def is_met(self) -> bool:
        return self.error <= LIMIT

    def __str__(self) -> str:
        ties = f" Routers nearly tie at {self.near_ties}, where the error is {self.error_at_near_ties:.1e}."
        return f"Logits were checked at {self.positions} positions.{ties if self.near_ties else ''}"


def _dequantize_into(stock: Any, ours: Any) -> None:
    for name, module in ours.named_modules():
        if isinstance(module, QuantizedLinear):
            stock.get_submodule(name).weight = torch.nn.Parameter(module.weight.dequantize())
        elif isinstance(module, Experts) and isinstance(module.w1, QuantizedTensor):
            theirs, first, second = stock.get_submodule(name), module.w1.dequantize(), module.w2.dequantize()
            if theirs.has_gate and not theirs.is_concatenated:
                first = torch.stack(first.chunk(2, 1), 2).flatten(1, 2)
            stacks = theirs.gate_up_proj if theirs.has_gate else theirs.up_proj, theirs.down_proj
            for stack, values in zip(stacks, (first, second), strict=True):
                stack.copy_(values.mT if theirs.is_transposed else values)


@torch.no_grad()
def measure_accuracy(ours: Any, stock: Any, tokens: torch.Tensor) -> Accuracy:
    """Compare our logits with those of `stock`, whose weights are overwritten with ours, dequantised.

    Our model prefills half of the tokens, and decodes the rest one by one.
    """
    _dequantize_into(stock, ours)
    count, chosen = tokens.shape[1], getattr(stock.config, "num_experts_per_tok", 0)
    expected = stock(tokens, **({"output_router_logits": True} if chosen else {}))
    steps = [ours(tokens[:, : count // 2], use_cache=True)]
    for token in torch.split(tokens[:, count // 2 :], 1, 1):
        steps.append(ours(token, cache=steps[-1].cache, use_cache=True))
    actual, wanted = torch.cat([each.logits[0] for each in steps]).double(), expected.logits[0].double()
    errors = (actual - wanted).norm(dim=-1) / wanted.norm(dim=-1)

    is_tied = torch.zeros(count, dtype=torch.bool)
    for logits in expected.router_logits if chosen else ():
        gaps = -logits.sort(descending=True).values.diff()
        is_tied |= (gaps[:, chosen - 1 : chosen] < NEAR_TIE).any(1)
    clear, tied = (float(errors.where(each, 0).max()) for each in (~is_tied, is_tied))
    return Accuracy(count, clear, int(is_tied.sum()), tied)


@dataclass(frozen=True)
class Times:
    """A model's figures in each round: decode in tokens a second, and prefill in seconds."""

    decode: list[float]
    prefill: list[float]

    def cells(self) -> list[str]:
        decode = [f"{pick(self.decode):.1f}" for pick in (median, max)]
        return decode + [f"{pick(self.prefill):.3f}" for pick in (median, min)]


def _timed(model: Any, tokenizer: Any, prompt: torch.Tensor, count: int) -> Generation:
    settle()
    if isinstance(model, Engine):
        tokens, params = prompt[0].tolist(), SamplingParams(count, ignore_eos=True)
        return stream_answer(model, tokens, params, lambda text: None, continues_prompt=True, dtype="float32")
    return generate_tokens(model, tokenizer, prompt[0].tolist(), count)


def _load(name: str, scheme: str, progress: Progress) -> tuple[dict[str, Any], Any]:
    """Load each contender's model, and the tokenizer if the checkpoint has one."""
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
    with suppress(Unsupported):  # Each round has the same prompt, which has to be computed again.
        models = {OURS: Engine(checkpoint, scheme, prefix_cache=False), _ADAPTER: models.pop(OURS), **models}
    return models, tokenizer


def _race(
    models: dict[str, Any], tokenizer: Any, tokens: torch.Tensor, progress: Progress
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


def run(options: Options, progress: Progress) -> Report:
    name, scheme, threads = str(options.model), options.scheme, max(options.thread_counts())
    set_num_threads(threads)
    torch.set_num_threads(threads)
    models, tokenizer = _load(name, scheme, progress)
    loaded = models.get(_ADAPTER, models[OURS])
    config = loaded.config.get_text_config()
    length = min(LONG_PROMPT, getattr(config, "max_position_embeddings", LONG_PROMPT + 1) - 1)
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    times = _race(models, tokenizer, tokens, progress)
    progress("Checking the logits")
    accuracy = measure_accuracy(loaded, models["stock-f32"], tokens[:, :CHECKED_TOKENS])
    decode_goal = EXPERTS_GOAL if hasattr(config, "num_experts_per_tok") else DENSE_GOAL
    goals = _goals(times, accuracy, decode_goal, count_threads(threads))

    facts = describe_environment()
    data = {"environment": facts, "model": name, "scheme": scheme, "threads": threads}
    data |= {"prefill_tokens": length, "times": times, "accuracy": accuracy}
    header = "Contender", "Decode, tokens/s", "Best", f"Prefill of {length}, s", "Best"
    rows = [(contender, *each.cells()) for contender, each in times.items()]
    table = Table(f"{name}, {scheme}, {count_threads(threads)}", header, rows)
    machine = f"Terrazzo {facts['version']} on {facts['cpu']}, path {facts['path']}"
    return Report(goals, data, [machine, table, str(accuracy)], accuracy.is_met)
