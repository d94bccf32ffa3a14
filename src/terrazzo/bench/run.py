"""Runs the chosen suites and gathers their report."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from terrazzo.bench import roofline
from terrazzo.bench.environment import describe_environment
from terrazzo.bench.packages import load, thread_count
from terrazzo.bench.report import Measurement, Note, Report, Roofline, by_problem, count_threads
from terrazzo.bench.rotation import last_level_cache
from terrazzo.bench.settings import Settings
from terrazzo.bench.suite import Contender, Entry, Suite, Trial, Unavailable
from terrazzo.bench.timing import Timing, race, settle

ROOFLINE_INTERVAL = 60.0
LARGEST_SMALL_BATCH = 32

Progress = Callable[[str], None]


def run(settings: Settings, progress: Progress = lambda message: None) -> Report:
    return _Run(settings, progress).report()


@dataclass(frozen=True)
class _Result:
    """A measurement before the roofline is final. It keeps no operand alive."""

    operator: str
    problem: str
    threads: int
    m: int | None
    contender: Contender[Any]
    times: list[float]
    error: float
    nbytes: int
    flops: int
    copies: int
    out_of_cache: bool

    @property
    def correct(self) -> bool:
        return self.error <= self.contender.tolerance


class _Run:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self.settings = settings
        self.progress = progress
        self.results: list[_Result] = []
        self.setups: list[Note] = []
        self.skipped: list[Note] = []
        self.rooflines: dict[int, Roofline] = {}
        self.roofline_due = dict.fromkeys(settings.threads, 0.0)

    def report(self) -> Report:
        # Peers are imported before anything runs, since loading torch changes which threads Terrazzo uses.
        lineups = [(suite, self.load_contenders(suite)) for suite in self.settings.suites]
        for suite, contenders in lineups:
            self.measure_suite(suite, contenders)
        for threads in self.settings.threads:
            with thread_count(threads):
                self.sample_roofline(threads)
        environment = describe_environment()

        measurements, goals = [], []
        for suite in self.settings.suites:
            own = [self.finish(result, suite) for result in self.results if result.operator == suite.name]
            measurements += own
            goals += [goal for group in by_problem(own).values() for goal in suite.goals(group)]
            if self.settings.probes and suite.probes:
                self.progress(f"{suite.name}: overhead, first calls and memory")
                goals += suite.probes(self.settings.shapes or suite.shapes, self.settings.batches)
        return Report(
            environment=environment,
            last_level_cache=last_level_cache(),
            rooflines=list(self.rooflines.values()),
            measurements=measurements,
            setups=list(dict.fromkeys(self.setups)),
            skipped=list(dict.fromkeys(self.skipped)),
            goals=goals,
            terrazzo_correct=all(result.correct or result.contender.is_peer for result in self.results),
        )

    def load_contenders(self, suite: Suite[Any]) -> list[Contender[Any]]:
        loaded = []
        for contender in suite.contenders:
            if contender.package is None:
                loaded.append(contender)
            elif contender.name in self.settings.peers:
                with self.skipping_failed_peer(suite, contender):
                    load(contender.package)
                    loaded.append(contender)
        return loaded

    def measure_suite(self, suite: Suite[Any], contenders: Sequence[Contender[Any]]) -> None:
        for shape in self.settings.shapes or suite.shapes:
            for label, problem in suite.problems(shape, self.settings.batches_of(suite)).items():
                for threads in self.settings.threads:
                    with thread_count(threads):
                        if time.monotonic() >= self.roofline_due[threads]:
                            self.sample_roofline(threads)
                        self.measure_problem(suite, contenders, label, problem, threads)

    def measure_problem(
        self, suite: Suite[Any], contenders: Sequence[Contender[Any]], label: str, problem: Any, threads: int
    ) -> None:
        title = f"{suite.name} {label}, {count_threads(threads)}"
        self.progress(f"{title}: preparing")
        by_name = {contender.name: contender for contender in contenders}
        peers = [contender.name for contender in contenders if contender.is_peer]
        with ExitStack() as cleanup:
            entries: dict[str, Entry] = {}
            for contender in contenders:
                with self.skipping_failed_peer(suite, contender):
                    entries[contender.name] = entry = contender.prepare(problem, threads)
                    cleanup.callback(entry.close)

            def record(name: str, timing: Timing) -> _Result:
                trial, entry = timing.trial, entries[name]
                self.setups.append(Note(suite.name, name, entry.setup))
                return _Result(
                    operator=suite.name,
                    problem=label,
                    threads=threads,
                    m=trial.m,
                    contender=by_name[name],
                    times=timing.times,
                    error=timing.error,
                    nbytes=trial.nbytes,
                    flops=trial.flops,
                    copies=entry.copies,
                    out_of_cache=entry.out_of_cache,
                )

            for heat, trials in _heats(entries):
                self.progress(f"{title}: timing{heat}")
                outcome = race(trials, self.settings.seconds, may_fail=peers)
                self.skipped += [
                    Note(suite.name, name, _why(error)) for name, error in outcome.failures.items()
                ]
                results = [record(name, one) for name, timings in outcome.timings.items() for one in timings]
                self.results += sorted(results, key=lambda result: result.m or 0)

    def sample_roofline(self, threads: int) -> None:
        self.progress(f"roofline, {count_threads(threads)}")
        settle()
        known = self.rooflines.get(threads, Roofline(threads, 0.0, 0.0, samples=0))
        self.rooflines[threads] = Roofline(
            threads,
            read_bandwidth=max(known.read_bandwidth, roofline.read_bandwidth()),
            fma_peak=max(known.fma_peak, roofline.fma_peak()),
            samples=known.samples + 1,
        )
        self.roofline_due[threads] = time.monotonic() + ROOFLINE_INTERVAL

    def finish(self, result: _Result, suite: Suite[Any]) -> Measurement:
        case = (result.operator, result.problem, result.threads, result.m)
        ours = next(
            other
            for other in self.results
            if other.contender is suite.contenders[0]
            and (other.operator, other.problem, other.threads, other.m) == case
        )
        median, roof = statistics.median(result.times), self.rooflines[result.threads]
        return Measurement(
            *case,
            contender=result.contender.name,
            median=median,
            best=min(result.times),
            calls=len(result.times),
            error=result.error,
            correct=result.correct,
            ratio=median / statistics.median(ours.times) if result.correct and ours.correct else None,
            bandwidth_share=result.nbytes / median / roof.read_bandwidth,
            fma_share=result.flops / median / roof.fma_peak,
            copies=result.copies,
            out_of_cache=result.out_of_cache,
        )

    @contextmanager
    def skipping_failed_peer(self, suite: Suite[Any], contender: Contender[Any]) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if not contender.is_peer:
                raise
            self.skipped.append(Note(suite.name, contender.name, _why(failure)))


def _heats(entries: dict[str, Entry]) -> Iterator[tuple[str, dict[str, list[Trial]]]]:
    """Small batch sizes race together, so that they compare with each other; each large one races alone."""
    heats: dict[int, dict[str, list[Trial]]] = {}
    for name, entry in entries.items():
        for trial in entry.trials:
            heat = trial.m if trial.m and trial.m > LARGEST_SMALL_BATCH else 0
            heats.setdefault(heat, {}).setdefault(name, []).append(trial)
    for _, trials in sorted(heats.items()):
        batches = sorted({trial.m for own in trials.values() for trial in own if trial.m})
        yield f" M = {', '.join(map(str, batches))}" if batches else "", trials


def _why(failure: Exception) -> str:
    first_line = str(failure).strip().partition("\n")[0]
    return first_line if isinstance(failure, Unavailable) else f"{type(failure).__name__}: {first_line}"
