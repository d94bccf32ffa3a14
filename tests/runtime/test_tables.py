"""Tables and tuples of tensors, indexed at run time."""

import copy
import gc
from contextlib import nullcontext

import numpy as np
import pytest
from gpu_support import running
from numpy.lib.stride_tricks import as_strided
from tiers import slow

import terrazzo as tz
from terrazzo.host.provider import target_named
from terrazzo.runtime.devices import HostDevice, use_device
from terrazzo.targets.llvm import codegen

WAYS = [None, "simulated sm_90", "emulated gfx950"]


@tz.kernel
def add_to_each(sources: tz.Table, sums: tz.Table, size: tz.Const[int] = 16):
    tz.set_workgroup(64)
    for group in range(tz.program_id(0), len(sums), tz.num_programs(0)):
        rows, cols = tz.span(0, size), tz.span(0, size)
        sums[group][rows, cols] += sources[-1 - group][rows, cols] * (group + 1)


def matrices(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def check_sums(sources, sums, way=None, kernel=add_to_each, table=tz.Table):
    pairs = enumerate(zip(sources, sums, strict=True))
    expected = [total + np.float32(number + 1) * source for number, (source, total) in pairs]
    with running(way):
        kernel[2](table(sources[::-1]), table(sums))
    for found, wanted in zip(sums, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_each_tensor_keeps_its_own_sizes(way):
    shapes = [(3, 8), (16, 16), (0, 4), (9, 12), (1, 4)]
    check_sums(matrices(shapes), matrices(shapes, 1), way)


@pytest.mark.parametrize("way", [None, *(pytest.param(way, marks=slow) for way in WAYS[1:])])
def test_each_tensor_keeps_its_own_strides(way):
    a, b, c, d = matrices([(7, 9)] * 4)
    untouched = d[:, -1].copy()
    check_sums([a[::-1, 1:], b.T], [d[:, :-1], np.ascontiguousarray(c.T)], way)
    assert np.array_equal(d[:, -1], untouched)


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_tuple_takes_a_run_time_index(way):
    shapes = [(3, 8), (16, 16), (5, 4)]
    check_sums(matrices(shapes), matrices(shapes, 1), way, table=tuple)


def test_another_number_of_tensors_compiles_nothing():
    check_sums(matrices([(4, 4)]), matrices([(4, 4)], 1))
    before, shapes = codegen.compilations, [(1 + n % 16, 1 + n % 7) for n in range(700)]
    check_sums(matrices(shapes), matrices(shapes, 1))
    assert codegen.compilations == before


@pytest.mark.parametrize(("columns", "variant"), [(8, "specialized"), (7, "near")])
def test_one_odd_tensor_loses_the_alignment(columns, variant):
    class Picker(HostDevice):
        def run(self, launch):
            self.variant = launch.kernel.variant

    table = tz.Table(matrices([(5, 4), (3, columns)]))
    with use_device(Picker(target_named("gfx950"))) as picker:
        add_to_each[1](table, table)
    assert picker.variant == variant


@tz.kernel
def poke(table, index: int, at: int):
    table[index].unchecked()[at] = 1 + tz.program_id(0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("index", [2, -3])
def test_an_index_outside_a_table_is_an_error(way, index):
    with running(way), pytest.raises(IndexError, match=f"index {index} is outside a table of length 2"):
        poke[1](tz.Table(matrices([4, 5])), index, 0)


def test_an_index_outside_a_tuple_is_an_error():
    with pytest.raises(IndexError, match="index 2 is outside a tuple of length 2"):
        poke[1](tuple(matrices([4, 5])), 2, 0)
    with pytest.raises(tz.CompileError, match="give it one type and shape"):
        poke[1]((np.zeros(4, np.int32), np.zeros(4)), 0, 0)


def test_the_simulator_knows_each_tensors_bounds_and_races():
    table = tz.Table(np.split(np.zeros(8, np.float32), 2))
    with tz.simulate("avx2"):
        with pytest.raises(tz.verify.SimulationError, match=r"table\[0\]"):
            poke[1](table, 0, 4)
        with pytest.raises(tz.verify.SimulationError, match=r"(?s)race.*table\[1\]"):
            poke[2](table, 1, 0)


def test_only_a_table_that_is_written_has_to_be_writable():
    frozen, free = as_strided(np.ones((4, 4), np.float32), writeable=False), np.ones((4, 4), np.float32)
    check_sums([frozen], [free])
    with pytest.raises(ValueError, match=r"sums\[1\] is read-only"):
        add_to_each[1](tz.Table([free, free]), tz.Table([free, frozen]))


@pytest.mark.parametrize("is_shared", [False, True])
def test_streams_race_on_a_tables_tensors(is_shared):
    a, b, c = matrices([4, 4, 4])
    with pytest.raises(tz.RaceError, match=r"table\[1\]") if is_shared else nullcontext(), tz.check_streams():
        for table in (tz.Table([a, b]), tz.Table([c, b if is_shared else c])):
            with tz.Stream():
                poke[1](table, 0, 0)
        tz.synchronize()
    tz.synchronize()


def test_a_graph_outlives_its_table_and_a_copy_has_its_own_tensors():
    (a,), graph = matrices([4]), tz.Graph()
    with graph.record():
        poke[1](tz.Table([np.zeros(1 << 20, np.float32), a]), 1, 2)
    gc.collect()
    a[:] = 0
    graph.replay()
    poke[1](copied := copy.deepcopy(tz.Table([a])), 0, 0)
    assert (a.tolist(), copied[0].tolist()) == ([0, 0, 1, 0], [1, 0, 1, 0])


@slow
def test_tuning_checks_and_restores_a_tables_tensors():
    tuned, shapes = tz.autotune({"size": [16, 2]}, progress=False)(add_to_each), [(3, 8), (9, 5)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("terrazzo.runtime.tuning.choices.recall", lambda *_: None)
        with pytest.warns(RuntimeWarning, match=r"sums\[0\]"):
            check_sums(matrices(shapes), matrices(shapes, 1), kernel=tuned)


def test_an_operator_takes_no_table():
    @tz.operator
    def poked(table: tz.Table) -> None:
        poke[1](table, 0, 0)

    with pytest.raises(TypeError, match="table holds a tensor inside an object"):
        poked(tz.Table(matrices([4])))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "no tensors"),
        (iter(lambda: 0, 1), "over 65,536 tensors"),
        ([np.zeros(2), 3], r"tensors\[1\] is a int"),
        ([np.zeros(2), np.zeros(2, np.float32)], r"dtype of tensors\[1\] is float32"),
        ([np.zeros(2), np.zeros((2, 2))], r"tensors\[1\] has 2 axes"),
        ([np.zeros(9, np.uint8)[1:].view(np.float32)], "multiple of its element size"),
    ],
)
def test_bad_tables(tensors, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tz.Table(tensors)
