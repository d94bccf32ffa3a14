"""Run the hardware tests, time each operator beside PyTorch's and Triton's, and write one JSON report.

Exit status: 0 all is right, 1 a test or an operator of Terrazzo's is not, 2 it cannot run here,
3 nothing failed but not everything ran. See docs/gpu-check.md.
"""

# This process only supervises. Whatever might hang or crash, even importing Terrazzo, happens in a job.

import argparse
import getpass
import json
import multiprocessing
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from isolation import run_apart, shortened

ROOT = Path(__file__).resolve().parents[1]
HARDWARE_TESTS = ROOT / "tests/runtime/test_hardware.py"
PACKAGES = ("torch", "triton", "llvmlite", "numpy", "ml-dtypes", "pytest")
PRELOAD = ("torch", "triton", "pytest", "terrazzo.bench.hardware.run")
GPU_FACTS = "driver_version,memory.total,clocks.max.sm,clocks.max.memory,power.limit,mig.mode.current"

BUDGET_SECONDS = 450
# The share of the budget by which each stage ends, and the share that one of its jobs may take.
STAGES = {"survey": (0.3, 0.3), "tests": (0.4, 0.2), "checks": (0.7, 0.25), "timings": (0.98, 0.07)}
FINE, FINDINGS, CANNOT_RUN, INCOMPLETE = range(4)


def make_rig(is_mock):
    from terrazzo.bench.hardware.run import Rig

    if is_mock:
        from runtime.mock_gpus.rehearsal import mock_rig

        return mock_rig()
    return Rig()


class PytestRecorder:
    def __init__(self):
        self.names, self.reports = [], []

    def pytest_collection_finish(self, session):
        self.names = [item.name for item in session.items]

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def run(self, *arguments):
        import pytest

        # conftest.py would give each test an empty cache.
        return pytest.main(["-q", "--noconftest", "-p", "no:cacheprovider", "--tb=short", *arguments], [self])


def describe_gpu():
    """What nvidia-smi knows beyond the driver's API. No serial number or UUID is asked for."""
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        command = ["nvidia-smi", f"--query-gpu={GPU_FACTS}", "--format=csv,noheader"]
        lines = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        return [dict(zip(GPU_FACTS.split(","), line.split(", "), strict=True)) for line in lines.splitlines()]
    return None


def survey(is_mock):
    """Describe the machine, and list the tests and the cases, or else say why no GPU can be used."""
    if is_mock:
        make_rig(is_mock)
    from terrazzo.bench.environment import describe_environment
    from terrazzo.host.cache import package_key
    from terrazzo.version import package_version

    facts = describe_environment()
    environment = {key: facts[key] for key in ("version", "python", "llvm", "cpu", "allowed_cores")}
    environment |= {key: facts[key] for key in ("gpus", "drivers", "toolchains")}
    environment |= {"sources": package_key()[:16], "system": f"{platform.system()} {platform.machine()}"}
    environment |= {"packages": {name: package_version(name) for name in PACKAGES}}
    environment |= {"nvidia_smi": None if is_mock else describe_gpu()}
    if obstacle := find_obstacle(environment):
        return {"environment": environment, "obstacle": obstacle}
    from terrazzo.bench.hardware.cases import cases
    from terrazzo.bench.hardware.run import CONTENDERS

    if (recorder := PytestRecorder()).run("--collect-only", str(HARDWARE_TESTS)):
        raise RuntimeError("the hardware tests cannot be collected")
    listed = {"tests": recorder.names, "cases": list(cases(small=is_mock)), "contenders": CONTENDERS}
    return {"environment": environment, **listed}


def find_obstacle(environment):
    if not environment["gpus"]:
        return "no GPU was found (" + "; ".join(environment["drivers"].values()) + ")"
    gpu = environment["gpus"][0]
    if not gpu["supported"]:
        return f"{gpu['name']} is {gpu['chip']}; Terrazzo compiles for {', '.join(environment['toolchains'])}"
    if missing := [name for name in ("torch", "pytest") if not environment["packages"][name]]:
        return f"the check needs {' and '.join(missing)}"
    import torch

    from terrazzo.targets.registry import CHIPS

    environment["torch_built_for"] = torch.version.cuda or torch.version.hip
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} cannot use {gpu['name']}"
    try:
        CHIPS[gpu["target"]].backend.toolchain()
    except ImportError as error:
        return str(error)
    return None


def run_test(is_mock, name):
    if is_mock:
        make_rig(is_mock)
    status = (recorder := PytestRecorder()).run(f"{HARDWARE_TESTS}::{name}")
    if failures := [each.longreprtext for each in recorder.reports if each.failed]:
        return {"outcome": "failed", "reason": shortened("\n".join(failures))}
    if status:
        raise RuntimeError(f"pytest ended with status {status}")
    skips = [each.longrepr[-1] for each in recorder.reports if each.skipped]
    return {"outcome": "skipped", "reason": skips[0]} if skips else {"outcome": "passed"}


def run_case(function, is_mock, name, contenders):
    from terrazzo.bench.hardware import run
    from terrazzo.bench.hardware.cases import cases

    return getattr(run, function)(make_rig(is_mock), cases(small=is_mock)[name], contenders)


def anonymous(value, is_message=False):
    """Return a report whose messages lack this machine's folders, and the names of its user and host."""
    if isinstance(value, dict):
        return {
            key: anonymous(each, is_message or key in ("reason", "log", "drivers"))
            for key, each in value.items()
        }
    if not (is_message and isinstance(value, str)):
        return value
    folders = {ROOT: "<terrazzo>", sys.prefix: "<python>", sys.base_prefix: "<python>", Path.home(): "~"}
    for folder in sorted(folders, key=lambda folder: -len(str(folder))):
        if len(str(folder)) > 1:
            value = re.sub(rf"{re.escape(str(folder))}\b", folders[folder], value)
    names = dict.fromkeys([platform.node(), platform.node().partition(".")[0]], "<host>")
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name in filter(None, names):
        value = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", names[name], value)
    return value


class Check:
    """One run. The report on disk is brought up to date after every job."""

    def __init__(self, options):
        self.options, self.start = options, time.monotonic()
        self.tests, self.operators = {}, {}
        self.report = {"format": 1, "mock": options.mock, "date": time.strftime("%Y-%m-%d", time.gmtime())}
        self.report |= {"verdict": "incomplete", "budget": options.budget, "seconds": 0, "environment": None}

    def save(self):
        self.report["seconds"] = round(time.monotonic() - self.start, 1)
        whole = self.report | {"tests": self.tests, "operators": self.operators}
        draft = self.options.output.with_name(f".{self.options.output.name}.draft")
        draft.write_text(json.dumps(anonymous(whole), indent=1) + "\n")
        draft.replace(self.options.output)

    def stage(self, name, jobs, workers):
        """Yield each job's key and what it returned, or else its outcome and the reason."""
        end, share = (self.options.budget * each for each in STAGES[name])
        preload = () if name == "survey" else PRELOAD  # so that the survey can report an import that fails
        results = run_apart(jobs, workers=workers, limit=share, deadline=self.start + end, preload=preload)
        for key, result in results:
            failure = {"outcome": result.outcome, "reason": result.reason}
            entry = result.value if result.outcome == "returned" else failure
            if name == "checks" and entry is not failure and result.reason:  # such as a slow path's warning
                entry["log"] = result.reason
            yield key, entry, result.seconds
            self.save()

    def say(self, name, entry):
        reason = entry.get("reason", "").strip().splitlines()
        cause = reason[-1][:120] if reason else ""
        line = f"[{time.monotonic() - self.start:3.0f} s] {entry['outcome']:9} {name}  {cause}"
        print("".join(filter(str.isprintable, line)).rstrip(), flush=True)

    def run(self):
        is_mock, workers, wanted = self.options.mock, self.options.jobs, self.options.only.search
        [(_, found, _)] = self.stage("survey", {"survey": partial(survey, is_mock)}, 1)
        self.report["environment"] = found.get("environment")
        if "tests" not in found:
            self.report["reason"] = (
                found.get("obstacle") or f"the survey {found['outcome']}: {found['reason']}"
            )
            return
        pending = {"outcome": "not run"}
        self.tests = dict.fromkeys(filter(wanted, found["tests"]), pending)
        names = filter(wanted, found["cases"])
        self.operators = {name: dict.fromkeys(found["contenders"], pending) for name in names}

        jobs = {name: partial(run_test, is_mock, name) for name in self.tests}
        for name, entry, seconds in self.stage("tests", jobs, workers):
            self.tests[name] = entry | {"seconds": seconds}
            self.say(name, entry)

        # The checks compile side by side, so that the timings, which need the GPU alone, are short.
        pairs = [(name, contender) for name, entries in self.operators.items() for contender in entries]
        jobs = {pair: partial(run_case, "check_case", is_mock, *pair) for pair in pairs}
        for (name, contender), entry, _ in self.stage("checks", jobs, workers):
            self.operators[name][contender] = entry
            self.say(f"{name}: {contender}", entry)

        right = {
            name: tuple(contender for contender, entry in entries.items() if entry["outcome"] == "passed")
            for name, entries in self.operators.items()
        }
        failed = self.time([(name, contenders) for name, contenders in right.items() if contenders])
        # One contender's fault in a race must not cost the others their times.
        self.time([(name, (each,)) for name, contenders in failed if contenders[1:] for each in contenders])

    def time(self, races):
        """Time each case's contenders together, and return the races that failed."""
        jobs, failed = {race: partial(run_case, "time_case", self.options.mock, *race) for race in races}, []
        for (name, contenders), figures, _ in self.stage("timings", jobs, 1):
            if has_failed := "outcome" in figures:
                failed += [(name, contenders)] * (figures["outcome"] != "not run")
            entries = self.operators[name]
            for contender in contenders:
                if not (has_failed and figures["outcome"] == "not run" and "timing" in entries[contender]):
                    timing = figures if has_failed else {"outcome": "passed", **figures[contender]}
                    entries[contender]["timing"] = timing
            ours = entries["terrazzo"].get("timing", {}).get("median")
            for timing in (entry.get("timing", {}) for entry in entries.values()):
                if ours and "median" in timing:
                    timing["ratio"] = timing["median"] / ours
            self.say(f"{name}: timing", figures if has_failed else {"outcome": "passed"})
        return failed

    def conclude(self):
        """Set the verdict, which a peer's failure does not change, and return the exit status."""
        ours = [entries["terrazzo"] for entries in self.operators.values()]
        timings = [each.get("timing", {"outcome": "not run"}) for each in ours if each["outcome"] == "passed"]
        outcomes = Counter(each["outcome"] for each in (*self.tests.values(), *ours, *timings))
        if "reason" in self.report:
            verdict, status = "cannot run", CANNOT_RUN
        elif outcomes.keys() - {"passed", "skipped", "not run"}:
            verdict, status = "failed", FINDINGS
        elif outcomes["not run"] or not outcomes:
            verdict, status = "incomplete", INCOMPLETE
        else:
            verdict, status = "passed", FINE
        self.report |= {"verdict": verdict, "outcomes": dict(outcomes)}
        self.save()
        return status

    def goals(self):
        for name, entries in self.operators.items():
            if {"goal", "ratio"} <= (timing := entries["torch"].get("timing", {})).keys():
                verdict = "met" if timing["ratio"] >= timing["goal"] else "missed"
                yield f"The H100's goal of {timing['goal']}x over torch is {verdict} by {name}."
            if "flops_goal" in (timing := entries["terrazzo"].get("timing", {})):
                goal, reached = timing["flops_goal"] / 1e12, timing["flops_per_second"] / 1e12
                verdict = "met" if reached >= goal else "missed"
                yield f"The H100's goal of {goal:.0f} TFLOPS is {verdict} by {name}, with {reached:.0f}."

    def summary(self):
        def cell(entry):
            timing = entry.get("timing", entry)
            if "median" not in timing:
                return f"{timing['outcome'].replace('passed', 'not run'):>20}"
            ratio = f"{timing['ratio']:.2f}x" if "ratio" in timing else ""
            return f" {timing['median'] * 1e6:8.1f} us{ratio:>8}"

        lines = []
        if self.operators:
            width, contenders = max(map(len, self.operators)), next(iter(self.operators.values()))
            lines += ["", " " * width + "".join(f"{name:>20}" for name in contenders)]
            lines += [
                f"{name:{width}}" + "".join(map(cell, each.values())) for name, each in self.operators.items()
            ]
            lines += ["A ratio is a contender's time over Terrazzo's.", *self.goals(), ""]
        if self.options.mock:
            lines.append("This was a rehearsal on mock drivers: no time here is a GPU's.")
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.report["outcomes"].items())
        lines.append(f"gpu-check: {self.report['verdict']}: {self.report.get('reason', counts)}")
        return "\n".join([*lines, f"The report is in {self.options.output}."])


def parse_options():
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"), help="the report's file")
    parser.add_argument("--budget", type=float, default=BUDGET_SECONDS, help="seconds for the whole run")
    parser.add_argument(
        "--only", default="", help="a regular expression that chooses tests and cases by name"
    )
    parser.add_argument("--jobs", type=int, default=min(cores, 12), help="tests and checks that run at once")
    parser.add_argument("--mock", action="store_true", help="rehearse on the mock drivers, with small shapes")
    options = parser.parse_args()
    if not (options.jobs >= 1 and 1 <= options.budget <= 86400):
        parser.error("--jobs should be at least 1, and --budget from 1 to 86400")
    if options.output.exists() and not options.output.is_file():
        parser.error(f"--output is {options.output}; it should be a file")
    try:
        options.only = re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    return options


def main():
    check = Check(options := parse_options())
    try:
        check.save()
    except OSError as error:
        print(f"gpu-check: cannot write {options.output}: {error.strerror}", file=sys.stderr)
        return CANNOT_RUN
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    if options.mock:
        os.environ["TRITON_INTERPRET"] = "1"
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, options.budget)  # the stages cannot time out a slow import
    try:
        check.run()
    except KeyboardInterrupt:
        pass
    except (OSError, EOFError) as error:  # the fork server has died, or the disk is full
        check.report["reason"] = f"a job cannot be started: {error!r}"
    signal.setitimer(signal.ITIMER_REAL, 0)
    status = check.conclude()
    print(check.summary(), flush=True)
    return status


if __name__ == "__main__":
    status = main()
    if multiprocessing.active_children():  # Python's exit would wait for a job that is stuck in a driver
        os._exit(status)
    sys.exit(status)
