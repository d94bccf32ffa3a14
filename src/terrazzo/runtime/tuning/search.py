"""The tuning search: checks each candidate's result, times those that are right, and restores the tensors."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from terrazzo.host.programs import BoundCall, members_of
from terrazzo.host.provider import Candidate, synchronize
from terrazzo.host.tensors import adopt_region, is_writable, numpy_dtype
from terrazzo.ir.effects import read_parameters
from terrazzo.lang.errors import CompileError
from terrazzo.runtime.jit.specialization import DeviceSpecialization, Specialization
from terrazzo.runtime.tuning.records import Outcome, Tuning, Verdict

Array = np.ndarray[Any, Any]

MIN_ROUNDS, MAX_ROUNDS = 3, 100
SECONDS_PER_CANDIDATE = 0.1
# The first right candidate stays unless another beats it by more than noise does.
MARGIN = 0.03
# A step of the format, or what another order of summation costs. Every other dtype has to match exactly.
TOLERANCES = {
    "float64": 1e-10,
    "float32": 1e-4,
    "float16": 2e-3,
    "bfloat16": 1e-2,
    "float8_e4m3fn": 0.125,
    "float8_e4m3fnuz": 0.125,
    "float8_e5m2": 0.25,
}
# Values from here up are taken for masks, and do not excuse errors in the rest of their row.
_HUGE = 1e9


class Contents:
    """The elements of a tensor, as unsigned words. The gaps between strided ones are never touched."""

    def __init__(self, tensor: Any, name: str) -> None:
        self.tensor, self.region = adopt_region(tensor, name, is_written=True)
        self.device, self.dtype = self.region.device, numpy_dtype(self.region.dtype)

    def _on_gpu(self) -> Any:
        if not hasattr(self.tensor, "data_ptr"):
            raise TypeError(
                f"{self.region.name} is a DLPack tensor on {self.device}; to be checked and restored in "
                "tuning it should be PyTorch's, as torch.from_dlpack gives"
            )
        return self.tensor.data.view(getattr(sys.modules["torch"], f"int{8 * self.dtype.itemsize}"))

    def get(self) -> Array:
        if self.device is None:
            words: Array = self.region.as_unsigned().copy()
        else:
            words = self._on_gpu().cpu().numpy()
        return words.view(f"u{self.dtype.itemsize}")

    def put(self, words: Array) -> None:
        if self.device is None:
            self.region.as_unsigned()[...] = words
        else:
            self._on_gpu().copy_(
                sys.modules["torch"].from_numpy(np.asarray(words).view(f"i{words.itemsize}"))
            )

    def values(self) -> Array:
        values: Array = self.get().view(self.dtype)
        return values


def _row_levels(values: Array) -> Array:
    """The mean magnitude, but for zeros and masks, along the last axis that has more than one element."""
    axis = max((axis for axis, size in enumerate(values.shape) if size > 1), default=-1)
    magnitudes = np.abs(values)
    counts = (magnitudes > 0) & (magnitudes < _HUGE)
    total = np.sum(magnitudes, axis, where=counts, keepdims=True)
    return np.asarray(total / np.maximum(counts.sum(axis, keepdims=True), 1))


def difference(name: str, found: Array, wanted: Array, tolerance: float | None) -> str | None:
    """Describe how `found` differs from `wanted` by more than the tolerance, or return None."""
    if not found.size:
        return None
    found, wanted = np.atleast_1d(found, wanted)
    is_float = found.dtype.kind not in "biu"
    with np.errstate(all="ignore"):
        if is_float:
            allowed = TOLERANCES.get(found.dtype.name, 0.0) if tolerance is None else tolerance
            # A wider reference may hold what overflows or underflows in the result's format.
            rounded = wanted.astype(np.float64).astype(found.dtype)
            found, wanted, rounded = (each.astype(np.float64) for each in (found, wanted, rounded))
            is_close = np.abs(found - wanted) <= allowed * (np.abs(wanted) + _row_levels(wanted))
            is_same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
            is_wrong = ~(is_same | (is_close & np.isfinite(wanted)))
        else:
            is_wrong = found != wanted
    if not is_wrong.any():
        return None
    first = np.unravel_index(is_wrong.argmax(), found.shape)
    return (
        f"{is_wrong.sum():,} of {found.size:,} elements differ; "
        f"{name}[{', '.join(map(str, first))}] is {found[first]}, and should be {wanted[first]}"
    )


class _Measured(BoundCall):
    """A candidate's call. It runs to its end, and does not move its tensors' version counters."""

    def run(self) -> None:
        self.code.run(*self.slots)
        if isinstance(self.code, DeviceSpecialization):
            synchronize()


@dataclass(frozen=True)
class Problem:
    """One call, and the ways to make it. `tensors` has, by parameter, at least all that may be written."""

    name: str
    candidates: Sequence[Candidate]
    prepare: Callable[[Candidate], BoundCall]
    tensors: Mapping[str, Any]
    reference: Callable[[], Any] | None = None
    tolerance: float | None = None
    progress: bool = True


def search(problem: Problem, subject: str) -> Tuning:
    """Check and time every candidate. All tensors are left as they were."""
    return _Search(problem, subject).run()


def rank(problem: Problem, subject: str, estimate: Callable[[Callable[[], None]], float]) -> Tuning:
    """Rank the candidates by their estimated times. None is run, so none is checked."""
    return _Search(problem, subject).rank(estimate)


class _Search:
    """The state of one search, as its candidates are compiled, checked and timed."""

    def __init__(self, problem: Problem, subject: str) -> None:
        self.problem, self.subject = problem, subject
        self.tensors = {name: Contents(tensor, name) for name, tensor in problem.tensors.items()}
        self.is_on_gpu = any(each.device for each in self.tensors.values())
        # By the candidate's number: those that are still in the running, and the others.
        self.calls: dict[int, BoundCall] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.errors: list[Exception] = []
        self.saved: dict[str, Array] = {}

    def run(self) -> Tuning:
        self._say(f"terrazzo: tuning {self.subject}")
        self._compile()
        self._save()
        try:
            self._check()
            times = self._time()
        finally:
            self._restore()
        return self._conclude(times, "right")

    def rank(self, estimate: Callable[[Callable[[], None]], float]) -> Tuning:
        self._say(f"terrazzo: ranking {self.subject}")
        self._compile()
        times = {}
        for number, call in list(self.calls.items()):
            try:
                times[number] = estimate(call.run)
            except ImportError:
                raise
            except Exception as error:
                self._reject(number, "failed", error)
        return self._conclude(times, "estimated")

    def _conclude(self, times: dict[int, float], verdict: Verdict) -> Tuning:
        for number, seconds in times.items():
            self.outcomes[number] = Outcome(self.problem.candidates[number], verdict, seconds)
        outcomes = tuple(outcome for _, outcome in sorted(self.outcomes.items()))
        if not times:
            report = f"no candidate is right for {Tuning(self.subject, outcomes, -1)}"
            if len(self.errors) < len(outcomes):
                raise ValueError(report)
            self.errors[0].add_note(report)  # the arguments are the likely cause, so it comes as it is
            raise self.errors[0]
        first, fastest = min(times), min(times, key=times.__getitem__)
        tuning = Tuning(
            self.subject, outcomes, fastest if times[fastest] < times[first] * (1 - MARGIN) else first
        )
        self._say(f"terrazzo: tuned {tuning}")
        if not self.problem.progress and any(each.verdict == "wrong" for each in outcomes):
            warnings.warn(f"some candidates are wrong for {tuning}", RuntimeWarning, stacklevel=2)
        return tuning

    def _say(self, line: str) -> None:
        if self.problem.progress:
            print(line, file=sys.stderr, flush=True)

    def _reject(self, number: int, verdict: Verdict, cause: str | Exception) -> None:
        if isinstance(cause, Exception):
            self.errors.append(cause)
            cause = f"{type(cause).__name__}: {cause}"
        self.calls.pop(number, None)
        self.outcomes[number] = Outcome(self.problem.candidates[number], verdict, reason=cause)

    def _compile(self) -> None:
        for number, candidate in enumerate(self.problem.candidates):
            self._say(f"  compiling {number + 1} of {len(self.problem.candidates)}")
            try:
                bound = self.problem.prepare(candidate)
                code, self.calls[number] = bound.code, _Measured(bound.code, bound.slots, bound.tensors)
                for kernel in code.kernels_for(bound.slots) if isinstance(code, DeviceSpecialization) else ():
                    _ = kernel.binary
            except CompileError as error:
                self._reject(number, "not compiled", error)

    def _save(self) -> None:
        if self.is_on_gpu:
            synchronize()  # an earlier launch's failure is no candidate's
        for name in sorted(
            {name for call in self.calls.values() for name in members_of(call.tensors, call.written)}
        ):
            contents = self.tensors[name]
            if not is_writable(contents.tensor):
                raise ValueError(f"{name} is read-only, but {self.problem.name} writes to it")
            self.saved[name] = contents.get()

    def _restore(self) -> None:
        for name, words in self.saved.items():
            self.tensors[name].put(words)
        if self.is_on_gpu:
            synchronize()

    def _expected(self, reference: Callable[[], Any]) -> dict[str, Array]:
        results, written = reference(), ", ".join(self.saved) or "nothing"
        if not isinstance(results, Mapping) and len(self.saved) == 1:
            results = dict.fromkeys(self.saved, results)
        if not isinstance(results, Mapping) or not results or not results.keys() <= self.saved.keys():
            given = list(results) if isinstance(results, Mapping) else f"a {type(results).__name__}"
            raise ValueError(
                f"reference returned {given}; it should return a dict of what {self.problem.name} "
                f"writes, which is {written}"
            )
        expected = {}
        for name, result in results.items():
            result = np.asarray(result) if isinstance(result, np.generic | int | float) else result
            expected[name] = Contents(result, f"the reference's {name}").values()
            if expected[name].shape != self.saved[name].shape:
                raise ValueError(
                    f"the reference's {name} has shape {expected[name].shape}; "
                    f"it should be {self.saved[name].shape}"
                )
        return expected

    def _check(self) -> None:
        reference = self.problem.reference
        expected = self._expected(reference) if reference and self.calls else None
        unwritten = {}
        for number, call in list(self.calls.items()):
            self._restore()
            try:
                call.run()
                found = {name: self.tensors[name].values() for name in self.saved}
                unwritten[number] = self._count_unwritten(call)
            except ImportError:
                raise
            except Exception as error:
                self._reject(number, "failed", error)
                continue
            expected = found if expected is None else expected
            for name, wanted in expected.items():
                if fault := difference(name, found[name], wanted, self.problem.tolerance):
                    self._reject(number, "wrong", fault)
                    break
        for name in expected or ():
            counts = {number: unwritten[number][name] for number in self.calls if name in unwritten[number]}
            for number, count in counts.items():
                if missed := count - min(counts.values()):
                    self._reject(number, "wrong", f"it leaves {missed:,} of the elements of {name} unwritten")

    def _count_unwritten(self, call: BoundCall) -> dict[str, int]:
        """Corrupt the outputs, which may hold an earlier call's answer, and count what a run leaves."""
        assert isinstance(call.code, Specialization)
        request = call.code.request
        slots = request.slots()
        used = [slots[number] for number in read_parameters(request.trace(call.code.target))]
        read = {
            *members_of(call.tensors, [name for name, code in used if code == "Q"])
        }  # addresses, not sizes
        inputs = [self.tensors[name].region for name in read & self.tensors.keys()]
        spoilt = {
            name: ~self.tensors[name].get()
            for name in self.saved.keys() - read
            if not any(map(self.tensors[name].region.meets, inputs))
        }
        self._restore()
        for name, words in spoilt.items():
            self.tensors[name].put(words)
        call.run()
        return {name: int(np.sum(self.tensors[name].get() == words)) for name, words in spoilt.items()}

    def _time(self) -> dict[int, float]:
        """The candidates take turns, so that a busy spell of the machine costs them all alike."""
        self._say(f"  timing the {len(self.calls)} that were right")
        best = dict.fromkeys(self.calls, float("inf"))
        deadline = time.perf_counter() + SECONDS_PER_CANDIDATE * len(best)
        for finished in range(MAX_ROUNDS):
            if finished >= MIN_ROUNDS and time.perf_counter() > deadline:
                break
            for number, call in self.calls.items():
                self._restore()
                best[number] = min(best[number], seconds_of(call))
        return best


def seconds_of(call: BoundCall) -> float:
    start = time.perf_counter()
    call.run()
    return time.perf_counter() - start
