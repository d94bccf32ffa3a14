import os
import tempfile

import pytest
import tiers

# Set before anything compiles, and inherited by subprocesses: tests never touch the user's cache.
_cache = tempfile.TemporaryDirectory(prefix="terrazzo-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share their parent's
    os.environ["TERRAZZO_CACHE"] = _cache.name

from terrazzo.host.provider import use_target  # noqa: E402
from terrazzo.targets.cpu.host import host_paths  # noqa: E402
from terrazzo.targets.cpu.paths import PATHS  # noqa: E402


@pytest.fixture(params=list(PATHS))
def cpu_path(request):
    """Each path's schedules: natively where the host can, else with the atoms' bodies."""
    native = host_paths()
    target = native.get(request.param) or PATHS[request.param].on([*native.values()][-1].machine)
    with use_target(target):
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
    slow = {item.nodeid: item for item in items if item.get_closest_marker("slow")}
    sampled = tiers.sample(slow, tiers.SAMPLE_SEED) if tiers.SAMPLE_SEED else ()
    for name in slow.keys() - sampled:
        slow[name].add_marker(pytest.mark.skip(reason="slow: set TERRAZZO_TEST_SLOW=1"))


def pytest_unconfigure():
    _cache.cleanup()
