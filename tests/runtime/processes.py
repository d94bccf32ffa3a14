"""Runs test scripts in fresh processes, where a hang or a crash is only a failure."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from textwrap import dedent

PRELUDE = """\
import os, sys, threading, time
import numpy as np
import terrazzo as tz
from terrazzo.runtime.status import status

@tz.kernel
def count(counts: tz.Tensor):
    tz.atomic_add(counts, tz.program_id(0), 1)

def counts_once(workgroups=1000):
    counts = np.zeros(workgroups, np.int32)
    count[workgroups](counts)
    return bool((counts == 1).all())
"""


def write_script(folder, body, first=""):
    path = folder / "script.py"
    path.write_text(f"{dedent(first)}\n{PRELUDE}\n{dedent(body)}")
    return path


def start(script, *arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "MKL_"))}
    for setting in ("TERRAZZO_CPU", "TERRAZZO_NUM_THREADS"):
        inherited.pop(setting, None)
    return subprocess.Popen(
        [sys.executable, str(script), *arguments],
        env=inherited | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process):
    """The words that it printed."""
    try:
        output, errors = process.communicate(timeout=180)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its forked children too
        raise
    assert process.returncode == 0, errors
    assert "Traceback" not in errors, errors
    return output.split()


def run(script, *arguments, **environment):
    return finish(start(script, *arguments, **environment))
