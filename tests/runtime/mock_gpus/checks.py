"""The drivers' paths, against the mocks. No process can unload a driver, so `test_gpus` runs these apart."""

import ctypes
import gc
import pickle
from importlib import metadata
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from runtime import gpu_checks
from runtime.gpu_checks import add, add_three, pick
from runtime.mock_gpus.machine import UNITS, Machine, build_driver
from runtime.mock_gpus.tensors import STREAM, Foreign, install_torch

import terrazzo as tz
from terrazzo.runtime.gpus import registry
from terrazzo.runtime.gpus.driver import DriverError
from terrazzo.runtime.places import Place

CHIPS = {"amd": ["gfx950", "gfx1250", "gfx90a"], "nvidia": ["sm_90", "sm_90", "sm_75"]}
DRIVERS = {
    "amd": ("hip.c", "triton", "triton/backends/amd/include", "libamdhip64.so.7"),
    "nvidia": ("cuda.c", "nvidia-cuda-runtime", "nvidia/cu13/include", "libcuda.so.1"),
}
only_amd = pytest.mark.parametrize("machine", ["amd"], indirect=True)


@pytest.fixture(scope="session")
def machines(tmp_path_factory):
    folder, result = tmp_path_factory.mktemp("drivers"), {}
    for vendor, (source, package, headers, name) in DRIVERS.items():
        include = Path(metadata.distribution(package).locate_file(headers))
        result[vendor] = Machine(vendor, CHIPS[vendor], build_driver(source, include, folder / name))
    yield result
    gc.collect()
    registry._in_use.clear()


@pytest.fixture(params=list(CHIPS))
def machine(request, machines):
    machine = machines[request.param]
    contexts, machine.launched, machine.mistakes = list(machine.contexts), [], []
    yield machine
    machine.refusals, machine.is_capturing = {}, False
    for gpu in registry._in_use.values():
        gpu._torch = None
    assert machine.mistakes == [] and machine.contexts == contexts and machine.capture_mode == 0
    tz.synchronize()


@pytest.fixture
def to_gpu(machine, monkeypatch):
    return install_torch(monkeypatch, machine)


@pytest.mark.parametrize("name", ["strided_vectors", "workspace", "quantize", "linear"])
def test_results_come_on_torchs_stream_without_a_wait(name, machine, to_gpu):
    before = machine.synchronisations
    getattr(gpu_checks, f"check_{name}")(to_gpu)
    assert {each.stream for each in machine.launched} == {STREAM}
    assert machine.synchronisations == before and not machine.pooled


def test_each_gpu_runs_its_own_tensors(machine, to_gpu):
    @tz.program
    def spread(a: tz.Tensor, out: tz.Tensor):
        add[tz.num_workers()](a, a, out)

    for ordinal in (1, 0, 1):
        out = to_gpu(torch.zeros(9), ordinal)
        spread(to_gpu(torch.ones(9), ordinal), out)
        assert out.cpu().eq(2).all()
        assert machine.launched[-1][1:4] == (ordinal, STREAM + ordinal, (UNITS, 1, 1))


def test_tensors_in_the_wrong_places(machine, to_gpu):
    host, name = torch.ones(4, 16), str(Place(machine.vendor, 0))
    first, second, old = (to_gpu(host, ordinal) for ordinal in range(3))
    with pytest.raises(ValueError, match=f"b is on the CPU, but a is on {name}; they should be on one"):
        add[1](first[0], host[0], first[1])
    with pytest.raises(ValueError, match=r"w is on \w+:1, but x is on \w+:0"):
        tz.ops.linear(first, second)
    tz.ops.linear(host, host)  # a checked call on the CPU must not vouch for the next
    with pytest.raises(ValueError, match=f"w is on {name}, but x is on the CPU"):
        tz.ops.linear(host, first)
    with pytest.raises(ValueError, match=f"scale is on the CPU, but data is on {name}"):
        tz.QuantizedTensor(first.to(torch.float8_e4m3fn), torch.ones(1, 1), "fp8-block128")
    with pytest.raises(ValueError, match=rf"is Mock GPU \({machine.chips[2]}\); Terrazzo compiles for gfx"):
        add[1](old[0], old[1], old[2])
    with tz.simulate("gfx950"), pytest.raises(ValueError, match="they should be on the CPU"):
        add[1](first[0], first[1], first[2])
    assert not machine.launched


def test_dlpack_tensors_take_the_default_stream_and_the_drivers_pool(machine):
    values = np.random.default_rng(0).standard_normal((4, 600), np.float32)
    a, b, c, out = (Foreign(machine, row, 1) for row in values)
    add_three(a, b, c, out)
    assert a.streams == [{"nvidia": 1, "amd": 0}[machine.vendor]]
    assert [each.stream for each in machine.launched] == [0, 0]
    assert not machine.pooled and len(machine.queues[1]) == 3  # the workspace is freed behind both launches
    assert np.array_equal(out.get(), values[0] + values[1] + values[2])
    values.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        add_three(a, b, c, Foreign(machine, values[3], 1))


def test_results_for_dlpack_tensors(machine):
    weight = gpu_checks.random(130, 140).numpy().astype(ml_dtypes.bfloat16)
    ours, cpus = tz.quantize(Foreign(machine, weight), "fp8-block128"), tz.quantize(weight, "fp8-block128")
    before = machine.synchronisations
    assert np.array_equal(ours.packed().dequantize().get(), cpus.dequantize())
    assert machine.synchronisations == before
    del ours
    assert not machine.pooled


def test_a_result_that_is_lent_to_another_stream_is_waited_for(machine, monkeypatch):
    weight = Foreign(machine, gpu_checks.random(130, 140).numpy().astype(ml_dtypes.bfloat16))
    monkeypatch.delattr(Foreign, "__array_namespace__")
    scale = tz.quantize(weight, "fp8-block128").scale
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(scale)
    lent = weight.from_dlpack(scale, stream=STREAM)
    assert np.array_equal(lent.array, tz.quantize(weight.array, "fp8-block128").scale)
    before = machine.synchronisations
    del scale, lent
    assert machine.synchronisations == before + 1 and not machine.pooled


def test_a_first_launch_does_not_end_a_capture(machine, to_gpu):
    @tz.kernel
    def stage(a: tz.Tensor, out: tz.Tensor):
        tile = tz.shared(16000, tz.float32)
        tile[15999 - tz.thread_id()] = a[tz.thread_id()]
        tz.barrier()
        out[tz.thread_id()] = tile[15744 + tz.thread_id()]

    a, out = gpu_checks.random(256), to_gpu(torch.zeros(256), 1)
    machine.is_capturing = True
    stage[1](to_gpu(a, 1), out)
    assert machine.launched[0].shared_bytes == {"nvidia": 64000, "amd": 0}[machine.vendor]
    assert torch.equal(out.cpu(), a.flip(0))


@only_amd
def test_a_failure_is_raised_once_by_synchronize_or_by_the_next_call(machine, to_gpu):
    gpu_checks.check_failure(to_gpu)
    table, out = to_gpu(torch.ones(5)), to_gpu(torch.zeros(1))
    pick[1](table, out, 9)
    pick[1](table[::2], out, 4)
    machine.drain(0)
    with pytest.raises(
        IndexError, match=r"(?s)index 9 .* launch of pick on rocm:0.*Also IndexError: index 4"
    ):
        add[1](out, out, out)
    add[1](out, out, out)


@only_amd
def test_a_failure_that_no_one_asked_for_is_shown_at_exit(machine, to_gpu, capsys):
    pick[1](to_gpu(torch.ones(5)), to_gpu(torch.zeros(1)), 11)
    registry._report_last_failures()
    assert "IndexError: index 11 is outside" in capsys.readouterr().err


@only_amd
def test_clusters_need_a_runtime_that_launches_them(machine, to_gpu):
    @tz.kernel
    def number(out: tz.Tensor):
        tz.set_workgroup(32, (2, 2))
        if tz.thread_id() == 0:
            out[tz.program_id(0), tz.program_id(1)] = tz.program_id(0) * 2 + tz.program_id(1)

    out = to_gpu(torch.zeros(4, 2, dtype=torch.int64), 1)
    switch = ctypes.c_int.in_dll(machine.library, "launches_clusters")
    switch.value = 0
    with pytest.raises(DriverError, match="this HIP runtime cannot launch"):
        number[4, 2](out)
    switch.value = 1
    number[4, 2](out)
    assert out.cpu().flatten().tolist() == list(range(8)) and machine.launched[0].cluster == (2, 2, 1)


def test_the_drivers_refusals_reach_the_caller(machine):
    @tz.program
    def take(a: tz.Tensor, size: int):
        add[1](a, a, tz.workspace(size, a.dtype))

    a = Foreign(machine, np.ones(4, np.float32))
    with pytest.raises(MemoryError, match="Async failed: mock refusal"):
        take(a, 1 << 40)
    for action, call in (("load", "ModuleLoadData"), ("launch", "the launch of tz_add")):
        machine.refusals = {action: 1}
        with pytest.raises(DriverError, match=f"{call} failed: mock refusal"):
            take(a, 4)
    machine.refusals = {"synchronize": 700}  # an illegal address
    with pytest.raises(DriverError, match="Synchronize failed"):
        tz.synchronize()
    gc.collect()
    assert not machine.pooled


def test_gpus_are_listed(machines):
    found = [(gpu["device"], gpu["chip"], gpu["units"], gpu["supported"]) for gpu in registry.find_gpus()]
    assert found[1:4] == [
        ("rocm:1", "gfx1250", UNITS, True),
        ("rocm:2", "gfx90a", UNITS, False),
        ("cuda:0", "sm_90", UNITS, True),
    ]


@tz.kernel
def accumulate(a: tz.Tensor, out: tz.Tensor, block: tz.Const[int]):
    places = tz.span(tz.program_id(0) * block, block)
    out[places] += a[places]


@only_amd
def test_tuning_waits_around_each_timing_but_never_in_a_capture(machine, to_gpu, monkeypatch):
    def seconds_of(call):
        assert not machine.queues[0]
        call.run()
        assert not machine.queues[0]
        return 1 / call.code.request.kinds["block"].value

    monkeypatch.setattr("terrazzo.runtime.tuning.search.seconds_of", seconds_of)
    monkeypatch.setattr("terrazzo.runtime.tuning.search.MAX_ROUNDS", 2)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: machine.is_capturing)
    tuned = tz.autotune({"block": [256, 512]}, progress=False)(accumulate)
    launch, a, out = tuned[lambda block: 1024 // block], to_gpu(torch.ones(1000)), to_gpu(torch.zeros(1000))
    for is_capturing, grid in [(True, 4), (False, 2), (True, 2)]:
        machine.is_capturing = is_capturing
        launch(a, out)
        assert machine.launched[-1].grid[0] == grid
    machine.is_capturing = False
    assert out.cpu().eq(3).all() and "Mock GPU (gfx950)" in str(*tuned.tunings)
    foreign = Foreign(machine, np.ones(9, np.float32))
    with pytest.raises(TypeError, match="out is a DLPack tensor"):
        launch(foreign, foreign)
