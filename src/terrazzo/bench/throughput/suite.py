"""The suite of `--model` with `--llama-bench`, or with `--peers none`: tokens a second, and their price."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from terrazzo.bench.environment import describe_environment
from terrazzo.bench.harness import Options, Progress, split_list
from terrazzo.bench.operators import roofline
from terrazzo.bench.report import OURS, Goal, Report, Table, count_threads
from terrazzo.bench.throughput.cases import CASES, DECODE, Case
from terrazzo.bench.throughput.footprint import Footprint, footprint_of
from terrazzo.bench.throughput.ours import TimedEngine
from terrazzo.bench.throughput.peers import BATCHED_BENCH, Peer, find_peers
from terrazzo.bench.throughput.rounds import Result, entries_for, time_case
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import choose, printable
from terrazzo.runtime import set_num_threads

# Speed over the better peer's. The peers round activations to int8 too.
INT8_GOAL, FLOAT_GOAL = 1.25, 1.0
# The share of read bandwidth in decode, for a dense model that is too large for any cache to matter.
BANDWIDTH_GOAL, LARGE_MODEL = 0.8, 10**9
# Converters add and drop a few tensors. A larger difference in the number of weights means another model.
_SAME_SIZE = 0.05


def run(options: Options, progress: Progress) -> Report:
    name, threads, cases = str(options.model), max(options.thread_counts()), _chosen_cases(options)
    set_num_threads(threads)
    peers = _peers(options, cases, threads)
    progress(f"Loading {name}")
    checkpoint = Checkpoint(name)
    scheme = None if checkpoint.is_quantized and not options.is_given("scheme") else options.scheme
    engine = TimedEngine(checkpoint, scheme, options.precision, options.head_scheme)
    footprint = footprint_of(engine.model)
    _check_model(name, engine.max_context, footprint, cases, peers)

    results: dict[str, Result] = {}
    bandwidth = None
    for case, rivals in _pairings(cases, peers, footprint.has_experts):
        entries = entries_for(case, rivals, results[DECODE.name].best if DECODE.name in results else {})
        results[case.name] = time_case(case, engine, entries, options.rounds, progress)
        if case.name == DECODE.name:
            bandwidth = roofline.read_bandwidth()

    facts = describe_environment()
    settings = {"scheme": scheme, "head_scheme": options.head_scheme, "precision": options.precision}
    data: dict[str, Any] = {"environment": facts, "model": name, **settings, "threads": threads}
    data |= {"footprint": asdict(footprint) | {"bits_per_weight": footprint.bits_per_weight}, "peers": peers}
    data |= {"read_bandwidth": bandwidth, "cases": {key: _as_data(each) for key, each in results.items()}}
    machine = f"Terrazzo {facts['version']} on {facts['cpu']}, path {facts['path']}"
    sections: list[Table | str] = [
        f"{machine}: {printable(name)}, {count_threads(threads)}",
        _weights_table(options, scheme, footprint, peers),
        _speed_table(list(results.values())),
        *_remarks(list(results.values())),
    ]
    goals = [_speed_goal(each, options.precision) for each in results.values() if each.entries]
    if bandwidth is not None:
        read = footprint.step_bytes * results[DECODE.name].rate
        data["bandwidth_share"] = share = read / bandwidth
        sections.append(
            f"A decode step reads {footprint.step_bytes / 1e6:,.1f} MB of weights: {read / 1e9:.1f} GB/s, "
            f"{share:.0%} of the read bandwidth of {bandwidth / 1e9:.1f} GB/s."
        )
        if footprint.weights >= LARGE_MODEL and not footprint.has_experts:
            target, is_met = f"{BANDWIDTH_GOAL:.0%}", share >= BANDWIDTH_GOAL
            goals.append(Goal("Share of read bandwidth", str(DECODE), target, share, f"{share:.0%}", is_met))
    return Report(goals, data, sections)


def _chosen_cases(options: Options) -> list[Case]:
    if options.cases == "none":
        return []
    names = CASES if options.cases is None else split_list(options.cases)
    chosen = {choose(each, CASES, "--cases") for each in names}
    return [case for name, case in CASES.items() if name in chosen]


def _peers(options: Options, cases: Sequence[Case], threads: int) -> list[Peer]:
    if bool(options.llama_bench) != (options.gguf is not None):
        raise ValueError("--llama-bench and --gguf go together: a peer, and the model in its format")
    if options.gguf is None:
        return []
    peers = find_peers(options.llama_bench or (), options.gguf, threads)
    for peer in peers:
        if any(case.sequences > 1 for case in cases) and not peer.sibling(BATCHED_BENCH):
            raise ValueError(
                f"{peer.program.parent} has no {BATCHED_BENCH}; build it, or leave batch out of --cases"
            )
    return peers


def _check_model(
    name: str, max_context: int, footprint: Footprint, cases: Sequence[Case], peers: Sequence[Peer]
) -> None:
    for case in cases:
        if (needed := max(case.prompt, 1) + case.steps + 1) > max_context:
            raise ValueError(
                f"{name} has a context of {max_context:,} tokens, and the case {case.name} needs {needed:,}; "
                "leave it out of --cases"
            )
    sizes = footprint.weights, footprint.weights + footprint.table_weights  # with a tied table, and without
    for peer in peers:
        if all(abs(peer.weights / size - 1) > _SAME_SIZE for size in sizes):
            raise ValueError(
                f"{peer.gguf} has {peer.weights:,} weights, and {name} multiplies by {footprint.weights:,}; "
                "--gguf should be the same model"
            )


def _pairings(
    cases: Sequence[Case], peers: Sequence[Peer], has_experts: bool
) -> Iterator[tuple[Case, Sequence[Peer]]]:
    """Give each case its peers. Equal sequences read far fewer experts, so they are a case of their own."""
    for case in cases:
        is_apart = has_experts and case.sequences > 1
        yield case, [each for each in peers if not (is_apart and each.batches_are_uniform)]
        if is_apart and (uniform := [each for each in peers if each.batches_are_uniform]):
            yield case.uniform(), uniform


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


def _weights_table(
    options: Options, scheme: str | None, footprint: Footprint, peers: Sequence[Peer]
) -> Table:
    ours = f"{scheme or 'as stored'}, head {options.head_scheme or 'as stored'}, {options.precision}"
    rows = [(OURS, ours, f"{footprint.bits_per_weight:.2f}")]
    rows += [(each.name, each.model_type, f"{each.bits_per_weight:.2f}") for each in peers]
    return Table("Weights", ("Contender", "Format", "Bits a weight"), rows, labels=2)


def _speed_table(results: Sequence[Result]) -> Table:
    rows = []
    for result in results:
        sides = [(OURS, "", result.rate, result.ours)]
        sides += [(name, str(each.setup), each.rate, each.rates) for name, each in result.best.items()]
        rows += [
            (result.case, name, setup, f"{rate:.1f}", f"{min(rates):.1f} to {max(rates):.1f}")
            for name, setup, rate, rates in sides
        ]
    header = "Case", "Contender", "Set-up", "Median", "Range"
    return Table("Tokens a second", header, rows, labels=3, is_grouped=True)


def _remarks(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if result.case.is_uniform:
            names = " and ".join(dict.fromkeys(each.peer.name for each in result.entries))
            yield (
                f"The {BATCHED_BENCH} of {names} gives all sequences the same tokens, which then share their "
                "experts. It is compared with equal sequences of ours."
            )
        for each in result.entries:
            if each.failure is not None:
                yield printable(f"{result.case}: {each.peer.name} failed with {each.setup}: {each.failure}")


def _speed_goal(result: Result, precision: str) -> Goal:
    goal, ratio = INT8_GOAL if precision == "int8" else FLOAT_GOAL, result.ratio
    measured, is_met = ("a peer failed", None) if ratio is None else (f"{ratio:.2f}x", ratio >= goal)
    return Goal("To the better peer", str(result.case), f"{goal:g}x", ratio, measured, is_met)
