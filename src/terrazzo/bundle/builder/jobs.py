"""Runs each case for each target, in worker processes, unless its outcome is cached."""

from __future__ import annotations

import gc
import marshal
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from terrazzo.bundle.builder.project import Project
from terrazzo.bundle.builder.targets import TARGETS
from terrazzo.bundle.builder.test_run import Draft, TestRun
from terrazzo.bundle.builder.variants import VerificationError
from terrazzo.bundle.store import manifest
from terrazzo.host import cache
from terrazzo.runtime.jit.dependencies import Dependencies

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class Job(NamedTuple):
    target: str
    case: str | int  # a test's name, or the number of a declared variant
    key: str  # stands for all that the outcome depends on

    def __str__(self) -> str:
        case = self.case if isinstance(self.case, str) else f"variant {self.case + 1} of [variants]"
        return f"{case} for {self.target}"


class Outcome(NamedTuple):
    variants: list[tuple[str, manifest.Variant]]  # each with its kernel
    files: dict[str, bytes]


def jobs_of(project: Project, sources: dict[str, str], toolchains: dict[str, dict[str, str]]) -> list[Job]:
    """A job for each case and target. A case's jobs are adjacent, so that a mistake in it shows early."""
    own = sources, Dependencies(tuple(project.own_kernels().values())).fingerprint, project.exports
    cases: dict[str | int, object] = dict.fromkeys(project.tests, own)
    cases |= dict.fromkeys(range(len(project.declared)), (own, project.recipe.variants))
    cases |= dict.fromkeys(project.library_cases)
    methods = {target: [each.verification for each in TARGETS[target]] for target in toolchains}
    return [
        Job(target, case, cache.key_of(target, case, inputs, tools, methods[target], cache.package_key()))
        for case, inputs in cases.items()
        for target, tools in toolchains.items()
    ]


# Workers inherit the project and its draft, and with them the imports, which take seconds.
_inherited: list[tuple[Project, Draft]] = []


def _start_worker() -> None:
    import torch

    torch.set_num_threads(1)  # GNU OpenMP hangs after a fork
    gc.freeze()  # collections would walk, and so copy, all that was inherited
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def end_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(job: Job) -> bytes:
    (project, draft), outcome = _inherited[-1], Outcome([], {})
    for flavour in TARGETS[job.target]:
        run = TestRun(draft, flavour)
        if isinstance(job.case, int):
            run.compile(*project.declared[job.case])
        else:
            run.run(job.case, (project.library_cases | project.tests)[job.case])
        for (kernel, _), variant in run.variants.items():
            outcome.variants.append((kernel, variant.record))
            outcome.files.update(variant.files)
    cache.write("objects", job.key, stored := marshal.dumps(tuple(outcome)))
    return stored


def run_jobs(
    project: Project, draft: Draft, jobs: Sequence[Job], workers: int
) -> Iterator[tuple[Job, Outcome, bool]]:
    """Yield each job as it ends, and whether it came from the cache. The first failure ends them all."""
    known = {job: cache.read("objects", job.key) for job in jobs}
    pending = [job for job in jobs if known[job] is None]
    _inherited.append((project, draft))
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(
        max(1, min(workers, len(pending))), multiprocessing.get_context("fork"), _start_worker
    )
    try:
        running = {pool.submit(_work, job): job for job in pending}
        yield from ((job, Outcome(*marshal.loads(stored)), True) for job, stored in known.items() if stored)
        for future in as_completed(running):
            try:
                yield running[future], Outcome(*marshal.loads(future.result())), False
            except BrokenProcessPool:
                unfinished = [job for each, job in running.items() if not each.done() or each.exception()]
                suspects = " or ".join(map(str, unfinished[:workers]))
                raise VerificationError(f"a worker crashed, or was killed, in {suspects}") from None
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        _inherited.pop()
