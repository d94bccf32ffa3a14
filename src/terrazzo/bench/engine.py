"""The suite of `--engine`: start-up, a decode step's overhead, batching and prefix reuse, on one model."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from random import Random
from statistics import median

from terrazzo.bench.environment import describe_environment
from terrazzo.bench.harness import Options, Progress
from terrazzo.bench.report import Goal, Report, count_threads
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.engine.engine import Engine
from terrazzo.engine.sampling import SamplingParams
from terrazzo.runtime import set_num_threads
from terrazzo.runtime.streams.profiles import profile

ROUNDS = 3
SHORT_PROMPT, NEW_TOKENS, REQUESTS, PREFIX, TURN = 8, 64, 8, 1000, 16
# A step is recorded as a graph within this many tokens.
_WARM_STEPS = 8


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class _Trials:
    """Each method measures once, on prompts that the engine has not seen."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._random = engine, Random(0)
        self.is_correct = True

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self.engine.vocab_size), k=length)

    def _generate(self, prompts: list[list[int]], tokens: int) -> list[list[int]]:
        done = self.engine.generate(prompts, tokens, ignore_eos=True)
        self.is_correct &= all(each.finish_reason == "length" for each in done)
        return [each.token_ids for each in done]

    def decode(self) -> tuple[float, float]:
        """Return the seconds of a decode step, and those that it spends in kernels."""
        params = SamplingParams(_WARM_STEPS + NEW_TOKENS + 1, ignore_eos=True)
        with closing(self.engine.stream(self._prompt(SHORT_PROMPT), params)) as updates:
            list(islice(updates, _WARM_STEPS))
            with profile(None, summary=False) as trace:
                seconds = _seconds(lambda: list(islice(updates, NEW_TOKENS)))
        inside = sum(span.end - span.start for span in trace.spans if span.kind == "program")
        return seconds / NEW_TOKENS, inside / NEW_TOKENS

    def batching(self) -> tuple[float, float]:
        """Return the seconds for the requests in turn, and for as many at once."""
        apart, together = ([self._prompt(SHORT_PROMPT) for _ in range(REQUESTS)] for _ in range(2))
        in_turn = _seconds(lambda: [self._generate([each], NEW_TOKENS) for each in apart])
        return in_turn, _seconds(lambda: self._generate(together, NEW_TOKENS))

    def second_turn(self) -> tuple[float, float]:
        """Return the seconds to a second turn's first token, with the first turn uncached and cached."""
        first = self._prompt(PREFIX)
        second = first + self._generate([first], TURN)[0] + self._prompt(TURN)
        cached = _seconds(lambda: self._generate([second], 1))
        return _seconds(lambda: self._generate([self._prompt(len(second))], 1)), cached


def _medians(trial: Callable[[], tuple[float, ...]]) -> Iterator[float]:
    """Repeat a trial, and return the median of each of its figures. The first round only warms up."""
    rounds = [trial() for _ in range(ROUNDS + 1)]
    return map(median, zip(*rounds[1:], strict=True))


def run(options: Options, progress: Progress) -> Report:
    name, threads = str(options.engine), max(options.thread_counts())
    set_num_threads(threads)
    progress(f"Loading {name}")
    checkpoint = Checkpoint(name)
    scheme = None if checkpoint.is_quantized else options.scheme
    trials = _Trials(engine := Engine(checkpoint, scheme))
    if engine.max_context < (needed := PREFIX + 2 * TURN + 1):
        raise ValueError(f"{name} has a context of {engine.max_context} tokens; --engine needs {needed}")

    command = [sys.executable, "-m", "terrazzo", "generate", "-n", "3", "--threads", str(threads)]
    command += [*(["--scheme", scheme] if scheme else []), "--", str(checkpoint.folder), "Hello"]
    seconds: dict[str, float] = {}
    if engine.tokenizer is not None:
        progress("Starting processes")
        (seconds["process"],) = _medians(
            lambda: (_seconds(lambda: subprocess.run(command, check=True, capture_output=True)),)
        )
    progress("Decoding")
    seconds["step"], seconds["step_in_kernels"] = _medians(trials.decode)
    progress("Batching")
    seconds["in_turn"], seconds["at_once"] = _medians(trials.batching)
    progress("Reusing a prefix")
    seconds["turn_uncached"], seconds["turn_cached"] = _medians(trials.second_turn)

    facts = describe_environment()
    data = {"environment": facts, "model": name, "scheme": scheme, "threads": threads, "seconds": seconds}
    machine = f"Terrazzo {facts['version']} on {facts['cpu']}, path {facts['path']}"
    return Report(_goals(seconds), data, [f"{machine}: {name}, {count_threads(threads)}"], trials.is_correct)


def _goals(seconds: dict[str, float]) -> list[Goal]:
    outside = 1 - seconds["step_in_kernels"] / seconds["step"]
    step = f"a step of {1e3 * seconds['step']:.2f} ms"
    goals = [Goal("Decode outside kernels", step, "under 5%", outside, f"{outside:.1%}", outside < 0.05)]
    for name, slow, fast, goal in (
        (f"{REQUESTS} requests at once, to in turn", seconds["in_turn"], seconds["at_once"], 2.5),
        ("A second turn's first token, to no cache", seconds["turn_uncached"], seconds["turn_cached"], 10),
    ):
        case, ratio = f"{fast:.3f} s against {slow:.3f} s", slow / fast
        goals.append(Goal(name, case, f"{goal}x", ratio, f"{ratio:.2f}x", ratio >= goal))
    if whole := seconds.get("process"):
        goals.append(Goal("terrazzo generate -n 3", "warm", "1.5 s", whole, f"{whole:.2f} s", whole <= 1.5))
    return goals
