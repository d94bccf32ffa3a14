"""Times one case in interleaved rounds, which also find each peer's best set-up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from terrazzo.bench.harness import Progress
from terrazzo.bench.throughput.cases import Case
from terrazzo.bench.throughput.ours import TimedEngine
from terrazzo.bench.throughput.peers import Peer, PeerFailure, Setup

# After the first round a peer keeps its second-best set-up, if that has this share of the best one's speed.
CLOSE = 0.85


@dataclass
class Entry:
    """A peer in one set-up, and its tokens a second in each round that it has run."""

    peer: Peer
    setup: Setup
    rates: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def rate(self) -> float:
        return median(self.rates)


@dataclass
class Result:
    """A case's rounds. `best` has, by name, each peer's fastest set-up of those that ran to the end."""

    case: Case
    ours: list[float]
    entries: list[Entry]
    best: dict[str, Entry]

    @property
    def rate(self) -> float:
        return median(self.ours)

    @property
    def ratio(self) -> float | None:
        """Our speed over the better peer's, or None if any peer is without a speed."""
        if not self.best or any(each.peer.name not in self.best for each in self.entries):
            return None
        return self.rate / max(each.rate for each in self.best.values())


def entries_for(case: Case, peers: Sequence[Peer], in_decode: Mapping[str, Entry]) -> list[Entry]:
    """List the set-ups to try. At depth, where a try is costly, repacking is as it was best `in_decode`."""
    settled = {name: each.setup.repack for name, each in in_decode.items() if case.is_at_depth}
    return [
        Entry(peer, setup)
        for peer in peers
        for setup in peer.setups(case)
        if settled.get(peer.name, setup.repack) == setup.repack
    ]


def time_case(
    case: Case, engine: TimedEngine, entries: list[Entry], rounds: int, progress: Progress
) -> Result:
    progress(f"{case}: warming up")
    engine.rate(case, seed=0)
    ours, running = [], entries
    for number in range(1, rounds + 1):
        progress(f"{case}: round {number} of {rounds}")
        ours.append(engine.rate(case, seed=number))
        for entry in running:
            try:
                entry.rates.append(entry.peer.rate(case, entry.setup))
            except PeerFailure as failure:
                entry.failure = str(failure)
                progress(f"{entry.peer.name} failed with {entry.setup}: {failure}")
        running = _fastest(running, 2 if number == 1 else 1)
    return Result(case, ours, entries, {each.peer.name: each for each in _fastest(running, 1)})


def _fastest(entries: Sequence[Entry], count: int) -> list[Entry]:
    """Keep at most `count` of each peer's set-ups."""
    kept = []
    for name in dict.fromkeys(each.peer.name for each in entries):
        own = [each for each in entries if each.peer.name == name and each.failure is None]
        own.sort(key=lambda each: -each.rate)
        kept += [each for each in own[:count] if each.rate >= CLOSE * own[0].rate]
    return kept
