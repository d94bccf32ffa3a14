"""The result of a tuning search, and its record in the cache."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from terrazzo.host import cache
from terrazzo.host.provider import Candidate

FORMAT_VERSION = 1

Verdict = Literal["right", "estimated", "wrong", "failed", "not compiled"]


def label(candidate: Candidate) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in candidate.items())


class Outcome(NamedTuple):
    """How one candidate did. Only one that is right or estimated has a time; the others have a reason."""

    candidate: Candidate
    verdict: Verdict
    seconds: float | None = None
    reason: str = ""

    def __str__(self) -> str:
        finding = self.verdict if self.seconds is None else f"{self.seconds * 1e6:,.1f} us"
        finding += ", estimated" * (self.verdict == "estimated")
        return ": ".join(filter(None, [label(self.candidate), finding, self.reason.partition("\n")[0]]))


@dataclass(frozen=True)
class Tuning:
    """One search: what was tuned and where, how each candidate did, and the number of the one chosen."""

    subject: str
    outcomes: tuple[Outcome, ...]
    chosen: int

    @property
    def choice(self) -> Candidate:
        return self.outcomes[self.chosen].candidate

    def __str__(self) -> str:
        rows = [f"  {'*' if n == self.chosen else ' '} {each}" for n, each in enumerate(self.outcomes)]
        return "\n".join([self.subject, *rows])


def store(key: str, tuning: Tuning) -> None:
    """Cache a tuning. The candidates are part of the key, so the record has only their positions."""
    outcomes = [each[1:] for each in tuning.outcomes]
    record = {"version": FORMAT_VERSION, "chosen": tuning.chosen, "outcomes": outcomes}
    cache.write("tunings", key, json.dumps(record).encode())


def recall(key: str, subject: str, candidates: Sequence[Candidate]) -> Tuning | None:
    """Read a cached tuning, or None if its record is absent, damaged, or of another version."""
    try:
        record = json.loads(cache.read("tunings", key) or "null")
        if record["version"] != FORMAT_VERSION:
            return None
        outcomes = tuple(
            Outcome(candidate, verdict, seconds and float(seconds), str(reason))
            for candidate, (verdict, seconds, reason) in zip(candidates, record["outcomes"], strict=True)
        )
        chosen = record["chosen"]
        is_sound = chosen >= 0 and outcomes[chosen].verdict == "right"
    except (ValueError, TypeError, LookupError):
        return None
    return Tuning(subject, outcomes, chosen) if is_sound else None
