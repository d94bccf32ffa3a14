"""What to run: the command line's options, parsed and checked."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from terrazzo.bench.linear import LINEAR
from terrazzo.bench.mla import MLA
from terrazzo.bench.moe import MOE
from terrazzo.bench.quantize import QUANTIZE
from terrazzo.bench.rows import ROW_SUITES
from terrazzo.bench.schemes import SCHEME_SUITES
from terrazzo.bench.suite import Shape, Suite
from terrazzo.runtime.status import status

SUITES: dict[str, Suite[Any]] = {
    "linear": LINEAR,
    **SCHEME_SUITES,
    "moe": MOE,
    "mla": MLA,
    "quantize": QUANTIZE,
    **ROW_SUITES,
}
DEFAULT_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 512)


@dataclass(frozen=True)
class Settings:
    suites: Sequence[Suite[Any]]
    shapes: Sequence[Shape]  # empty for each operator's own
    batches: Sequence[int]
    threads: Sequence[int]
    peers: Collection[str]
    seconds: float
    probes: bool

    def batches_of(self, suite: Suite[Any]) -> Sequence[int]:
        return suite.batches if suite.batches and self.batches is DEFAULT_BATCHES else self.batches


def parse_settings(
    *,
    operators: str | None = None,
    shapes: str | None = None,
    batches: str | None = None,
    threads: str | None = None,
    peers: str | None = None,
    seconds: float = 1.0,
    probes: bool = True,
) -> Settings:
    """Each text is a comma-separated list, or None for the default."""
    if not (math.isfinite(seconds) and seconds > 0):
        raise ValueError(f"--seconds is {seconds}; it should be a positive number")
    suites = [SUITES[name] for name in _choices("--op", operators, SUITES)]
    if operators is None and (shapes or batches):
        suites = [suite for suite in suites if suite.batches is None]
    return Settings(
        suites=suites,
        shapes=[] if shapes is None else [_shape(text, suites) for text in _items(shapes)],
        batches=DEFAULT_BATCHES if batches is None else sorted({_count("--m", m) for m in _items(batches)}),
        threads=_thread_counts(threads),
        peers=_peers(peers, suites),
        seconds=seconds,
        probes=probes,
    )


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",")))


def _is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def _count(option: str, text: str) -> int:
    if not _is_count(text):
        raise ValueError(f"{option} has {text!r}; it should list positive integers, such as 1,2")
    return int(text)


def _choices(option: str, text: str | None, known: Collection[str]) -> list[str]:
    chosen = list(known) if text is None else _items(text)
    for name in chosen:
        if name not in known:
            raise ValueError(f"{option} has {name!r}; it should list some of {', '.join(known)}")
    return chosen


def _shape(text: str, suites: Sequence[Suite[Any]]) -> Shape:
    sizes = text.lower().split("x")
    for suite in suites:
        if len(sizes) != len(suite.dimensions) or not all(map(_is_count, sizes)):
            form, example = "x".join(suite.dimensions), "x".join(map(str, suite.shapes[0]))
            raise ValueError(f"--shape has {text!r}; for {suite.name} it should be {form}, such as {example}")
    return tuple(map(int, sizes))


def _thread_counts(text: str | None) -> list[int]:
    cores = status()["allowed_cores"]
    items = _items("1,all" if text is None else text)
    counts = sorted({cores if item == "all" else _count("--threads", item) for item in items})
    if counts[-1] > cores:
        raise ValueError(f"--threads has {counts[-1]}; it should be at most {cores}, the allowed cores")
    return counts


def _peers(text: str | None, suites: Sequence[Suite[Any]]) -> set[str]:
    """A package's name stands for all of its peers."""
    if text == "none":
        return set()
    peers = [contender for suite in suites for contender in suite.contenders if contender.is_peer]
    known = sorted({name for peer in peers for name in (peer.name, peer.package) if name})
    chosen = _choices("--peers", text, known)
    return {peer.name for peer in peers if peer.name in chosen or peer.package in chosen}
