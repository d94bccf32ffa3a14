"""What a run of whole models has measured, and how that is judged and reported."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from terrazzo.bench.environment import describe_environment
from terrazzo.bench.report import OURS, Goal, Report, Table, count_threads
from terrazzo.bench.throughput.cases import DECODE
from terrazzo.bench.throughput.footprint import Footprint
from terrazzo.bench.throughput.peers import BATCHED_BENCH, Peer, gguf_bits_per_weight
from terrazzo.bench.throughput.quality import Quality
from terrazzo.bench.throughput.rounds import Result
from terrazzo.diagnostics import printable

# Speed over the better peer's. The peers round activations to int8 too.
INT8_GOAL, FLOAT_GOAL = 1.25, 1.0
# The share of read bandwidth in decode, for a dense model that is too large for any cache to matter.
BANDWIDTH_GOAL, LARGE_MODEL = 0.8, 10**9
ADDED_DIVERGENCE_GOAL = 0.005


@dataclass(frozen=True)
class Settings:
    """How the engine was set up. A scheme of None leaves weights as they are stored."""

    model: str
    scheme: str | None
    head_scheme: str | None
    precision: str
    kv_cache_dtype: str
    threads: int


@dataclass(frozen=True)
class Bandwidth:
    """Bytes a second: of weights in our decode, and the most that the same threads can read."""

    decode: float
    machine: float

    @property
    def share(self) -> float:
        return self.decode / self.machine


@dataclass(frozen=True)
class Summary:
    settings: Settings
    footprint: Footprint
    peers: Sequence[Peer]
    results: Sequence[Result]
    bandwidth: Bandwidth | None
    quality: Quality | None

    def report(self) -> Report:
        facts, settings = describe_environment(), self.settings
        data = {
            "environment": facts,
            **asdict(settings),
            "footprint": asdict(self.footprint) | {"bits_per_weight": self.footprint.bits_per_weight},
            "peers": self.peers,
            "gguf_bits_per_weight": self._gguf_bits if self.peers else None,
            "cases": {each.case.name: _as_data(each) for each in self.results},
            "bandwidth": self.bandwidth,
            "quality": self.quality,
        }
        machine = f"Terrazzo {facts['version']} on {facts['cpu']}, path {facts['path']}"
        title = f"{machine}: {printable(settings.model)}, {count_threads(settings.threads)}"
        remarks = map(printable, self._remarks())
        return Report([*self._goals()], data, [title, self._weights(), self._speeds(), *remarks])

    @property
    def _gguf_bits(self) -> float:
        return gguf_bits_per_weight(self.peers, self.footprint.weights)

    def _weights(self) -> Table:
        scheme, head = (each or "as stored" for each in (self.settings.scheme, self.settings.head_scheme))
        sides = [(OURS, f"{scheme}, head {head}, {self.settings.precision}", self.footprint.bits_per_weight)]
        sides += [(each.name, each.model_type, self._gguf_bits) for each in self.peers]
        header, rows = (
            ["Contender", "Format", "Bits a weight"],
            [[*each[:2], f"{each[2]:.2f}"] for each in sides],
        )
        if self.quality is not None:
            means = {name: f"{mean:.4f}" for name, mean in self.quality.from_original.items()}
            header, rows = [*header, "KL divergence"], [[*row, means.get(row[0], "")] for row in rows]
        return Table("Weights", header, rows, labels=2)

    def _speeds(self) -> Table:
        rows = []
        for result in self.results:
            sides = [(OURS, "", result.rate, result.ours)]
            sides += [(name, str(each.setup), each.rate, each.rates) for name, each in result.best.items()]
            rows += [
                (result.case, name, setup, f"{rate:.1f}", f"{min(rates):.0f} to {max(rates):.0f}")
                for name, setup, rate, rates in sides
            ]
        header = "Case", "Contender", "Set-up", "Median", "Range"
        return Table("Tokens a second", header, rows, labels=3, is_grouped=True)

    def _remarks(self) -> Iterator[str]:
        for result in self.results:
            if result.case.is_uniform:
                names = " and ".join(dict.fromkeys(each.peer.name for each in result.entries))
                yield (
                    f"The {BATCHED_BENCH} of {names} gives all sequences the same tokens, which then share "
                    "their experts. It is compared with equal sequences of ours."
                )
            for each in result.entries:
                if each.failure is not None:
                    yield f"{result.case}: {each.peer.name} failed with {each.setup}: {each.failure}"
        if (read := self.bandwidth) is not None:
            yield (
                f"A decode step reads {self.footprint.step_bytes / 1e6:,.1f} MB of weights: "
                f"{read.decode / 1e9:.1f} GB/s, {read.share:.0%} of the read bandwidth of "
                f"{read.machine / 1e9:.1f} GB/s."
            )
        if self.quality is not None:
            yield f"KL divergence is from the float model, in nats, over {self.quality.tokens:,} tokens."
            for name, failure in self.quality.failures.items():
                yield f"KL divergence: {name} failed: {failure}"

    def _goals(self) -> Iterator[Goal]:
        precision = self.settings.precision
        goal = INT8_GOAL if precision == "int8" else FLOAT_GOAL
        for result in (each for each in self.results if each.entries):
            ratio = result.ratio
            measured, is_met = ("a peer failed", None) if ratio is None else (f"{ratio:.2f}x", ratio >= goal)
            yield Goal("To the better peer", str(result.case), f"{goal:g}x", ratio, measured, is_met)
        if self.bandwidth and self.footprint.weights >= LARGE_MODEL and not self.footprint.has_experts:
            share, target = self.bandwidth.share, f"{BANDWIDTH_GOAL:.0%}"
            yield Goal("Read bandwidth", str(DECODE), target, share, f"{share:.0%}", share >= BANDWIDTH_GOAL)
        if self.quality and (added := self.quality.from_exact) is not None:
            target, is_met = f"under {ADDED_DIVERGENCE_GOAL}", added < ADDED_DIVERGENCE_GOAL
            yield Goal(
                "Added KL divergence", f"{precision}, from exact", target, added, f"{added:.4f}", is_met
            )


def _as_data(result: Result) -> dict[str, Any]:
    rounds = [
        {"peer": each.peer.name, "setup": str(each.setup), "rates": each.rates, "failure": each.failure}
        for each in result.entries
    ]
    return asdict(result.case) | {
        "tokens_per_second": {OURS: result.rate} | {name: each.rate for name, each in result.best.items()},
        "best_setups": {name: str(each.setup) for name, each in result.best.items()},
        "ratio": result.ratio,
        "rates": result.ours,
        "peer_rounds": rounds,
    }
