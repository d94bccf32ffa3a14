"""`make gpu-check`: its isolation of jobs, its report, and a rehearsal on the mock driver."""

import ctypes
import getpass
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gpu_check
import pytest
import torch
from isolation import Result, run_apart
from tiers import slow

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a real GPU")
needs_the_mock = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("cc") and find_spec("nvidia") and find_spec("triton")),
    reason="needs Linux, a C compiler, the cuda extra and Triton",
)


def test_a_failure_a_crash_or_a_hang_loses_only_its_own_job():
    jobs = {
        "raises": partial(int, "seven"),
        "crashes": partial(ctypes.string_at, 0),
        "exits": partial(os._exit, 3),
        "returns": partial(int, "7"),
    }
    results = dict(run_apart(jobs, workers=2, limit=100, preload=["ctypes"], deadline=time.monotonic() + 200))
    assert results["returns"][:2] == ("returned", 7)
    assert results["raises"].outcome == "failed" and "ValueError" in results["raises"].reason
    assert results["crashes"].outcome == "crashed" and "Segmentation fault" in results["crashes"].reason
    assert results["exits"].outcome == "crashed" and "status 3" in results["exits"].reason
    hangs = dict.fromkeys("ab", partial(time.sleep, 1000))
    ended = run_apart(hangs, workers=1, limit=0.2, deadline=time.monotonic() + 200)
    assert [result.outcome for _, result in ended] == ["timed out", "timed out"]
    ended = run_apart(hangs, workers=1, limit=1000, deadline=time.monotonic() + 0.5)
    assert [result.outcome for _, result in ended] == ["timed out", "not run"]


def test_messages_name_no_user_host_or_home(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab-7.example.org")
    monkeypatch.setenv("HOME", "/people/lovelace")
    text = f"/people/lovelace/.triton /tmp/torchinductor_ada adapter lab-7 {gpu_check.ROOT}/src"
    assert gpu_check.anonymous({"tests": {"ada": {"reason": text}}}) == {
        "tests": {"ada": {"reason": "~/.triton /tmp/torchinductor_<user> adapter <host> <terrazzo>/src"}}
    }


@pytest.mark.parametrize(("culprit", "status"), [("triton", 0), ("terrazzo", 1)])
def test_a_contender_that_crashes_in_a_race_costs_the_others_nothing(culprit, status, tmp_path, monkeypatch):
    medians = {"terrazzo": 2.0, "torch": 1.0, "triton": 4.0}

    def answer(job):
        if job.func is gpu_check.survey:
            return Result("returned", {"environment": {}, "tests": [], "cases": ["a"], "contenders": medians})
        if job.args[0] == "check_case":
            return Result("returned", {"outcome": "passed"})
        if culprit in job.args[-1]:
            return Result("crashed", reason="an illegal address")
        return Result("returned", {name: {"median": medians[name]} for name in job.args[-1]})

    monkeypatch.setattr(gpu_check, "run_apart", lambda jobs, **_: ((key, answer(jobs[key])) for key in jobs))
    options = Namespace(output=tmp_path / "report", mock=False, budget=9, jobs=1, only=re.compile(""))
    (check := gpu_check.Check(options)).run()
    assert check.conclude() == status and "crashed" in check.summary()
    entries = json.loads(options.output.read_text())["operators"]["a"]
    assert entries.pop(culprit)["timing"] == {"outcome": "crashed", "reason": "an illegal address"}
    assert all(entry["timing"]["median"] == medians[name] for name, entry in entries.items())
    assert entries["torch"]["timing"].get("ratio") == (0.5 if culprit == "triton" else None)


def run_check(folder, *flags):
    command = [sys.executable, gpu_check.__file__, "--budget", "3000", "--jobs", "1", *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=3100)
    text = (folder / "gpu-check.json").read_text()
    assert str(gpu_check.ROOT) not in text and f"{Path.home()}/" not in text
    return result, json.loads(text)


@needs_no_gpu
def test_without_a_gpu_it_says_so(tmp_path):
    result, report = run_check(tmp_path)
    assert result.returncode == 2 and "no GPU was found" in result.stdout
    assert report["verdict"] == "cannot run" and "NVIDIA's driver cannot be loaded" in report["reason"]


@needs_no_gpu
@needs_the_mock
@pytest.mark.parametrize("only", [r"strided_vectors|^rms_norm", pytest.param("", marks=slow)])
def test_a_rehearsal_on_the_mock_driver(only, tmp_path):
    result, report = run_check(tmp_path, "--mock", "--only", only)
    assert result.returncode == 0 and "rehearsal on mock drivers" in result.stdout, result.stdout
    assert report["mock"] and report["verdict"] == "passed"
    assert report["environment"]["gpus"][0]["name"] == "Mock GPU"
    assert report["tests"]["test_kernels[strided_vectors]"]["outcome"] == "passed"
    assert report["operators"]
    faulty_peers = ("linear_w8a8", "torch"), ("quantize", "triton")
    for name, entries in report["operators"].items():
        ours = entries["terrazzo"]["timing"]["median"]
        for contender, entry in entries.items():
            # The CPU has no block-scaled GEMM, and Triton's interpreter misrounds to FP8.
            if (name.split()[0].removesuffix("_fast"), contender) in faulty_peers:
                assert entry["outcome"] == "passed" or entry["reason"]
            elif entry["outcome"] != "skipped":
                assert entry["timing"]["ratio"] == pytest.approx(entry["timing"]["median"] / ours)
