"""Runs each job in its own process, so that a hang, a crash or a broken GPU context loses only that job."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

SHOWN_CHARACTERS = 6000


class Result(NamedTuple):
    """`outcome` is "returned", "failed", "crashed", "timed out" or "not run"."""

    outcome: str
    value: object = None
    reason: str = ""
    seconds: float = 0.0


def shortened(text):
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def _work(job, folder, limit):
    os.setsid()  # so that its compilers end with it
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(2)
    faulthandler.dump_traceback_later(0.9 * limit, file=2)  # shows where it hangs
    signal.alarm(int(limit) + 5)  # in case the supervisor has been killed
    try:
        result = Result("returned", job())
    except BaseException:
        result = Result("failed", reason=traceback.format_exc())
    (folder / "draft").write_bytes(pickle.dumps(result))
    (folder / "draft").rename(folder / "result")
    sys.stdout.flush()
    os._exit(0)  # exit handlers would wait for a GPU that may never finish


class _Running:
    def __init__(self, context, job, limit):
        self.temporary = tempfile.TemporaryDirectory(prefix="terrazzo-job-")
        self.folder = Path(self.temporary.name)
        (self.folder / "log").touch()
        self.process = context.Process(target=_work, args=(job, self.folder, limit))
        self.process.start()
        self.start = time.monotonic()
        self.deadline = self.start + limit

    def finish(self):
        """End the process and its children, without waiting: one that is stuck in a driver may linger."""
        status, seconds = self.process.exitcode, time.monotonic() - self.start
        self.process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with self.temporary:
            log = (self.folder / "log").read_text(errors="replace")
            if (self.folder / "result").exists():
                result = pickle.loads((self.folder / "result").read_bytes())
            elif status is None:
                result = Result("timed out", reason=f"stopped after {seconds:.0f} s\n")
            else:
                cause = signal.strsignal(-status) if status < 0 else f"status {status}"
                result = Result("crashed", reason=f"the process ended: {cause}\n")
        return result._replace(reason=shortened(log + result.reason).strip(), seconds=round(seconds, 2))


def run_apart(jobs, *, workers, limit, deadline, preload=()):
    """Yield (key, Result) for each of `jobs`, a dict of picklable calls, as they end.

    A job has `limit` seconds, and none runs past `deadline`, on `time.monotonic`. With `preload`, each
    is forked from a server that has imported those modules and has never touched a GPU.
    """
    context = multiprocessing.get_context("forkserver" if preload else "spawn")
    if preload:
        context.set_forkserver_preload(list(preload))
    waiting, running = list(jobs.items()), {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                key, job = waiting.pop(0)
                if (left := deadline - time.monotonic()) > 0:
                    running[key] = _Running(context, job, min(limit, left))
                else:
                    yield key, Result("not run", reason="the time budget was spent")
            if running:
                patience = min(each.deadline for each in running.values()) - time.monotonic()
                wait([each.process.sentinel for each in running.values()], max(patience, 0))
            for key, each in list(running.items()):
                if not each.process.is_alive() or time.monotonic() >= each.deadline:
                    yield key, running.pop(key).finish()
    finally:
        for each in running.values():
            each.finish()
