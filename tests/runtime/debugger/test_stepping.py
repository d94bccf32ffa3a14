import bdb
import inspect
import io
import os
import pdb
import re
import subprocess
import sys
import threading
import traceback
from typing import NamedTuple

import numpy as np
import pytest
import tiers

import terrazzo as tz


@pytest.fixture
def debugger(monkeypatch):
    """`debugger(*commands)` gives the pdb that `breakpoint()` enters, with these as its input."""
    tracer = sys.gettrace()

    def start(*commands):
        if sys.version_info >= (3, 13):  # its pdb stops at the breakpoint, and not on the next line
            commands = ("n", *commands)
        script = io.StringIO("".join(f"{each}\n" for each in commands))
        session = pdb.Pdb(stdin=script, stdout=io.StringIO(), nosigint=True, readrc=False)
        monkeypatch.setattr(sys, "breakpointhook", lambda: session.set_trace(sys._getframe(1)))
        return session

    yield start
    sys.settrace(tracer)
    for each in filter(None, bdb.Breakpoint.bpbynumber):
        each.deleteMe()


def stops(session):
    return re.findall(r"^-> (?!breakpoint)(.*)", session.stdout.getvalue(), re.MULTILINE)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function.python)
    return first + next(number for number, line in enumerate(lines) if text in line)


seen = []  # what the debugger's commands have looked at


@pytest.fixture(autouse=True)
def forget():
    seen.clear()


@tz.function
def doubled(tile):
    """A docstring is no line to stop at."""
    return tile + tile


@tz.kernel
def sum_rows(x: tz.Tensor, out: tz.Tensor) -> None:
    row, total = tz.program_id(0), 0
    if row == 1:
        breakpoint()
    for start in range(0, x.shape[1], 4):
        cols = tz.span(start, 4)
        tile = doubled(x[row, cols])
        total += tz.sum(tile)
    out[row] = total


X = np.array([[1, 2, 3, 4, 5, 6], [100, -70, 3, -4, 64, 6]], np.int8)


def test_next_and_step_show_masked_and_wrapped_values(debugger):
    session = debugger(
        *("n", "n", "s", "n", "seen.append(tile)", "r", "n", "seen.append((tile, cols, program_id))"),
        *("n", "n", "n", "n", "seen.append((tile, total, x, out.copy()))", "c"),
    )
    out = np.zeros(2, np.int64)
    sum_rows[2](X, out)
    loop = [
        "for start in range(0, x.shape[1], 4):",
        "cols = tz.span(start, 4)",
        "tile = doubled(x[row, cols])",
    ]
    helper, last = ["def doubled(tile):", *["return tile + tile"] * 2], "total += tz.sum(tile)"
    assert stops(session) == [*loop, *helper, last, *loop, last]
    argument, (first, cols, workgroup), (second, total, x, written) = seen
    assert argument.dtype == first.dtype == np.int8 and argument.tolist() == X[1, :4].tolist()
    assert first.tolist() == (X + X)[1, :4].tolist() and second.tolist() == [*(X + X)[1, 4:], 0, 0]
    assert (cols, workgroup, total) == (slice(0, 4), (1, 0, 0), first.sum())
    assert np.array_equal(x, X) and written.tolist() == [42, 0]
    assert out.tolist() == (X + X).sum(1).tolist()


def test_a_failure_is_raised_in_the_kernels_frame(debugger):
    debugger("c")
    with pytest.raises(IndexError, match="index 2 is outside axis 0") as caught:
        sum_rows[3](X, np.zeros(3, np.int64))
    frame, line = list(traceback.walk_tb(caught.tb))[-1]
    assert (frame.f_code.co_name, line) == ("sum_rows", line_of(sum_rows, "doubled"))
    assert frame.f_locals["row"] == 2 and np.array_equal(frame.f_locals["x"], X)


@tz.kernel
def spin(x: tz.Tensor) -> None:
    tz.set_workgroup(64)
    breakpoint()
    while True:
        x[0] += 1


def test_quitting_ends_an_endless_kernel(debugger):
    debugger("n", "n", "n", "n", "q")
    x, threads = np.zeros(1, np.int64), threading.active_count()
    with pytest.raises(bdb.BdbQuit):
        spin[1](x)
    assert x[0] == 2 and threading.active_count() == threads


def test_a_breakpoint_is_refused_where_it_cannot_stop():
    with tz.simulate("gfx950"), pytest.raises(tz.CompileError, match="only in a call that runs on the CPU"):
        spin[1](np.zeros(1, np.int64))


@tz.function
def collatz_step(n):
    if n % 2:
        return 3 * n + 1
    return n // 2


@tz.kernel
def branchy(out: tz.Tensor, n: int) -> None:
    steps, last = 0, -1
    while n != 1:
        n = collatz_step(n)
        if n > 8:
            last = 1
            continue
        for weight in (1, 2):
            steps += weight
        if steps > 7:
            break
    else:
        last = 2
    out[0] = steps + last


@pytest.mark.parametrize("n", [3, 4])
def test_lines_and_variables_are_those_that_python_traces(monkeypatch, n):
    def traced(call):
        def trace(frame, event, result):
            if frame.f_code.co_name in ("branchy", "collatz_step"):
                numbers = {
                    name: each for name, each in frame.f_locals.items() if name in ("n", "steps", "last")
                }
                events.append((event, event != "call" and frame.f_lineno, numbers, result))
                return trace

        events, before = [], sys.gettrace()
        sys.settrace(trace)
        try:
            call(np.zeros(1, np.int64), n)
        finally:
            sys.settrace(before)
        return events

    monkeypatch.setenv("TERRAZZO_DEBUG", "1")
    compiled = traced(branchy[1])
    monkeypatch.setitem(globals(), "collatz_step", collatz_step.python)
    assert compiled == traced(branchy.python) and len(compiled) > 30


class Pair(NamedTuple):
    tile: tz.Tile
    scale: float


@tz.kernel
def stage(x: tz.Tensor, work: tz.Tensor) -> None:
    whole = tz.span(0, 4)
    swizzled = tz.shared(
        tz.layout.SwizzledLayout(tz.layout.Swizzle(2, 0, 2), tz.layout.row_major(4, 4)), x.dtype
    )
    swizzled[whole, whole] = x[whole, whole]
    nested, wild = x.with_layout(tz.Layout(((2, 2), 4), ((8, 4), 1))), x.unchecked()[1 << 40]
    pair = Pair(nested[whole, whole].to(tz.bfloat16), 0.5)
    work[whole] = wild[whole] if x[0, 0] > 99 else x[tz.program_id(0), whole] * pair.scale
    tz.print("stored")


@tz.program
def staged(x: tz.Tensor) -> None:
    work = tz.workspace(4, x.dtype)
    stage[4](x, work)


def test_a_breakpoint_set_in_pdb_picks_a_workgroup_and_shows_every_kind_of_view(debugger, capsys):
    x = np.arange(16, dtype=np.float32).reshape(4, 4) - 5
    session = debugger(
        f"b {__file__}:{line_of(stage, 'tz.print')}, program_id[0] == 2",
        *("c", "seen.append(dict(locals(), now=work.copy()))", "up", "seen.append(work)", "c"),
    )
    breakpoint()
    staged(x)
    (shown, workspace), rows = seen, x[[0, 2, 1, 3]]
    assert stops(session)[1:] == ['tz.print("stored")', "stage[4](x, work)"]
    assert np.array_equal(shown["swizzled"], x) and np.array_equal(shown["nested"], rows)
    assert shown["pair"].tile.dtype.name == "bfloat16" and np.array_equal(shown["pair"].tile, rows)
    assert "may reach outside" in shown["wild"]
    assert np.array_equal(shown["now"], x[2] / 2) and np.array_equal(workspace, x[3] / 2)
    assert capsys.readouterr().out == "stored\n" * 4


FAILING = """\
import numpy as np
import terrazzo as tz

@tz.kernel
def check(x):
    tile = x[tz.span(0, 4)] * 3
    assert tz.sum(tile) == 0

def test():
    check[1](np.arange(3))

if __name__ == "__main__":
    test()
"""


@tiers.slow
@pytest.mark.parametrize(
    ("command", "script", "debug"), [(["pdb"], "b 7\nc\n", "0"), (["pytest", "--pdb", "-q"], "", "1")]
)
def test_from_the_command_line(tmp_path, command, script, debug):
    (tmp_path / "failing.py").write_text(FAILING)
    result = subprocess.run(
        [sys.executable, "-m", *command, "failing.py"],
        input=f"{script}p tile\nq\n",
        cwd=tmp_path,
        env=os.environ | {"TERRAZZO_DEBUG": debug, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert "failing.py(7)check()" in result.stdout and "array([0, 3, 6, 0])" in result.stdout


@tz.function
def larger(earlier, later):
    return tz.maximum(earlier, later)


@tz.kernel
def running_maxima(rows: tz.Table, out: tz.Tensor) -> None:
    row, cols = rows[tz.program_id(0)], tz.span(0, 6)
    maxima = tz.scan(larger, row[cols])
    tz.atomic_add(out, cols, maxima)
    breakpoint()


def test_tables_scans_and_tiles_of_any_size(debugger):
    session = debugger(*["seen.append((row, maxima))", "c"] * 2)
    rows, out = [X[0, :4].astype(np.int32), X[1, ::-1].astype(np.int32)], np.zeros(6, np.int32)
    running_maxima[2](tz.Table(rows), out)
    for row, (shown, maxima) in zip(rows, seen, strict=True):
        assert np.array_equal(shown, row), session.stdout.getvalue()
        assert np.array_equal(maxima, np.maximum.accumulate(np.pad(row, (0, 6 - len(row)))))
    assert np.array_equal(out, seen[0][1] + seen[1][1])
