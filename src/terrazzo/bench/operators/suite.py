"""Chooses the operators' benchmarks from the options, runs them, and reports the times and goals."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from terrazzo.bench.environment import describe_environment
from terrazzo.bench.harness import Options, Progress, is_count, parse_count, split_list
from terrazzo.bench.memory import last_level_cache
from terrazzo.bench.operators import roofline
from terrazzo.bench.operators.benchmark import Benchmark, Contender, Entry, Measurement, Shape, by_problem
from terrazzo.bench.operators.linear import LINEAR, SCHEME_SUITES
from terrazzo.bench.operators.mla import MLA
from terrazzo.bench.operators.moe import MOE
from terrazzo.bench.operators.plot import check_plot_file, save_plot
from terrazzo.bench.operators.rowwise import QUANTIZE, RMS_NORM, SILU_MUL
from terrazzo.bench.packages import Unavailable, load, thread_count
from terrazzo.bench.report import WRONG, Report, Table, count_threads
from terrazzo.bench.timing import Timing, Trial, race, settle

BENCHMARKS: dict[str, Benchmark[Any]] = {
    each.name: each for each in (LINEAR, *SCHEME_SUITES.values(), MOE, MLA, QUANTIZE, RMS_NORM, SILU_MUL)
}
DEFAULT_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 512)
ROOFLINE_INTERVAL = 60.0
LARGEST_SMALL_BATCH = 32

_LEGEND = (
    "Ratio: the median over terrazzo's, so above 1 terrazzo is faster. "
    "Read, FMA: shares of the roofline. Error: the worst sampled row, against float64."
)


@dataclass(frozen=True)
class Settings:
    """What to run: the command line's options, parsed and checked."""

    benchmarks: Sequence[Benchmark[Any]]
    shapes: Sequence[Shape]  # empty for each operator's own
    batches: Sequence[int]
    threads: Sequence[int]
    peers: Collection[str]
    seconds: float
    probes: bool

    def batches_of(self, benchmark: Benchmark[Any]) -> Sequence[int]:
        return benchmark.batches if benchmark.batches and self.batches is DEFAULT_BATCHES else self.batches


@dataclass(frozen=True)
class Roofline:
    threads: int
    read_bandwidth: float = 0.0  # bytes a second
    fma_peak: float = 0.0  # f32 FLOP a second
    samples: int = 0


@dataclass(frozen=True)
class Note:
    """How a contender was set up, or why it did not run."""

    operator: str
    contender: str
    text: str


def run(options: Options, progress: Progress) -> Report:
    settings = parse_settings(options)
    if options.plot is not None:
        check_plot_file(options.plot)
    return measure(settings, progress)


def measure(settings: Settings, progress: Progress = lambda message: None) -> Report:
    return _Run(settings, progress).report()


def parse_settings(options: Options) -> Settings:
    shapes, batches = options.shape, options.m
    benchmarks = [BENCHMARKS[name] for name in _choices("--op", options.op, BENCHMARKS)]
    if options.op is None and (shapes or batches):
        benchmarks = [benchmark for benchmark in benchmarks if benchmark.batches is None]
    return Settings(
        benchmarks,
        [] if shapes is None else [_shape(text, benchmarks) for text in split_list(shapes)],
        DEFAULT_BATCHES if batches is None else sorted({parse_count("--m", m) for m in split_list(batches)}),
        options.thread_counts(),
        _peers(options.peers, benchmarks),
        options.seconds,
        options.probes,
    )


def _choices(option: str, text: str | None, known: Collection[str]) -> list[str]:
    chosen = list(known) if text is None else split_list(text)
    for name in chosen:
        if name not in known:
            raise ValueError(f"{option} has {name!r}; it should list some of {', '.join(known)}")
    return chosen


def _shape(text: str, benchmarks: Sequence[Benchmark[Any]]) -> Shape:
    sizes = text.lower().split("x")
    for benchmark in benchmarks:
        if len(sizes) != len(benchmark.dimensions) or not all(map(is_count, sizes)):
            form, example = "x".join(benchmark.dimensions), "x".join(map(str, benchmark.shapes[0]))
            raise ValueError(
                f"--shape has {text!r}; for {benchmark.name} it should be {form}, such as {example}"
            )
    return tuple(map(int, sizes))


def _peers(text: str | None, benchmarks: Sequence[Benchmark[Any]]) -> set[str]:
    """Return the chosen peers' names. A package's name stands for all of its peers."""
    if text == "none":
        return set()
    peers = [contender for benchmark in benchmarks for contender in benchmark.contenders if contender.is_peer]
    known = sorted({name for peer in peers for name in (peer.name, peer.package) if name})
    chosen = _choices("--peers", text, known)
    return {peer.name for peer in peers if peer.name in chosen or peer.package in chosen}


class _Run:
    """Holds the results of a run, and none of its operands."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self.settings, self.progress = settings, progress
        # With bytes and FLOP a second, which become shares once the roofline has had its last sample.
        self.results: list[tuple[Measurement, float, float]] = []
        self.setups: list[Note] = []
        self.skipped: list[Note] = []
        self.rooflines = {threads: Roofline(threads) for threads in settings.threads}
        self.roofline_due = dict.fromkeys(settings.threads, 0.0)
        self.is_correct = True

    def report(self) -> Report:
        settings = self.settings
        # Peers are imported before anything runs, since loading torch changes which threads Terrazzo uses.
        lineups = [self.with_loaded_peers(benchmark) for benchmark in settings.benchmarks]
        for benchmark in lineups:
            self.measure_benchmark(benchmark)
        for threads in settings.threads:
            with thread_count(threads):
                self.sample_roofline(threads)
        environment = describe_environment()

        measurements, goals = [self.with_shares(*result) for result in self.results], []
        for benchmark in settings.benchmarks:
            problems = by_problem(one for one in measurements if one.operator == benchmark.name)
            goals += [goal for group in problems.values() for goal in benchmark.goals(group)]
            if settings.probes and benchmark.probes:
                self.progress(f"{benchmark.name}: overhead, first calls and memory")
                goals += benchmark.probes(settings.shapes or benchmark.shapes, settings.batches)

        rooflines = list(self.rooflines.values())
        setups, skipped = (list(dict.fromkeys(notes)) for notes in (self.setups, self.skipped))
        data = {
            "environment": environment,
            "last_level_cache": last_level_cache(),
            "rooflines": rooflines,
            "measurements": measurements,
            "setups": setups,
            "skipped": skipped,
            "terrazzo_correct": self.is_correct,
        }
        sections: list[Table | str] = [f"{_machine(environment, rooflines)}\n\n{_LEGEND}"]
        sections += [_times(title, group) for title, group in by_problem(measurements).items()]
        for title, notes in (("Set-ups", setups), ("Peers that did not run", skipped)):
            sections.append(Table(title, ("Operator", "Contender", ""), list(map(astuple, notes)), labels=3))
        machine = f"{environment['cpu']} ({environment['path']})"
        plot = partial(save_plot, measurements, machine, len(rooflines))
        return Report(goals, data, sections, self.is_correct, plot)

    def with_loaded_peers(self, benchmark: Benchmark[Any]) -> Benchmark[Any]:
        """Return the benchmark with only those peers that are chosen, and that can be imported."""
        loaded = []
        for contender in benchmark.contenders:
            if contender.package is None:
                loaded.append(contender)
            elif contender.name in self.settings.peers:
                with self.skipping_failed_peer(benchmark, contender):
                    load(contender.package)
                    loaded.append(contender)
        return replace(benchmark, contenders=loaded)

    def measure_benchmark(self, benchmark: Benchmark[Any]) -> None:
        for shape in self.settings.shapes or benchmark.shapes:
            for label, problem in benchmark.problems(shape, self.settings.batches_of(benchmark)).items():
                for threads in self.settings.threads:
                    with thread_count(threads):
                        if time.monotonic() >= self.roofline_due[threads]:
                            self.sample_roofline(threads)
                        self.measure_problem(benchmark, label, problem, threads)

    def measure_problem(self, benchmark: Benchmark[Any], label: str, problem: Any, threads: int) -> None:
        title = f"{benchmark.name} {label}, {count_threads(threads)}"
        self.progress(f"{title}: preparing")
        peers = [contender.name for contender in benchmark.contenders if contender.is_peer]
        with ExitStack() as cleanup:
            entries: dict[str, Entry] = {}
            for contender in benchmark.contenders:
                with self.skipping_failed_peer(benchmark, contender):
                    entries[contender.name] = entry = contender.prepare(problem, threads)
                    cleanup.callback(entry.close)
            for sizes, trials in _races(entries):
                self.progress(f"{title}: timing{sizes}")
                outcome = race(trials, self.settings.seconds, may_fail=peers)
                self.skipped += [
                    Note(benchmark.name, name, _why(why)) for name, why in outcome.failures.items()
                ]
                self.setups += [Note(benchmark.name, name, entries[name].setup) for name in outcome.timings]
                self.record(benchmark, label, threads, entries, outcome.timings)

    def record(
        self,
        benchmark: Benchmark[Any],
        label: str,
        threads: int,
        entries: dict[str, Entry],
        timings: dict[str, list[Timing]],
    ) -> None:
        first = benchmark.contenders[0]
        baselines = {
            each.trial.m: each.median for each in timings[first.name] if each.error <= first.tolerance
        }
        timed = [(each, timing) for each in benchmark.contenders for timing in timings.get(each.name, ())]
        for contender, timing in sorted(timed, key=lambda pair: pair[1].trial.m or 0):
            trial, entry, median = timing.trial, entries[contender.name], timing.median
            correct = timing.error <= contender.tolerance
            self.is_correct &= correct or contender.is_peer
            measurement = Measurement(
                benchmark.name,
                label,
                threads,
                trial.m,
                contender.name,
                median,
                best=min(timing.times),
                calls=len(timing.times),
                error=timing.error,
                correct=correct,
                ratio=median / baselines[trial.m] if correct and trial.m in baselines else None,
                bandwidth_share=0.0,
                fma_share=0.0,
                copies=entry.copies,
                out_of_cache=entry.out_of_cache,
            )
            self.results.append((measurement, trial.nbytes / median, trial.flops / median))

    def sample_roofline(self, threads: int) -> None:
        self.progress(f"roofline, {count_threads(threads)}")
        settle()
        known = self.rooflines[threads]
        self.rooflines[threads] = Roofline(
            threads,
            read_bandwidth=max(known.read_bandwidth, roofline.read_bandwidth()),
            fma_peak=max(known.fma_peak, roofline.fma_peak()),
            samples=known.samples + 1,
        )
        self.roofline_due[threads] = time.monotonic() + ROOFLINE_INTERVAL

    def with_shares(self, one: Measurement, bandwidth: float, flops: float) -> Measurement:
        roof = self.rooflines[one.threads]
        return replace(one, bandwidth_share=bandwidth / roof.read_bandwidth, fma_share=flops / roof.fma_peak)

    @contextmanager
    def skipping_failed_peer(self, benchmark: Benchmark[Any], contender: Contender[Any]) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if not contender.is_peer:
                raise
            self.skipped.append(Note(benchmark.name, contender.name, _why(failure)))


def _races(entries: dict[str, Entry]) -> Iterator[tuple[str, dict[str, list[Trial]]]]:
    """Group trials into races: small batch sizes together, so that they compare; each large one alone."""
    races: dict[int, dict[str, list[Trial]]] = {}
    for name, entry in entries.items():
        for trial in entry.trials:
            group = trial.m if trial.m and trial.m > LARGEST_SMALL_BATCH else 0
            races.setdefault(group, {}).setdefault(name, []).append(trial)
    for _, trials in sorted(races.items()):
        batches = sorted({trial.m for own in trials.values() for trial in own if trial.m})
        yield f" M = {', '.join(map(str, batches))}" if batches else "", trials


def _why(failure: Exception) -> str:
    first_line = str(failure).strip().partition("\n")[0]
    return first_line if isinstance(failure, Unavailable) else f"{type(failure).__name__}: {first_line}"


def _machine(facts: dict[str, Any], rooflines: Sequence[Roofline]) -> str:
    lines = [
        f"Terrazzo {facts['version']} on {facts['cpu']}, path {facts['path']}, "
        f"{last_level_cache() >> 20} MiB last-level cache",
        f"Pool: {facts['pool']}",
    ]
    lines += [
        f"Roofline, {count_threads(roof.threads)}: reads {roof.read_bandwidth / 1e9:.1f} GB/s, "
        f"f32 FMA {roof.fma_peak / 1e9:.0f} GFLOP/s (best of {roof.samples})"
        for roof in rooflines
    ]
    return "\n".join(lines)


def _times(title: str, measurements: Sequence[Measurement]) -> Table:
    header = ("M", "Contender", "Median ms", "Best ms", "Ratio", "Read", "FMA", "Error", "Calls")
    rows = [
        (
            one.m,
            one.contender + ("" if one.out_of_cache else "*"),
            _milliseconds(one.median),
            _milliseconds(one.best),
            (one.ratio and f"{one.ratio:.2f}") if one.correct else WRONG,
            f"{one.bandwidth_share:.0%}",
            f"{one.fma_share:.0%}" if one.fma_share else None,
            f"{one.error:.0e}",
            one.calls,
        )
        for one in measurements
    ]
    caption = None if all(one.out_of_cache for one in measurements) else "* too small to rotate out of cache"
    return Table(title, header, rows, labels=2, is_grouped=True, caption=caption)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"
