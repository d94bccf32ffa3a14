"""Fits the timing model's constants to measured times, and validates them on what each fit left out.

    python -m terrazzo.bench.estimates.fit FILE.csv --binaries DIR

The fit is Gauss-Newton on the logarithms of the constants and the times, with a loss that is robust to stale
measurements, and a pull towards `PRIOR`.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, astuple
from pathlib import Path

import numpy as np

from terrazzo.bench.estimates.table import Profiled, Row, errors_of, profile_rows, read_table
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
_STEPS, _FOLD_STEPS, _BINARY_FOLDS = 5, 2, 5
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


class Fit:
    def __init__(self, rows: Sequence[Row], profiles: Sequence[Profiled], measured: Sequence[float]) -> None:
        self.rows, self.profiles, self.measured = rows, profiles, np.array(measured)
        self.sample = np.array(_fitted_rows(rows, profiles))
        self.prior = self.logarithms = np.log(astuple(PRIOR))
        self.slopes = np.zeros((len(self.sample), len(self.prior)))

    def estimates(self, logarithms: np.ndarray, indices: Iterable[int]) -> np.ndarray:
        constants = _constants(logarithms)
        return np.array([self.profiles[index].microseconds(constants) for index in indices])

    def _residuals(self, logarithms: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(self.estimates(logarithms, indices) / self.measured[indices]))

    def _stepped(self, logarithms: np.ndarray, residuals: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        step, pull = np.zeros_like(logarithms), np.eye(len(logarithms)) / _PRIOR_SPREAD**2
        for _ in range(10):  # Reweighted least squares, for the Cauchy loss.
            weighted = slopes.T / (_NOISE**2 + (residuals + slopes @ step) ** 2)
            damping = 8 * pull  # The slopes hold only nearby.
            gradient = weighted @ residuals + pull @ (logarithms - self.prior)
            step = -np.linalg.solve(weighted @ slopes + pull + damping, gradient)
        return np.asarray(logarithms + step / max(1.0, np.abs(step).max() / _MAX_STEP))

    def step(self) -> None:
        residuals = self._residuals(self.logarithms, self.sample)
        for column, probe in enumerate(_PROBE * np.eye(len(self.prior))):
            self.slopes[:, column] = (
                self._residuals(self.logarithms + probe, self.sample) - residuals
            ) / _PROBE
        self.logarithms = self._stepped(self.logarithms, residuals, self.slopes)

    def left_out(self, fold_of: Callable[[Row], object]) -> np.ndarray:
        """Each row's estimate, by constants that are fitted again without the measurements of its fold.

        A fold's fit starts at the whole one and keeps its slopes, which depend on no measurement directly.
        """
        folds, estimates = np.array([str(fold_of(row)) for row in self.rows]), np.zeros(len(self.rows))
        for fold in np.unique(folds):
            is_kept, logarithms = folds[self.sample] != fold, self.logarithms
            for _ in range(_FOLD_STEPS):
                residuals = self._residuals(logarithms, self.sample[is_kept])
                logarithms = self._stepped(logarithms, residuals, self.slopes[is_kept])
            estimates[folds == fold] = self.estimates(logarithms, np.flatnonzero(folds == fold))
        return estimates

    def report(self) -> str:
        binaries = sorted({row.binary_path for row in self.rows})
        families = np.array([row.family for row in self.rows])
        lines = [
            f"{name} = {float(f'{value:.3g}'):g}"
            for name, value in asdict(_constants(self.logarithms)).items()
        ]
        for title, estimates in (
            ("Nothing left out", self.estimates(self.logarithms, range(len(self.rows)))),
            ("Binaries left out", self.left_out(lambda row: binaries.index(row.binary_path) % _BINARY_FOLDS)),
            ("The family left out", self.left_out(lambda row: row.family)),
        ):
            lines += ["", f"{title}: rows, median error, 90th percentile"]
            for family in ("all", *np.unique(families)):
                chosen = (families == family) | (family == "all")
                median, worst = errors_of(estimates[chosen], self.measured[chosen])
                lines.append(f"  {family:<20}{chosen.sum():>6}{median:>8.1%}{worst:>8.1%}")
        return "\n".join(lines)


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
    except (ValueError, OSError) as error:
        parser.error(str(error))
    fit = Fit(rows, [profiles[index] for index in range(len(rows))], [each or 0.0 for each in measured])
    for step in range(_STEPS):
        print(f"fitting, step {step + 1} of {_STEPS}", file=sys.stderr)
        fit.step()
    print(fit.report())


if __name__ == "__main__":
    main()
