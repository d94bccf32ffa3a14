"""TensorFlow never enters this process: Triton would abort after it, and a loaded device stays loaded."""

import fcntl
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiers import RUNS_SLOW, slow

from terrazzo.host import cache
from terrazzo.integrations import tensorflow as tz_tf
from terrazzo.integrations.tensorflow import plugin

SCRIPT = Path(__file__).with_name("checks.py")
CHECKS = re.findall(r"^def ((?:slow_)?check_\w+)", SCRIPT.read_text(), re.MULTILINE)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the device needs Linux")
needs_tensorflow = pytest.mark.skipif(
    not (find_spec("tensorflow") and find_spec("ziglang")), reason="needs the tensorflow extra"
)


def python(*arguments):
    return subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def failures():
    """By check, empty if it passed. The workers of a test run share a cache, and one process's results."""
    results = cache.folder() / "tensorflow-checks"
    with open(results.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not results.exists():
            results.touch()
            process = python(
                SCRIPT, results, *(each for each in CHECKS if RUNS_SLOW or each.startswith("check"))
            )
            ending = process.returncode and f"status {process.returncode}\n{process.stderr[-4000:]}"
            with open(results, "a") as file:
                print(json.dumps(["exit", ending or ""]), file=file)
    return dict(map(json.loads, results.read_text().splitlines()))


@needs_tensorflow
@pytest.mark.parametrize(
    "check", [pytest.param(each, marks=[slow] * each.startswith("slow")) for each in [*CHECKS, "exit"]]
)
def test_device(check, failures):
    failure = failures.get(check, f"it did not end; the process gave {failures.get('exit')}")
    assert not failure, failure


def test_without_tensorflow(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ImportError, match=r"\[tensorflow\]"):
        tz_tf.load()


def test_before_loading():
    with pytest.raises(RuntimeError, match=r"load\(\) first"):
        tz_tf.linear(None, tz_tf.Weight(None, None))


@needs_tensorflow
@slow
def test_builds_that_race_leave_one_good_library(monkeypatch, tmp_path):
    monkeypatch.setenv("TERRAZZO_CACHE", str(tmp_path))
    folder = Path(find_spec("tensorflow").origin).parent
    paths = SimpleNamespace(get_lib=lambda: folder, get_include=lambda: folder / "include")
    installed = SimpleNamespace(__version__="", __git_version__="", sysconfig=paths)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(plugin.glue_library, [installed] * 2)
    monkeypatch.setattr(plugin, "run_tool", None)
    assert first.startswith(b"\x7fELF")
    assert first == second == plugin.glue_library(installed)
    assert len(list((tmp_path / "objects").iterdir())) == 1


@needs_tensorflow
@slow
def test_benchmark():
    process = python("-c", "from terrazzo.cli import main; main()", "bench", "--tensorflow", "--json")
    assert process.returncode == 0, process.stderr
    goals = json.loads(process.stdout)["goals"]
    assert all(goal["value"] > 0 for goal in goals[:4])
    assert [goal["met"] for goal in goals[4:]] == [True] * 6
