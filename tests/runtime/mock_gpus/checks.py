"""The drivers' paths, against the mocks. No process can unload a driver, so `test_gpus` runs these apart."""

import ctypes
import gc
import pickle
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby

import ml_dtypes
import numpy as np
import pytest
import tiers
import torch
from runtime import gpu_checks
from runtime.gpu_checks import add, add_three, pick
from runtime.mock_gpus.machine import UNITS, Machine, build_driver
from runtime.mock_gpus.tensors import STREAM, Foreign, install_torch
from runtime.streams.random_programs import Runner, expected, ordered_program

import terrazzo as tz
from terrazzo.host.devices import Device
from terrazzo.host.programs import recording
from terrazzo.runtime.gpus import gpu as registry
from terrazzo.runtime.gpus.driver import DRIVERS, DriverError, open_driver
from terrazzo.targets.nvidia.toolchain import find_ptxas

# Chips that have no target of their own: the one that serves each, and whether the driver gets its PTX.
SERVED = {
    "sm_86": ("sm_80", False),
    "sm_103": ("sm_89", True),
    "sm_121": ("sm_120", False),
    "sm_130": ("sm_89", True),
}
CHIPS = {
    "amd": ["gfx950", "gfx1250", "gfx90a", "gfx1100", "gfx1151", "gfx1200", "gfx1102"],
    "nvidia": ["sm_90", "sm_90", "sm_75", *SERVED],
}
only_amd = pytest.mark.parametrize("machine", ["amd"], indirect=True)


@pytest.fixture(scope="session")
def machines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drivers")
    yield {vendor: Machine(vendor, chips, build_driver(vendor, folder)) for vendor, chips in CHIPS.items()}
    gc.collect()
    registry.in_use.clear()


@pytest.fixture(params=list(CHIPS))
def machine(request, machines):
    machine = machines[request.param]
    contexts, machine.launched, machine.mistakes = list(machine.contexts), [], []
    yield machine
    machine.refusals, machine.is_capturing = {}, False
    for gpu in registry.in_use.values():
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


@tz.program
def doublings(a: tz.Tensor, out: tz.Tensor, limit: int):
    """Four times `a`, by way of two workspaces, with a check and a query between the launches."""
    twice = tz.workspace(a.shape, a.dtype)
    add[1](a, a, twice)
    tz.require(a.shape[0] <= limit, f"a has {a.shape[0]} elements")
    thrice = tz.workspace(a.shape, a.dtype)
    add[tz.num_workers()](twice, a, thrice)
    add[1](thrice, a, out)


@contextmanager
def python_calls():
    """Collects "launch" for each launch, and the name of each Python function but the mock driver's own."""
    calls, serving = [], []

    def note(frame, event, argument):
        if frame.f_code is Machine.serve.__code__ and event == "call":
            serving.append(frame)
            calls.extend(["launch"] * (frame.f_locals["name"] == b"launch"))
        elif serving and frame is serving[-1] and event == "return":
            serving.pop()
        elif event == "call" and not serving:
            calls.append(frame.f_code.co_qualname)

    gc.disable()
    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        gc.enable()


@pytest.mark.parametrize("where", ["plain", "stream", "graph", "torch's capture", "driver's pool"])
def test_no_python_runs_between_a_programs_launches(where, machine, monkeypatch):
    if where == "driver's pool":
        a, out = (Foreign(machine, np.full(8, value, np.float32)) for value in (1, 0))
    else:
        a, out = map(install_torch(monkeypatch, machine), (torch.ones(8), torch.zeros(8)))
    machine.is_capturing = where == "torch's capture"
    scopes = {"stream": partial(stream_on, machine), "graph": tz.Graph().record}
    with python_calls() as calls, scopes.get(where, nullcontext)():
        doublings(a, out, 8)
    runs = [len(list(run)) for name, run in groupby(calls) if name == "launch"]
    assert runs == [3] * (2 if where == "graph" else 1)  # a graph's call runs once, and is then captured
    assert (out.get() if where == "driver's pool" else out.cpu()).tolist() == [4] * 8


def test_a_program_that_fails_has_queued_its_earlier_launches(machine, to_gpu):
    a = to_gpu(torch.ones(8))
    with pytest.raises(ValueError, match="a has 8 elements"):
        doublings(a, a, 7)
    with pytest.raises(ValueError, match=r"of add has size 65,536 along axis 1; on \w+ .* at most 65,535"):
        add[1, 65536](a, a, a)
    assert len(machine.launched) == 1


@pytest.mark.parametrize("where", ["plain", "stream", "graph"])
def test_a_kernel_prints_by_the_time_that_it_is_waited_for(where, machine, to_gpu, capsys):
    @tz.kernel
    def show(a: tz.Tensor, index: int):
        tz.print("at", index, a[tz.span(index, 2)])

    a, graph, stream = to_gpu(torch.arange(4.0)), tz.Graph(), stream_on(machine)
    with {"plain": nullcontext(), "stream": stream, "graph": graph.record()}[where]:
        show[1](a, 0), show[1](a, 3)
    if where == "stream":
        stream.synchronize()
    assert capsys.readouterr().out == "at 0 [0. 1.]\nat 3 [3. 0.]\n"
    if where == "graph":
        a.zero_(), graph.replay(), tz.synchronize()
        assert capsys.readouterr().out == "at 0 [0. 0.]\nat 3 [0. 0.]\n"


@pytest.mark.parametrize("library", ["torch", "dlpack"])
def test_a_table_is_copied_to_its_gpu(library, machine, monkeypatch):
    @tz.kernel
    def number(table: tz.Table):
        table[tz.program_id(0)][tz.span(0, 8)] = 1 + tz.program_id(0)

    if library == "torch":
        tensors = list(map(install_torch(monkeypatch, machine), (torch.zeros(3), torch.zeros(2))))
    else:
        tensors = [Foreign(machine, np.zeros(size, np.float32)) for size in (3, 2)]
    number[2](tz.Table(tensors))
    assert [(each.cpu() if library == "torch" else each.get()).tolist() for each in tensors] == [
        [1] * 3,
        [2] * 2,
    ]


def test_a_program_prints_once_and_builds_only_the_kernels_that_it_launches(machine, to_gpu, capsys):
    @tz.program
    def choose(a: tz.Tensor, index: int):
        tz.print(f"index {index}")
        if index < 0:
            add[1](a, a, a)
        else:
            pick[1](a, a, index)

    a, loaded = to_gpu(torch.ones(8)), len(machine.functions)
    with tz.Graph().record():
        choose(a, -1)
    assert capsys.readouterr().out == "index -1\n" and len(machine.functions) == loaded + 1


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
    host, name = torch.ones(4, 16), str(Device(machine.vendor, 0))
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


@pytest.mark.parametrize("machine", ["nvidia"], indirect=True)
def test_tensor_maps_are_encoded_by_the_driver(machine, to_gpu):
    @tz.kernel
    def double(x: tz.Tensor, out: tz.Tensor):
        tz.set_workgroup(128, cluster=(2,))
        ring, at = tz.Ring(tz.TensorMap(x, (16, 32)), stages=1), (tz.program_id(0) * 16, 0)
        ring.put(at)
        (tile,) = ring.wait()
        tz.TensorMap(out, (16, 32)).store(at, 2 * tile[tz.span(0, 16), tz.span(0, 32)])

    x, out = torch.randn(27, 28, generator=torch.manual_seed(0)), to_gpu(torch.zeros(27, 28))
    double[2](to_gpu(x), out)
    assert torch.equal(out.cpu(), 2 * x) and machine.launched[0].cluster == (2, 1, 1)


def test_the_drivers_refusals_reach_the_caller(machine):
    @tz.program
    def take(a: tz.Tensor, size: int):
        add[1](a, a, tz.workspace(size, a.dtype))

    a = Foreign(machine, np.ones(4, np.float32))
    for action, call in (("load", "ModuleLoadData"), ("launch", r"the launch of tz_add\w*")):
        machine.refusals = {action: 1}
        with pytest.raises(DriverError, match=f"{call} failed: mock refusal"):
            take(a, 4)
    with pytest.raises(MemoryError, match="Async failed: mock refusal"):
        take(a, 1 << 40)
    machine.refusals = {"synchronize": 700}  # an illegal address
    with pytest.raises(DriverError, match="Synchronize failed"):
        tz.synchronize()
    gc.collect()
    assert not machine.pooled


@pytest.mark.parametrize("machine", ["nvidia"], indirect=True)
def test_a_chip_takes_the_newest_target_whose_code_it_runs(machine):
    found = {gpu["chip"]: gpu["target"] for gpu in registry.find_gpus() if gpu["chip"].startswith("sm_")}
    assert found == {"sm_90": "sm_90", "sm_75": None} | {chip: each[0] for chip, each in SERVED.items()}


@only_amd
def test_an_amd_chip_takes_only_its_own_target(machine):
    found = {gpu["chip"]: gpu["target"] for gpu in registry.find_gpus() if gpu["chip"].startswith("gfx")}
    assert found == {chip: chip for chip in CHIPS["amd"]} | {"gfx90a": None, "gfx1102": None}


@tiers.slow
@pytest.mark.parametrize("machine", ["nvidia"], indirect=True)
@pytest.mark.parametrize("chip", SERVED)
def test_a_later_chip_runs_a_cubin_or_ptx(chip, machine, to_gpu):
    a, out = (to_gpu(torch.full((8,), value), machine.chips.index(chip)) for value in (2.0, 0.0))
    add[1](a, a, out)
    assert out.cpu().eq(4).all() and machine.functions[-1].is_ptx == SERVED[chip][1]


def test_a_repeated_call_is_native_and_still_sees_streams_and_misalignment(machine, to_gpu):
    a, out = to_gpu(torch.ones(9)), to_gpu(torch.zeros(8))
    first, shifted = a[:8], a[1:]
    for _ in range(3):
        add_three(first, first, first, out)
    version = out._version
    with python_calls() as calls, torch.cuda.stream((STREAM + 9, 0)):
        add_three(first, first, first, out)
    assert "GpuProgram.run" not in calls and out._version > version
    assert [each.stream for each in machine.launched[-2:]] == [STREAM + 9] * 2
    a[8] = 5
    add_three(shifted, first, first, out)  # which needs another variant of the kernel
    assert out.cpu().tolist() == [3] * 7 + [7]
    odd = to_gpu(torch.zeros(8))
    odd.data_ptr = lambda: a.data_ptr() + 1
    with pytest.raises(ValueError, match="multiple of its element size"):
        add_three(odd, first, first, out)


@only_amd
def test_a_repeated_call_raises_an_earlier_failure(machine, to_gpu):
    table, out = to_gpu(torch.ones(4)), to_gpu(torch.zeros(1))
    for index in (0, 0, 0, 7):
        pick[1](table, out, index)
    machine.drain(0)
    with pytest.raises(IndexError, match="index 7 is outside"):
        pick[1](table, out, 0)


def test_gpus_are_listed(machines):
    found = [(gpu["device"], gpu["chip"], gpu["units"], gpu["supported"]) for gpu in registry.find_gpus()]
    assert [*found[1:3], found[len(CHIPS["amd"])]] == [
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


def stream_on(machine, **options):
    return tz.Stream(str(Device(machine.vendor, 0)), **options)


@pytest.mark.parametrize("name", ["streams", "graph_across_streams"])
def test_streams_are_the_drivers_and_never_wait_for_the_whole_gpu(name, machine, to_gpu):
    before = machine.synchronisations
    getattr(gpu_checks, f"check_{name}")(to_gpu)
    assert {each.stream for each in machine.launched} <= machine.streams.keys()
    gpus = sum(gpu.device.vendor == machine.vendor for gpu in registry.in_use.values())
    assert machine.synchronisations - before == 2 * gpus * (name == "streams")  # the checker's own


def test_a_random_program_and_its_graph_in_whichever_order_the_driver_takes(machine):
    runner, steps = Runner(str(Device(machine.vendor, 0))), ordered_program(1, 40)
    with tz.check_streams():
        with tz.Graph().record() as graph:
            runner.queue(steps)
        graph.replay()
        assert np.array_equal(runner.results(), expected(steps, times=2))


def test_the_checker_does_not_read_gpu_memory_that_a_cpu_stream_names(to_gpu, monkeypatch):
    monkeypatch.setattr("terrazzo.runtime.streams.races._checksum", lambda region: pytest.fail(region.name))
    tensor = to_gpu(torch.ones(8))
    with tz.check_streams():
        tz.Stream().call(lambda: None, reads=tensor)


def test_a_stream_comes_after_the_work_outside_streams(machine, to_gpu):
    (a, b, c), stream = map(to_gpu, (torch.ones(8), *torch.zeros(2, 8))), stream_on(machine)
    for _ in range(4):
        add[1](b, a, b)
    with stream:
        add[1](b, b, c)
    stream.synchronize()
    tz.copy(result := torch.zeros(8), c)
    assert result.eq(8).all()


def test_pageable_memory_is_staged_in_order_and_in_pieces(machine, monkeypatch):
    monkeypatch.setattr("terrazzo.runtime.gpus.streams.BOUNCE_BYTES", 1024)
    first, second = stream_on(machine), stream_on(machine)
    values, results = np.zeros((2, 1000), np.float32), np.zeros((2, 1000), np.float32)
    for number, stream in enumerate((first, second)):
        stream.call(partial(np.copyto, values[number], np.arange(1000.0) + number))
        stream.copy(buffer := stream.empty(1000, tz.float32), values[number])
        stream.copy(results[number], buffer)
    del buffer
    tz.synchronize()
    assert np.array_equal(results, np.arange(1000) + np.arange(2)[:, None]) and not machine.pooled


def test_pinned_memory_is_copied_directly_and_reused_only_when_idle(machine):
    stream = stream_on(machine)
    buffer, staging = stream.empty(77_000, tz.uint8), stream.staging(77_000, tz.uint8)
    staging[:], address, pinned = 7, staging.ctypes.data, set(machine.pinned)
    stream.copy(buffer, staging)
    assert machine.pinned == pinned
    del staging
    assert stream.staging(77_000, tz.uint8).ctypes.data != address
    stream.synchronize()
    assert stream.staging(77_000, tz.uint8).ctypes.data == address


def test_a_graph_keeps_its_workspace_and_replays_with_one_call(machine):
    stream, result = stream_on(machine), np.zeros(600, np.float32)
    a, out = (stream.empty(600, tz.float32) for _ in range(2))
    stream.copy(a, np.ones(600, np.float32))
    with stream, tz.Graph().record() as graph:
        add_three(a, a, a, out)
        tz.copy(a, out)
    launches = len(machine.launched)
    with stream, tz.profile(None, summary=False) as profile:
        graph.replay()
        graph.replay()
        tz.copy(result, out)
    assert (result == 27).all() and len(machine.launched) == launches and len(machine.pooled) == 3
    assert [(span.lane, span.name) for span in profile.spans] == [
        (stream.name, name) for name in ("graph", "graph", "copy")
    ]
    assert all(0 <= span.start <= span.end for span in profile.spans) and profile.spans[2].bytes == 2400
    del graph, a, out
    assert not machine.pooled


def test_misuse_of_a_gpus_stream(machine, to_gpu):
    stream, host, there = stream_on(machine, name="work"), torch.ones(4, 4), to_gpu(torch.ones(4, 4))
    with stream, pytest.raises(ValueError, match="are on the CPU, but work is on"):
        add[1](*host[:3])
    with tz.Stream(), pytest.raises(ValueError, match="is on the CPU; they should be on one device"):
        add[1](there[0], there[1], there[2])
    with pytest.raises(ValueError, match="across devices"):
        stream.wait(tz.Stream())
    with pytest.raises(ValueError, match="on a GPU it should be contiguous"):
        stream.copy(there.t(), host)
    other, buffer = stream_on(machine), stream.empty((4, 4), torch.float32)
    with pytest.raises(tz.RaceError, match="should wait for work"), tz.check_streams():
        stream.copy(buffer, host)
        other.copy(there, buffer)
    stream.call(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()
    stream.record()
    machine.refusals = {"query": 700}  # an illegal address
    with pytest.raises(DriverError, match="EventQuery failed"):
        stream.synchronize()
    machine.drain(0)


@only_amd
def test_a_kernels_failure_comes_at_its_streams_synchronisation(machine, to_gpu):
    table, out, stream = to_gpu(torch.ones(5)), to_gpu(torch.zeros(1)), stream_on(machine)
    with stream:
        pick[1](table, out, 9)
    with pytest.raises(IndexError, match="index 9"):
        stream.synchronize()
    stream.synchronize()


@pytest.mark.parametrize("name", ["host_function", "graph_with_host_function"])
def test_a_host_function_never_calls_the_driver(name, machine, to_gpu):
    getattr(gpu_checks, f"check_{name}")(to_gpu)


def test_memory_that_a_host_function_drops_is_freed_afterwards(machine):
    stream = stream_on(machine)
    buffers = [stream.empty(8, tz.float32)]
    stream.synchronize()
    stream.call(buffers.clear)
    stream.synchronize()
    assert not buffers and len(machine.pooled) == 1
    tz.synchronize()
    assert not machine.pooled


def test_torchs_capture_takes_calls_and_copies_while_a_stream_is_busy(machine, to_gpu):
    a, b, c = map(to_gpu, (torch.ones(8), *torch.zeros(2, 8)))
    stream = stream_on(machine)
    stream.copy(stream.empty(8, torch.float32), a)
    event = stream.record()
    with tz.profile(None, summary=False):
        machine.is_capturing = True
        add[1](a, a, b)
        tz.copy(c, b)
        tz.Stream()  # polls every busy queue
        event.synchronize()
        machine.is_capturing = False
    tz.synchronize()
    assert c.cpu().eq(2).all()


def test_what_would_invalidate_torchs_capture_is_refused(machine, to_gpu):
    a, stream = to_gpu(torch.ones(8)), stream_on(machine)
    with tz.Graph().record() as graph:
        add[1](a, a, a)
    upload, on_stream = partial(tz.copy, a, torch.ones(8)), partial(stream.call, int)
    machine.is_capturing = True
    for refused in (graph.replay, upload, on_stream, stream.__enter__, stream.synchronize, tz.synchronize):
        with pytest.raises(RuntimeError, match=r"not possible while torch\.cuda\.graph captures"):
            refused()
    graphs = len(machine.graphs)
    del graph
    assert len(machine.graphs) == graphs
    machine.is_capturing = False
    tz.synchronize()
    assert a.cpu().eq(2).all() and len(machine.graphs) < graphs


@pytest.mark.parametrize("machine", ["nvidia"], indirect=True)
def test_a_driver_that_is_too_old_is_named(machine, monkeypatch):
    version, ptxas = ctypes.c_int.in_dll(machine.library, "driver_version"), find_ptxas()
    monkeypatch.setattr(version, "value", 11080)
    with pytest.raises(DriverError, match=r"is for CUDA 11\.8; it should be for CUDA 12 or later"):
        open_driver(DRIVERS["nvidia"])
    version.value = 12020
    a, gpu = Foreign(machine, np.ones(4, np.float32)), registry.gpu_at(Device("nvidia", 0))
    monkeypatch.setattr(gpu, "driver_description", open_driver(DRIVERS["nvidia"]))
    newer = ptxas._replace(version=(13, 0, 88))
    monkeypatch.setattr("terrazzo.targets.nvidia.backend.find_ptxas", lambda oldest: newer)
    with pytest.raises(RuntimeError, match=r"CUDA 12\.2, and cannot load what ptxas 13\.0\.88 builds"):
        tz.kernel(add.python)[1](a, a, a)
    version.value = 12040  # which can compile the PTX
    monkeypatch.setattr(gpu, "driver_description", open_driver(DRIVERS["nvidia"]))
    tz.kernel(add.python)[1](a, a, a)
    assert machine.functions[-1].is_ptx and (a.get() == 2).all()


@tiers.slow
@pytest.mark.parametrize(
    ("machine", "model_type"),
    [("amd", "llama"), ("nvidia", "llama"), ("amd", "qwen3_5_text")],
    indirect=["machine"],
)
def test_an_engine_on_a_gpu(model_type, machine, tmp_path):
    """With no torch on the GPU, and a second turn that copies pages and states."""
    from models.random_models import publish, random_model
    from models.test_qwen3_next import hybrid

    publish(random_model("llama") if model_type == "llama" else hybrid(model_type), tmp_path)
    graphs, memory = set(machine.graphs), set(machine.pooled)
    ours, cpu = (
        tz.Engine(tmp_path, device=each, max_context=64) for each in (str(Device(machine.vendor, 0)), "cpu")
    )
    prompts, options = (
        [list(range(1, 31)), [4, 5]],
        {"logprobs": True, "top_logprobs": 2, "logit_bias": {3: -9}},
    )
    for new in (7, 1):
        results = ours.generate(prompts, new, **options)
        for done, wanted in zip(results, cpu.generate(prompts, new, **options), strict=True):
            assert (done.error, done.token_ids, done.cached_tokens) == (
                None,
                wanted.token_ids,
                wanted.cached_tokens,
            )
            np.testing.assert_allclose(done.logprobs, wanted.logprobs, atol=0.05)
        prompts = [results[0].prompt_token_ids + results[0].token_ids]
    assert results[0].cached_tokens >= 32 and len(machine.graphs.keys() - graphs) == 1
    del ours
    gc.collect()
    tz.synchronize()
    assert set(machine.pooled) <= memory


@tiers.slow
@only_amd
def test_an_engine_on_a_gpu_has_the_views_of_every_architecture(machine, tmp_path):
    """Operators check their arguments and allocate their results, but launch nothing."""
    from models import test_deepseek_v3 as latent
    from models import test_gqa_architectures as gqa
    from models.random_deepseek_v4 import publish_v4
    from models.random_models import publish
    from models.test_qwen3_next import EXPERTS, hybrid

    for case in ("qwen2_moe", "granitemoe", "gpt_oss", "gemma3_text", "glm4_moe", "minimax_m2"):
        gqa.published(case, tmp_path / case)
    for case in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa"):
        publish(latent.build(case), tmp_path / case, latent.QUANTIZED)
    publish(hybrid("qwen3_next", **EXPERTS), tmp_path / "qwen3_next")
    (tmp_path / "v4").mkdir()
    publish_v4(tmp_path / "v4")
    for folder in tmp_path.iterdir():
        with recording(dry=True):
            engine = tz.Engine(folder, device="rocm:0", dtype="bfloat16", max_context=256)
            for prompts in ([[1] * 150, [2]], [[1] * 150 + [3] * 9], [[4]], [[5], [6]]):
                assert [each.error for each in engine.generate(prompts, 0)] == [None] * len(prompts), folder
