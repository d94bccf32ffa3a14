"""`tz.simulate` itself: its arguments, what it raises and what it prints."""

import pickle
import re

import numpy as np
import pytest
from verify.simulator.support import marks, only_finding

import terrazzo as tz


@tz.function
def put(out, value):
    out[0] = value  # helper


@tz.kernel
def all_to_one(out, index: int):
    put(out, tz.thread_id())  # caller
    tz.require(index < 3, f"index {index} is too large, by {(index - 2) / 4}")


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"target is 'gfx9000'; it should be one of .*amx.*gfx950"):
        tz.simulate("gfx9000")
    with pytest.raises(ValueError, match="step_limit is 0; it should be a positive integer"):
        tz.simulate("gfx950", step_limit=0)
    with pytest.raises(ValueError, match="at most 16,777,216"), tz.simulate("gfx950"):
        all_to_one[2**20](np.zeros(1, int), 0)


def test_the_error_shows_both_threads_with_their_lines_and_calls():
    with pytest.raises(tz.verify.SimulationError) as raised, tz.simulate("gfx950"):
        all_to_one[1](np.zeros(1, int), 0)
    text = str(raised.value)
    assert text.startswith(
        "race in all_to_one: no barrier for all memory orders two accesses to byte 0 of out"
    )
    assert re.findall(r"thread (\d+) of workgroup \(0, 0, 0\)", text) == ["0", "255"]
    assert re.findall(r"(at|called from) \S+test_simulation.py:\d+\n.*# (\w+)", text) == 2 * [
        ("at", "helper"),
        ("called from", "caller"),
    ]
    assert pickle.loads(pickle.dumps(raised.value)).findings == raised.value.findings


def test_a_kernels_error_is_the_one_that_it_raises_natively():
    with pytest.raises(ValueError) as native:
        all_to_one[1](np.zeros(1, int), 5)
    with pytest.raises(ValueError) as simulated, tz.simulate("sm_90", raises=False) as run:
        all_to_one[1](np.zeros(1, int), 5)
    assert str(simulated.value) == str(native.value)
    assert [each.kind for each in run.findings] == ["race"]


def test_a_finding_comes_before_an_error_that_it_may_have_caused():
    assert marks(only_finding("sm_90", all_to_one[1], np.zeros(1, int), 5)) == ("race", "helper", "helper")


@tz.kernel
def show(x):
    tz.print("tile", x[tz.span(0, 2), tz.span(0, 4)] * 2)
    if tz.thread_id() < 2:
        tz.print(f"{tz.thread_id()}: {x[0, 1]:.2f}", x[1, tz.lanes(2, 4)].to(tz.bfloat16))


def test_a_tile_prints_once_and_a_scalar_for_each_thread(capsys):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    show[1](x)
    native = capsys.readouterr().out
    with tz.simulate("neon"):
        show[1](x)
    assert capsys.readouterr().out == native
    with tz.simulate("gfx942"):
        show[1](x)
    assert capsys.readouterr().out == native + "1: 1.00 [6. 7. 0. 0.]\n"


factor = 2


@tz.function
def scaled(x):
    return x * factor


SCALE = tz.Atom("scale", ((tz.int32, 4),), (tz.int32, 4), scaled, llvm="ret <4 x i32> %0")


@tz.kernel
def scale(x):
    x[tz.lanes(0, 4)] = SCALE(x[tz.lanes(0, 4)])


def test_an_atom_runs_its_body_as_it_is_now(monkeypatch):
    x = np.arange(4, dtype=np.int32)
    with tz.simulate("avx2"):
        scale[1](x)
        monkeypatch.setitem(globals(), "factor", 5)
        scale[1](x)
    assert x.tolist() == [0, 10, 20, 30]
