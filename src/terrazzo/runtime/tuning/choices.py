"""Chooses a candidate: from a record on disk, by a search, by estimates, or else by their order."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from terrazzo.host import cache
from terrazzo.host.devices import Device
from terrazzo.host.operands import Operand
from terrazzo.host.programs import BoundCall, Guard, recorder, still_hold
from terrazzo.host.provider import Candidate, chosen_target, current_target
from terrazzo.host.scopes import in_private
from terrazzo.host.tensors import adopt, is_numpy
from terrazzo.host.threads import get_num_threads
from terrazzo.interrupts import assigned
from terrazzo.lang.errors import CompileError
from terrazzo.runtime.devices import EstimatingExecutor, OnDevice, chosen_device
from terrazzo.runtime.gpus.gpu import gpu_at
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.runtime.jit.dependencies import Dependencies
from terrazzo.runtime.jit.loader import TOOLCHAIN
from terrazzo.runtime.jit.specialization import DeviceSpecialization, Specialization
from terrazzo.runtime.status import cpu_name
from terrazzo.runtime.tuning.records import Tuning, recall, store
from terrazzo.runtime.tuning.search import Problem, rank, search

MODES = ("off", "on", "operators")

# Two searches at once would time each other. A reference may call another tuned kernel.
_one_at_a_time = threading.RLock()
_NEVER_HOLD: list[Guard] = [(object, None)]


class Choice(NamedTuple):
    """A chosen candidate, valid while its guards hold. `tuning` is None if nothing could be timed."""

    candidate: Candidate
    tuning: Tuning | None
    guards: list[Guard]


def mode() -> str:
    chosen = os.environ.get("TERRAZZO_AUTOTUNE") or "on"
    if chosen not in MODES:
        raise ValueError(f"TERRAZZO_AUTOTUNE is {chosen!r}; it should be one of {', '.join(MODES)}")
    return chosen


def bucketed(key: Any) -> Hashable:
    """Round each int of a tuning key up to a power of two. A tensor stands for its shape."""
    if isinstance(key, tuple | list):
        return tuple([bucketed(each) for each in key])
    if is_numpy(key, "generic"):
        key = key.item()
    if key is None or isinstance(key, bool | str):
        return key
    if isinstance(key, int):
        return key and (1 if key > 0 else -1) << (abs(key) - 1).bit_length()
    if isinstance(key, Operand):
        return bucketed(key.shape)
    if hasattr(key, "__dlpack__"):
        return bucketed(adopt(key, "the key")[0].shape)
    raise TypeError(
        f"the key holds a {type(key).__name__}; it should hold only ints, tensors, strings, bools and None"
    )


def _is_capturing(device: Device | None) -> bool:
    """Whether PyTorch is capturing a graph, which waiting for the GPU would end."""
    torch = device and gpu_at(device).torch()
    return bool(device and torch and getattr(torch, device.torch_type).is_current_stream_capturing())


def _described(device: Device | None) -> tuple[str, object]:
    """A device's name in a tuning record, and what else its timings depend on."""
    target = current_target(device)
    if device is None:
        return f"{target.name} (threads: {get_num_threads()})", cpu_name()
    gpu = gpu_at(device)
    return f"{gpu.name} ({target.name})", (gpu.units, gpu.target.backend.toolchain())


def _estimated_gpu() -> str | None:
    executor = chosen_device.get()
    return executor.title if isinstance(executor, EstimatingExecutor) else None


def _first_that_compiles(problem: Problem) -> Candidate:
    """The first candidate that compiles; or else the very first, whose call will say why it does not."""
    for candidate in problem.candidates:
        with suppress(CompileError):
            bound = problem.prepare(candidate)
            if isinstance(bound.code, DeviceSpecialization):
                for kernel in bound.code.kernels_for(bound.slots):
                    _ = kernel.function
            return candidate
    return problem.candidates[0]


def choose(
    problem: Problem, request: CompileKey, device: Device | None, key: Hashable, context: object = None
) -> Choice:
    """Recall or search for the best candidate.

    `request` is any candidate's compile key. The repr of `context` has all else that a verdict depends on.
    """
    kinds, constants = request.without_places().kinds, [tuple(each.items()) for each in problem.candidates]
    dependencies = Dependencies((request.function, current_target(device), *kinds.items(), *constants))
    if mode() == "off":
        return Choice(_first_that_compiles(problem), None, dependencies.guards)
    if isinstance(chosen_target.get(), OnDevice):
        executor, guards = chosen_device.get(), [*dependencies.guards, (_estimated_gpu, _estimated_gpu())]
        if not isinstance(executor, EstimatingExecutor):
            return Choice(_first_that_compiles(problem), None, guards)
        with in_private(), assigned(recorder, None):
            ranking = rank(problem, f"{problem.name} at {key} for {executor.title}", executor.seconds_of)
        return Choice(ranking.choice, ranking, guards)
    title, details = _described(device)
    subject = f"{problem.name} at {key} on {title}"
    stored_as = cache.key_of(
        dependencies.fingerprint, cache.package_key(), TOOLCHAIN, subject, details, problem.tolerance, context
    )
    with _one_at_a_time:
        tuning = recall(stored_as, subject, problem.candidates)
        if tuning is None:
            if _is_capturing(device):
                return Choice(_first_that_compiles(problem), None, _NEVER_HOLD)
            with in_private(), assigned(recorder, None):
                tuning = search(problem, subject)
            store(stored_as, tuning)
    return Choice(tuning.choice, tuning, dependencies.guards)


_fastest: dict[Hashable, Choice] = {}


def fastest(
    name: str,
    candidates: Sequence[Candidate],
    prepare: Callable[[Candidate], BoundCall],
    sizes: Hashable,
    tolerance: float | None,
) -> BoundCall:
    """Tune an operator's call, as `host.provider.fastest` describes."""
    first, key = prepare(candidates[0]), bucketed(sizes)
    assert isinstance(first.code, Specialization)
    outputs = {each: first.tensors[each] for each in first.written}
    device = first.code.device
    if device is not None and not all(hasattr(each, "data_ptr") for each in outputs.values()):
        return first  # only PyTorch can save and restore a GPU's tensors
    known = _fastest.get((first.code, key))
    if known is None or not still_hold(known.guards):
        problem = Problem(name, candidates, prepare, outputs, tolerance=tolerance)
        known = _fastest[first.code, key] = choose(problem, first.code.request, device, key)
    call = prepare(known.candidate)
    call.guards = [*call.guards, *known.guards]
    return call
