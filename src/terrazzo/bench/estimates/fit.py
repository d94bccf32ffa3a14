"""Fits the timing model's constants to measured times, and validates them on what each fit left out.

    python -m terrazzo.bench.estimates.fit FILE.csv --binaries DIR

The fit is Gauss-Newton on the logarithms of the constants and the times, with a loss that is robust to stale
measurements, and a pull towards `PRIOR`.
"""

import argparse
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from terrazzo.bench.estimates.table import Profiled, Row, errors_of, profile_rows, read_table
from terrazzo.diagnostics import printable
from terrazzo.verify.amd.timing.devices import Constants

# Round figures of the size that microbenchmarks of these chips report.
PRIOR = Constants(
    launch_ns=2000,
    dispatch_cycles=500,
    fetch_cycles=10,
    branch_cycles=16,
    barrier_cycles=20,
    drain_cycles=8,
    memory_issue_slots=1.5,
    lds_latency=60,
    lds_queue_cycles=64,
    memory_queue_cycles=128,
    request_cycles=1.5,
    misses_in_flight=256,
    fabric_latency_ns=200,
    fabric_ratio=1.5,
    dram_latency_ns=150,
    dram_efficiency=0.8,
    write_latency=400,
    write_efficiency=0.7,
    atomic_cost=2,
    power_limit=0.4,
    memory_power=0.3,
    throttling=0.5,
)
_PRIOR_SPREAD, _NOISE = 0.7, 0.06  # Both of logarithms.
_PROBE, _MAX_STEP = 0.1, 0.5
_STEPS = 5
_MAX_ACCESSES = 20_000  # Of a row that is fitted to, for speed.


def _constants(logarithms: np.ndarray) -> Constants:
    return Constants(*np.exp(logarithms).tolist())


def _fitted_rows(rows: Sequence[Row], profiles: Sequence[Profiled]) -> list[int]:
    """A sample that no binary dominates: of each one's rows, three times the square root of their number."""
    groups: dict[object, list[int]] = {}
    for index, (row, each) in enumerate(zip(rows, profiles, strict=True)):
        if math.prod(each.profile.accesses.shape[:2]) <= _MAX_ACCESSES:
            groups.setdefault((row.binary_path, row.cu_count), []).append(index)
    shuffled = (np.random.default_rng(0).permutation(group).tolist() for group in groups.values())
    return [index for group in shuffled for index in group[: round(3 * len(group) ** 0.5)]]


def _estimates(constants: Constants, profiles: Sequence[Profiled]) -> np.ndarray:
    return np.array([each.microseconds(constants) for each in profiles])


def _step(offsets: np.ndarray, residuals: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """A step of the logarithms, which are `offsets` from the prior's."""
    step, pull = np.zeros_like(offsets), np.eye(len(offsets)) / _PRIOR_SPREAD**2
    damping = 8 * pull  # The slopes hold only nearby.
    for _ in range(10):  # Reweighted least squares, for the Cauchy loss.
        weighted = slopes.T / (_NOISE**2 + (residuals + slopes @ step) ** 2)
        step = -np.linalg.solve(weighted @ slopes + pull + damping, weighted @ residuals + pull @ offsets)
    return np.asarray(step / max(1.0, np.abs(step).max() / _MAX_STEP))


def fit(profiles: Sequence[Profiled], measured: np.ndarray) -> Constants:
    def residuals(logarithms: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(_estimates(_constants(logarithms), profiles) / measured))

    prior = logarithms = np.log(astuple(PRIOR))
    for _ in range(_STEPS):
        here = residuals(logarithms)
        slopes = [(residuals(logarithms + probe) - here) / _PROBE for probe in _PROBE * np.eye(len(prior))]
        logarithms = logarithms + _step(logarithms - prior, here, np.transpose(slopes))
    return _constants(logarithms)


class _NoRows(ValueError):
    """There is nothing to fit to, so the result would be the prior."""


class Measurements(NamedTuple):
    rows: Sequence[Row]
    profiles: Sequence[Profiled]
    measured: np.ndarray

    def fitted(self, keeps: Callable[[Row], bool]) -> Constants:
        sample = [index for index in _fitted_rows(self.rows, self.profiles) if keeps(self.rows[index])]
        if not sample:
            raise _NoRows(f"a fit needs a row whose workgroups make at most {_MAX_ACCESSES:,} accesses each")
        return fit([self.profiles[index] for index in sample], self.measured[sample])

    def left_out(self, fold_of: Callable[[Row], Hashable]) -> np.ndarray:
        """Each row's estimate, by constants that were fitted from the prior without its fold."""
        folds = dict.fromkeys(map(fold_of, self.rows))
        constants = {fold: self.fitted(partial(_is_outside, fold_of, fold)) for fold in folds}
        pairs = zip(self.rows, self.profiles, strict=True)
        return np.array([each.microseconds(constants[fold_of(row)]) for row, each in pairs])

    def errors(self, title: str, estimates: np.ndarray) -> str:
        lines, families = [f"{title}: rows, median error, 90th percentile"], [row.family for row in self.rows]
        for family in ("all", *sorted(set(families))):
            chosen = [family in ("all", each) for each in families]
            median, worst = errors_of(estimates[chosen], self.measured[chosen])
            lines.append(f"  {family:<20}{sum(chosen):>6}{median:>8.1%}{worst:>8.1%}")
        return "\n".join(lines)

    def validation(self, title: str, fold_of: Callable[[Row], Hashable]) -> str:
        try:
            return self.errors(title, self.left_out(fold_of))
        except _NoRows:
            return f"{title}: no rows would remain to fit to"

    def report(self) -> Iterator[str]:
        constants, binaries = self.fitted(lambda row: True), sorted({row.binary_path for row in self.rows})
        yield from (f"{name} = {float(f'{value:.3g}'):g}" for name, value in asdict(constants).items())
        yield self.errors("Nothing left out", _estimates(constants, self.profiles))
        yield self.validation(
            "Half of the binaries left out", lambda row: binaries.index(row.binary_path) % 2
        )
        yield self.validation("The family left out", lambda row: row.family)


def _is_outside(fold_of: Callable[[Row], Hashable], fold: Hashable, row: Row) -> bool:
    return fold_of(row) != fold


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path, help="as for terrazzo bench --estimates, with measured_us")
    parser.add_argument("--binaries", type=Path, required=True, help="a checkout of AITER")
    options = parser.parse_args()
    try:
        rows, measured = read_table(options.table)
        if not rows or None in measured:
            raise ValueError(f"{options.table} should have rows, each with its measured_us")
        profiles = dict(profile_rows(rows, options.binaries, lambda line: print(line, file=sys.stderr)))
        measurements = Measurements(rows, [profiles[at] for at in range(len(rows))], np.array(measured))
        for text in measurements.report():
            print(text, flush=True)
    except (ValueError, OSError) as error:
        parser.error(printable(str(error)))


if __name__ == "__main__":
    main()
