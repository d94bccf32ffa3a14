import gc
import os
import tempfile
from dataclasses import replace

import pytest
import tiers

# Set before anything compiles, and inherited by subprocesses: tests never touch the user's cache.
_cache = tempfile.TemporaryDirectory(prefix="terrazzo-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share their parent's
    os.environ["TERRAZZO_CACHE"] = _cache.name

gc.set_threshold(50_000)

from terrazzo.host.provider import use_target  # noqa: E402
from terrazzo.targets.cpu.host import host_paths  # noqa: E402
from terrazzo.targets.cpu.paths import EXTENDED_PATHS, PATHS  # noqa: E402


def _runnable(path):
    """A path with just its own atoms on any host: natively where the host can, else with their bodies."""
    native = host_paths()
    if path.name in native:
        return replace(native[path.name], atoms=path.atoms)
    return path.on([*native.values()][-1].machine)


@pytest.fixture(params=list(PATHS))
def cpu_path(request):
    """Each path's schedules."""
    with use_target(target := _runnable(PATHS[request.param])):
        yield target


@pytest.fixture(params=[*PATHS, *EXTENDED_PATHS])
def int8_path(request):
    """Each path's schedules, without its optional atoms and with them."""
    with use_target(target := _runnable((PATHS | EXTENDED_PATHS)[request.param])):
        yield target


@pytest.fixture
def caplog(caplog, monkeypatch):
    """pytest's own, in a process that has yet to give any warning."""
    monkeypatch.setattr("terrazzo.diagnostics._warned", set())
    return caplog


def pytest_report_header():
    if tiers.SAMPLE_SEED and not tiers.RUNS_SLOW:
        return f"a sample of the slow tests runs: TERRAZZO_TEST_SAMPLE={tiers.SAMPLE_SEED}"
    return []


def pytest_collection_modifyitems(items):
    if tiers.RUNS_SLOW:
        return
    slow = {
        item.nodeid: item
        for item in items
        if item.get_closest_marker("slow") or tiers.SLOW_CHIPS.search(item.name)
    }
    sampled = tiers.sample(slow, tiers.SAMPLE_SEED) if tiers.SAMPLE_SEED else ()
    for name in slow.keys() - sampled:
        slow[name].add_marker(pytest.mark.skip(reason="slow: set TERRAZZO_TEST_SLOW=1"))


def pytest_collection_finish():
    """Garbage collections took a sixth of the time, in walking the million objects that imports leave."""
    gc.freeze()


def pytest_unconfigure():
    _cache.cleanup()
