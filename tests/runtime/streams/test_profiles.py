import json
import threading

import numpy as np
import pytest
from runtime.gpu_checks import add

import terrazzo as tz


def test_the_trace_and_the_summary(tmp_path, capsys):
    upload, compute, (a, b, c) = tz.Stream(name="upload"), tz.Stream(name="é"), np.ones((3, 200), np.float32)
    gate, path = threading.Event(), tmp_path / "a trace.json"
    with tz.profile(path) as profile:
        upload.call(gate.wait)
        upload.copy(b, a)
        compute.wait(upload)
        with compute:
            add[1](a, b, c)
        gate.set()
        compute.synchronize()
        add[1](c, c, a)
    events = json.loads(path.read_text())["traceEvents"]
    lanes = {each["tid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    spans = {(lanes[each["tid"]], each["name"], each["cat"]): each for each in events if each["ph"] == "X"}
    copy, launch = spans["upload", "copy", "copy"], spans["é", "add", "program"]
    assert len(spans) == len(profile.spans) == 5 and ("é", "wait", "wait") in spans
    assert ("upload", "wait", "call") in spans and ("host (MainThread)", "add", "program") in spans
    assert copy["args"] == {"bytes": 800} and 0 <= copy["ts"] <= copy["ts"] + copy["dur"] <= launch["ts"]
    rows = {row.split()[0]: row.split() for row in capsys.readouterr().out.splitlines()}
    assert rows["add"][2] == "2" and "upload" in rows and "trace:" in rows


def test_a_graphs_steps_and_short_lived_streams_keep_their_names():
    a, b = np.ones((2, 8), np.float32)
    with tz.Graph().record() as graph:
        add[1](a, a, b)
    with tz.profile(None, summary=False) as profile:
        for name in "xyz":
            with tz.Stream(name=name):
                graph.replay()
            tz.synchronize()
    assert [span[:2] for span in profile.spans] == [
        (lane, name) for lane in "xyz" for name in ("graph", "add")
    ]


def test_streams_of_one_name_have_their_own_lanes():
    with tz.profile(None, summary=False) as profile:
        for _ in range(2):
            tz.Stream(name="worker").call(int)
    assert {span.lane for span in profile.spans} == {"worker", "worker #2"}


def test_a_failure_still_leaves_a_trace(tmp_path):
    with pytest.raises(ZeroDivisionError), tz.profile(tmp_path / "trace.json", summary=False):
        tz.Stream().call(lambda: 1 / 0)
    assert "<lambda>" in (tmp_path / "trace.json").read_text()


def test_misuse_is_refused_before_the_work(tmp_path):
    for path, error in [(tmp_path, IsADirectoryError), (tmp_path / "no" / "trace.json", FileNotFoundError)]:
        with pytest.raises(error, match="path is"), tz.profile(path):
            pytest.fail("the work ran")
    with tz.profile(None), pytest.raises(RuntimeError, match="one at a time"), tz.profile(None):
        pass
