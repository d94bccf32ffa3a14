"""The benchmark harness: the registry of suites, their options, and running one and printing its report."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from terrazzo.bench.report import Report
from terrazzo.host.threads import allowed_cores

Progress = Callable[[str], None]


class Suite(NamedTuple):
    """A benchmark, whose `module` has `run(options, progress) -> Report`.

    A module is imported only to run it: some need PyTorch or `kernels`, and Triton fails after TensorFlow.
    """

    module: str
    takes: tuple[str, ...] = ()  # which of `_SELECTIVE` apply
    limit: str = "has fixed problems"  # why the others do not


_SELECTIVE = ("op", "shape", "m", "threads", "peers", "plot")

# Each but the first, which is the default, is chosen by the option of its name.
SUITES = {
    "operators": Suite("operators.suite", _SELECTIVE),
    "gpus": Suite("gpus", ("op", "peers", "threads"), "has one fixed problem for each kernel"),
    "model": Suite("models", ("threads",), "has fixed prompts and peers"),
    "engine": Suite("engine", ("threads",), "has fixed prompts"),
    "long_context": Suite("long_context", ("threads",)),
    "streams": Suite("streams"),
    "tensorflow": Suite("tensorflow"),
    "emulator": Suite("emulator"),
    "bundles": Suite("bundles"),
    "plain": Suite("plain", ("threads",)),
    "estimates": Suite("estimates.suite"),
    "aiter": Suite("estimates.aiter", ("op", "m"), "has fixed layers"),
}
# What `--model` runs with `--llama-bench` or `--peers none`, and the options that only it has.
_THROUGHPUT = Suite("throughput.suite", ("threads", "peers"), "has fixed prompts")
_OF_THROUGHPUT = ("llama_bench", "gguf", "precision", "head_scheme", "cases", "rounds", "text", "original")


@dataclass(frozen=True)
class Options:
    """The options of `terrazzo bench`. Lists are comma-separated text, or None for the suite's default."""

    op: str | None = None
    shape: str | None = None
    m: str | None = None
    threads: str = "1,all"
    peers: str | None = None
    seconds: float = 1.0
    probes: bool = True
    gpus: str | None = None
    model: str | None = None
    scheme: str = "fp8-block128"
    engine: str | None = None
    long_context: bool = False
    tensorflow: bool = False
    streams: bool = False
    emulator: str | None = None
    bundles: bool = False
    as_json: bool = False
    plot: Path | None = None
    llama_bench: list[Path] | None = None
    gguf: Path | None = None
    precision: str = "exact"
    head_scheme: str | None = None
    cases: str | None = None
    rounds: int = 3
    text: Path | None = None
    original: str | None = None
    plain: bool = False
    estimates: Path | None = None
    binaries: Path | None = None
    aiter: Path | None = None

    def __post_init__(self) -> None:
        if not (math.isfinite(self.seconds) and self.seconds > 0):
            raise ValueError(f"--seconds is {self.seconds}; it should be a positive number")
        if self.rounds < 1:
            raise ValueError(f"--rounds is {self.rounds}; it should be at least 1")

    def is_given(self, name: str) -> bool:
        return bool(getattr(self, name, None) != getattr(Options, name, None))

    def thread_counts(self) -> list[int]:
        cores, items = allowed_cores(), split_list(self.threads)
        counts = sorted({cores if item == "all" else parse_count("--threads", item) for item in items})
        if counts[-1] > cores:
            raise ValueError(f"--threads has {counts[-1]}; it should be at most {cores}, the allowed cores")
        return counts


def split_list(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",")))


def is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def parse_count(option: str, text: str) -> int:
    if not is_count(text):
        raise ValueError(f"{option} has {text!r}; it should list positive integers, such as 1,2")
    return int(text)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def run_suite(options: Options) -> Report:
    """Run the suite that the options choose, with its progress on stderr."""
    name, *others = [name for name in SUITES if options.is_given(name)] or ["operators"]
    flag, *other_flags = map(_flag, (name, *others))
    if others:
        raise ValueError(f"{flag} and {other_flags[0]} are separate benchmarks; give one")
    suite = SUITES[name]
    if options.binaries is not None and name != "estimates":
        raise ValueError("--binaries needs --estimates")
    if name == "model" and (options.llama_bench or options.peers == "none"):
        if options.llama_bench and options.peers is not None:
            raise ValueError("--llama-bench names the peers; leave out --peers")
        suite = _THROUGHPUT
    elif given := [_flag(each) for each in _OF_THROUGHPUT if options.is_given(each)]:
        raise ValueError(f"{given[0]} needs --model, with either --llama-bench or --peers none")
    if refused := [f"--{each}" for each in _SELECTIVE if options.is_given(each) and each not in suite.takes]:
        raise ValueError(f"{flag} {suite.limit} and no plot; leave out {' and '.join(refused)}")
    module = import_module(f"terrazzo.bench.{suite.module}")
    report: Report = module.run(options, lambda message: print(message, file=sys.stderr, flush=True))
    return report


def main(options: Options) -> int:
    """Run a suite, print its report, and return the exit status: 1 if a result of Terrazzo's was wrong."""
    report = run_suite(options)
    if options.as_json:
        print(report.to_json(), flush=True)
    else:
        Console().print(report.render())
    if options.plot is not None and report.save_plot is not None:
        report.save_plot(options.plot)
    return 0 if report.is_correct else 1
