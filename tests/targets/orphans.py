"""Kills a Python process, and watches whether its worker process ends too."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from runtime.processes import start, write_script

DIE_BEFORE = """
    import os, signal, time

    def die_before(worker):
        if os.fork() == 0:  # a child that outlives its parent must not keep the worker alive
            time.sleep(60)
            os._exit(0)
        print(worker.pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def is_running(pid):
    """A zombie has ended: in a container nothing may ever reap it."""
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


def assert_worker_ends(folder, body):
    """The script `body` calls `die_before(worker)`."""
    with start(write_script(folder, body, DIE_BEFORE)) as python:
        worker, deadline = int(python.stdout.readline()), time.monotonic() + 30
        while (survives := is_running(worker)) and time.monotonic() < deadline:
            time.sleep(0.05)
        with suppress(ProcessLookupError):
            os.killpg(python.pid, signal.SIGKILL)  # the forked child
    if survives:
        os.kill(worker, signal.SIGKILL)
    assert not survives
