"""No test reads a clock: each candidate's time is its constant `cost`."""

import json

import numpy as np
import pytest
import torch
from runtime import processes

import terrazzo as tz
from terrazzo.host import cache, threads
from terrazzo.runtime.tuning import records, search

GAIN = 2


@tz.kernel
def double(x: tz.Tensor, out: tz.Tensor, cost: tz.Const[int], fault: tz.Const[str] = ""):
    if fault == "does not compile":
        _ = x[0, 0, 0]
    tz.require(fault != "raises" or x.shape[0] < 0, "refused")
    for at in range(x.shape[0] - (fault == "stops early")):
        out[at] = x[at] * GAIN + (fault == "is off")


@tz.program
def double_twice(x: tz.Tensor, cost: tz.Const[int]):
    double[1](x, x, cost)
    double[1](x, x, cost)


@pytest.fixture(autouse=True)
def timed(monkeypatch, tmp_path_factory):
    """The cost of each timed run. Compiled code is shared between the tests, and choices are not."""
    costs = []

    def seconds_of(call):
        call.run()
        costs.append(call.code.request.kinds["cost"].value)
        return costs[-1]

    monkeypatch.setattr(search, "seconds_of", seconds_of)
    monkeypatch.setattr(search, "MAX_ROUNDS", 2)
    monkeypatch.delenv("TERRAZZO_AUTOTUNE", raising=False)
    for path in stored_choices():
        path.unlink()
    return costs


def stored_choices():
    return list(cache.folder().glob("tunings/*"))


def vectors(size=9):
    return np.random.default_rng(size).standard_normal(size, np.float32), np.zeros(size, np.float32)


def faulty(*faults):
    return [{"cost": 300 if not fault else 100, "fault": fault} for fault in faults]


def run(tuned, size=9):
    x, out = vectors(size)
    tuned[1](x, out)
    np.testing.assert_array_equal(out, x * GAIN)
    return tuned


@pytest.mark.parametrize(("costs", "chosen"), [([300, 100, 200], 100), ([100, 99], 100)])
def test_the_fastest_wins_unless_the_first_is_as_good(costs, chosen, capsys):
    (tuning,) = run(tz.autotune({"cost": costs})(double)).tunings
    assert tuning.choice == {"cost": chosen} and [each.seconds for each in tuning.outcomes] == costs
    shown = capsys.readouterr()
    assert not shown.out and f"compiling 2 of {len(costs)}" in shown.err and f"* cost={chosen}" in shown.err


@pytest.mark.parametrize("has_reference", [False, True])
def test_faulty_candidates_are_skipped_and_reported(has_reference, timed, capsys):
    faults = ["does not compile", "raises", *(["is off", ""] if has_reference else ["", "is off"])]
    reference = (lambda x: x.astype(np.float64) * 2) if has_reference else None
    (tuning,) = run(tz.autotune(faulty(*faults), reference=reference)(double)).tunings
    verdicts = {each.candidate["fault"]: each.verdict for each in tuning.outcomes}
    assert verdicts == {
        "does not compile": "not compiled",
        "raises": "failed",
        "is off": "wrong",
        "": "right",
    }
    assert set(timed) == {300}
    shown = capsys.readouterr().err
    assert "9 of 9 elements differ; out[0] is" in shown and "refused" in shown and "CompileError" in shown


def test_an_answer_left_by_an_earlier_call_does_not_count():
    x, _ = vectors()
    tuned = tz.autotune(faulty("stops early", ""), reference=lambda x: x * 2, progress=False)(double)
    with pytest.warns(RuntimeWarning, match="leaves 1 of the elements of out unwritten"):
        tuned[1](x, x * 2)
    assert tuned.tunings[0].choice["fault"] == ""


def test_with_no_right_candidate_nothing_is_written_or_stored():
    x, out = vectors()
    with pytest.raises(ValueError, match=r"no candidate is right(.|\n)*is off"):
        tz.autotune(faulty("is off", "raises"), reference=lambda x: x * 2)(double)[1](x, out)
    with pytest.raises(ValueError, match="refused"):
        tz.autotune(faulty("raises"))(double)[1](x, out)
    assert not out.any() and not stored_choices()


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_a_program_in_place_takes_effect_once(library):
    whole, _ = vectors(18)
    before = whole.copy()
    tz.autotune({"cost": [300, 100]}, reference=lambda x: {"x": x * 4})(double_twice)(library(whole[::2]))
    np.testing.assert_array_equal(whole, before * np.tile([4, 1], 9))


def test_an_output_that_is_also_an_input_is_not_spoilt():
    x, _ = vectors()
    wanted, tuned = x * 2, tz.autotune({"cost": [300, 100]})(double)
    tuned[1](x[::-1], x[::-1])
    np.testing.assert_array_equal(x, wanted)
    assert [each.verdict for each in tuned.tunings[0].outcomes] == ["right", "right"]


def test_an_interrupted_search_restores_the_tensors(monkeypatch):
    def interrupt(call):
        call.run()
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "seconds_of", interrupt)
    x, out = vectors()
    with pytest.raises(KeyboardInterrupt):
        tz.autotune({"cost": [100]})(double)[1](x, out)
    assert not out.any()


def test_sizes_share_a_choice_up_to_a_power_of_two():
    by_shape = tz.autotune({"cost": [300, 100]})(double)
    by_nothing = tz.autotune({"cost": [300, 100]}, key=lambda x: "any")(double)
    for size, searches in [(9, 1), (16, 1), (17, 2), (0, 3), (12, 3)]:
        assert len(run(by_shape, size).tunings) == searches and len(run(by_nothing, size).tunings) == 1


def test_a_choice_is_recalled_until_what_it_depends_on_changes(timed, monkeypatch):
    def is_timed(tuned):
        timed.clear()
        run(tuned)
        return bool(timed)

    def new(costs=(300, 100), **options):
        return tz.autotune({"cost": costs}, **options)(double)

    first = new()
    assert is_timed(first) and not is_timed(first) and not is_timed(second := new())
    assert second.tunings == first.tunings
    assert is_timed(new((100, 300))) and is_timed(new(tolerance=0.5))
    assert is_timed(new(reference=lambda x: x * 2)) and is_timed(new(reference=lambda x: x + x))
    with monkeypatch.context() as patch:
        patch.setattr(threads._chosen(), "value", 0)
        tz.set_num_threads(tz.get_num_threads() + 1)
        assert is_timed(first)
    threads.refresh_pool()
    assert not is_timed(first)
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert is_timed(first)


RIGHT = ["right", 1.0, ""]
SOUND = {"version": records.FORMAT_VERSION, "chosen": 0, "outcomes": [RIGHT, RIGHT]}


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff{",
        b"[]",
        {"version": records.FORMAT_VERSION + 1},
        {"chosen": 2},
        {"chosen": -2},
        {"chosen": "0"},
        {"outcomes": [RIGHT]},
        {"outcomes": [["wrong", None, ""], RIGHT]},
        {"outcomes": [["right", "soon", ""], RIGHT]},
        "truncated",
        {},
    ],
    ids=str,
)
def test_a_damaged_choice_is_made_again(damage):
    run(tz.autotune({"cost": [300, 100]})(double))
    (path,) = stored_choices()
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:-5])
    else:
        contents = damage if isinstance(damage, bytes) else json.dumps(SOUND | damage).encode()
        cache.write("tunings", path.name, contents)
    (tuning,) = run(tz.autotune({"cost": [300, 100]})(double)).tunings
    assert tuning.chosen == (0 if damage == {} else 1)


def test_another_process_recalls_the_choice(tmp_path):
    script = processes.write_script(
        tmp_path,
        """
        @tz.autotune({"block": [4, 8]}, reference=lambda out: print("checked") or np.ones(out.shape))
        @tz.kernel
        def fill(out: tz.Tensor, block: tz.Const[int]):
            out[tz.span(tz.program_id(0) * block, block)] = 1

        out = np.zeros(50, np.float32)
        fill[lambda out, block: tz.cdiv(len(out), block)](out)
        print(out.sum(), fill.tunings[0].choice["block"])
        """,
    )
    checked, *first = processes.run(script)
    assert checked == "checked" and first[0] == "50.0" and processes.run(script) == first


@pytest.mark.parametrize("way", ["simulate", "emulate", "off"])
def test_where_nothing_is_timed_the_first_that_compiles_runs(way, timed, monkeypatch):
    tuned = tz.autotune(faulty("does not compile", "", "is off"))(double)
    if way == "off":
        monkeypatch.setenv("TERRAZZO_AUTOTUNE", way)
        run(tuned)
    else:
        if way == "emulate":
            pytest.importorskip("amd_assembly")
        with getattr(tz, way)("gfx950"):
            run(tuned)
    assert not timed and not tuned.tunings and not stored_choices()


def test_given_constants_are_used_as_they_are(timed):
    tuned = tz.autotune(faulty("", "raises"))(double)

    @tz.program
    def outer(x: tz.Tensor, out: tz.Tensor):
        tuned[1](x, out, 100, "is off")

    for launch in (outer, lambda *both: tuned[lambda cost: cost // 100](*both, cost=100, fault="is off")):
        x, out = vectors()
        launch(x, out)
        np.testing.assert_array_equal(out, x * 2 + 1)
    assert not timed


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ([], {}, "1 to 1024 candidates"),
        ({"cost": range(10**9)}, {}, "1 to 1024 candidates"),
        (3, {}, "candidates is 3"),
        ({"cost": 3}, {}, "a list of dicts"),
        ([{"cost": 1}, {"fault": ""}], {}, "should set cost"),
        ({"x": [1]}, {}, "candidates set x.*cost, fault"),
        ({"cost": [[1]]}, {}, "cost holds a list"),
        ({"cost": [100]}, {"key": ["x"]}, "key is .*a function"),
        ({"cost": [100]}, {"key": lambda y: y}, "key takes y"),
        ({"cost": [100]}, {"key": lambda x: 0.5}, "key holds a float"),
        ({"cost": [100]}, {"reference": lambda cost: 0}, "reference takes cost"),
        ({"cost": [100]}, {"reference": lambda x: x[:2]}, r"out has shape \(2,\)"),
        ({"cost": [100]}, {"reference": lambda x: {"x": x}}, "writes, which is out"),
        ({"cost": [100]}, {"tolerance": -1}, "tolerance is -1"),
    ],
)
def test_bad_settings_are_named(candidates, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(tz.autotune(candidates, **options)(double))


def test_bad_uses_are_named(monkeypatch):
    decorate, (x, out) = tz.autotune({"cost": [100]}), vectors()
    with pytest.raises(TypeError, match="just above"):
        decorate(vectors)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        decorate(double)[1](x, out)
    monkeypatch.setenv("TERRAZZO_AUTOTUNE", "yes")
    with pytest.raises(ValueError, match="TERRAZZO_AUTOTUNE is 'yes'"):
        run(decorate(double))
