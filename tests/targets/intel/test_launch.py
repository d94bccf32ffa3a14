"""Launches, streams, graphs, the engine and a bundle on XPU tensors, on the machine of machine.py."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p

import numpy as np
import pytest
import tiers
from targets.intel import tools

import terrazzo as tz
from terrazzo.host.devices import Device
from terrazzo.runtime.gpus import gpu

pytestmark = [tiers.slow, tools.needed]


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    from targets.intel.machine import Machine

    return Machine(tmp_path_factory.mktemp("xpu"))


@pytest.fixture
def to_gpu(machine, monkeypatch):
    from runtime.mock_gpus.tensors import install_torch

    gpu.in_use.update(machine.in_use)
    yield install_torch(monkeypatch, machine, machine.streams)
    tz.synchronize()
    machine.memory.clear()
    # Other tests have no PyTorch for XPU, so their `tz.synchronize()` should not find the GPU.
    machine.in_use = {each: gpu.in_use.pop(each) for each in list(gpu.in_use) if each.vendor == "intel"}


def normal(*shape):
    import torch

    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def as_it_is(tensor):
    """A tensor's values now, without a wait."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())).copy()


@tz.kernel
def double(x, out, block: tz.Const[int] = 64):
    columns = tz.span(tz.program_id(0) * block, block)
    out[columns] = x[columns] * 2


@tz.kernel
def pick(x, index, out):
    out[tz.program_id(0), tz.thread_id()] = x[index[tz.program_id(0), tz.thread_id()]]


@pytest.mark.parametrize(
    "name",
    [
        *("strided_vectors", "workspace", "quantize", "linear", "failure", "streams"),
        *("graph_across_streams", "host_function", "graph_with_host_function"),
    ],
)
def test_what_holds_on_any_gpu(name, to_gpu):
    from runtime import gpu_checks

    getattr(gpu_checks, f"check_{name}")(to_gpu)


def test_a_launch_returns_at_once_and_runs_in_order_with_torchs_work(machine, to_gpu):
    x, out, after = (to_gpu(normal(100)) for _ in range(3))
    for step in range(4):  # the later calls take the fast path
        machine.streams[0], later, before = machine.new_queue(), normal(100) + step, as_it_is(out)
        with machine.held_up():
            machine.copy(x, later)
            double[2](x, out)
            machine.copy(after, out)
            assert np.array_equal(as_it_is(out), before)
        assert after.cpu().equal(2 * later)


def test_each_axis_of_the_grid(to_gpu):
    @tz.kernel
    def number(out):
        x, y, z = tz.program_id(0), tz.program_id(1), tz.program_id(2)
        out[x, y, z, tz.thread_id()] = ((x * 3 + y) * 4 + z) * 256 + tz.thread_id()

    number[2, 3, 4](out := to_gpu(normal(2, 3, 4, 256)))
    assert out.cpu().flatten().tolist() == list(range(out.numel()))


def test_a_stream_follows_torchs_and_synchronize_waits_for_all(machine, to_gpu):
    x, out, later, stream = to_gpu(normal(100)), to_gpu(normal(100)), normal(100) + 1, tz.Stream("xpu")
    with machine.held_up():
        machine.copy(x, later)
        with stream:
            assert machine.streams[0] == gpu.gpu_at(Device("intel", 0)).stream()
            double[2](x, out)
        assert not stream.record().query()
    tz.synchronize()
    assert np.array_equal(as_it_is(out), 2 * later)


def test_a_random_program_and_its_graph(to_gpu):
    from runtime.streams.random_programs import Runner, expected, ordered_program

    runner, steps = Runner("xpu:0"), ordered_program(1, 40)
    with tz.check_streams():
        with tz.Graph().record() as graph:
            runner.queue(steps)
        graph.replay()
        assert np.array_equal(runner.results(), expected(steps, times=2))


def test_a_profile(to_gpu):
    x, stream = to_gpu(normal(100)), tz.Stream("xpu")
    with stream, tz.profile(None, summary=False) as profile:
        double[2](x, x)
        double[2](x, x)
    first, second = profile.spans
    assert first.start < first.end <= second.end and first.name == second.name == "double"


def test_the_pool_frees_in_the_streams_order(machine, to_gpu):
    """A bundle's caller in C gets its workspace this way."""
    unit, queue, values, back = (
        gpu.gpu_at(Device("intel", 0)),
        machine.streams[0],
        normal(9999),
        normal(9999) * 0,
    )
    with machine.held_up():
        address = unit.fetch("allocate", values.nbytes, queue)
        unit.call("copy", address, values.data_ptr(), values.nbytes, queue)
        unit.call("copy", back.data_ptr(), address, values.nbytes, queue)
        unit.call("free", address, queue)
        other = unit.fetch("allocate", values.nbytes, queue)
    unit.call("free", other, queue)
    tz.synchronize()
    assert other != address and back.equal(values)


def test_a_queue_that_its_owner_destroys_is_still_waited_for(machine, to_gpu):
    x, out, usual = to_gpu(normal(100)), to_gpu(normal(100)), machine.streams[0]
    machine.streams[0] = machine.new_queue()
    with machine.held_up():
        double[2](x, out)
    machine.sycl.delete_queue(c_void_p(machine.streams[0]))
    machine.streams[0] = usual
    tz.synchronize()
    assert np.array_equal(as_it_is(out), 2 * normal(100))


def test_of_many_failures_one_is_raised_whole_each_time(to_gpu):
    import torch

    for first in (1000, 50_000):
        indices = to_gpu(torch.arange(first, first + 20 * 256).reshape(20, 256))
        pick[20](to_gpu(normal(5)), indices, to_gpu(normal(20, 256)))
        with pytest.raises(IndexError, match=r"index (\d+) .* 5") as raised:
            tz.synchronize()
        assert 0 <= int(str(raised.value).split("index ")[1].split()[0]) - first < 20 * 256
        assert "pick on xpu:0" in raised.value.__notes__[0]


def test_copies_tables_and_prints(to_gpu, capsys):
    @tz.kernel
    def firsts(table, out):
        out[tz.program_id(0)] = table[tz.program_id(0)][0]
        tz.print("row", tz.program_id(0))

    tensors, out, back = [to_gpu(normal(size)) for size in (3, 4)], to_gpu(normal(2)), np.zeros(2, np.float32)
    firsts[2](tz.Table(tensors), out)
    tz.copy(back, out)
    assert list(back) == [each.cpu()[0] for each in tensors] and "row 1" in capsys.readouterr().out


def test_sycls_exceptions_are_raised(machine, to_gpu, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(RuntimeError, match=r"loading tz_double.* failed: .*INVALID"),
    ):
        patch.setattr(machine, "more_options", b" -nonsense")
        double[1](to_gpu(normal(8)), to_gpu(normal(8)), block=32)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="failed: the device is lost"):
        patch.setattr(c_int.in_dll(machine.sycl, "is_lost"), "value", 1)
        tz.synchronize()


def test_what_it_refuses(machine, to_gpu, monkeypatch):
    x, usual = to_gpu(normal(8)), machine.streams[0]
    double[1](x, x)
    for options, reason in [((False, False), "an in-order queue"), ((True, True), "the SYCL context")]:
        machine.streams[0] = machine.new_queue(*options)
        with pytest.raises(RuntimeError, match=f"the stream should .* {reason}"):
            double[1](x, x)
    machine.streams[0] = usual
    with pytest.raises(RuntimeError, match="xpu:3 is reached only through PyTorch"):
        tz.Stream("xpu:3")
    with pytest.raises(BufferError, match="xpu:0 is not shared by DLPack"):
        np.from_dlpack(tz.Stream("xpu").empty(4, tz.float32))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="Xe with sub-groups of 8"):
        patch.setattr(c_size_t.in_dll(machine.sycl, "smallest_sub_group"), "value", 8)
        double[1](to_gpu(normal(8), 1), to_gpu(normal(8), 1))


def test_an_engine(to_gpu, tmp_path):
    from models.random_models import publish, random_model

    publish(random_model("llama"), tmp_path)
    ours, cpu = (tz.Engine(tmp_path, device=each, max_context=64) for each in ("xpu", "cpu"))
    prompts = [list(range(1, 13)), [4, 5]]
    for done, wanted in zip(ours.generate(prompts, 7), cpu.generate(prompts, 7), strict=True):
        assert (done.error, done.token_ids) == (None, wanted.token_ids)
    assert any(each.graph for each in ours._loop.runner._decodes.values())


def test_a_bundle(machine, request, tmp_path, monkeypatch):
    import kernels
    import torch
    from bundle_support import terrazzo

    terrazzo("build", "--ops", "rms_norm", "--targets", "xpu", "-o", tmp_path / "bundle")
    modules = list(tmp_path.glob("bundle/build/torch-universal/bin/*/xpu/*.spv"))
    for module in modules:
        tools.validate(module.read_bytes())
    to_gpu = request.getfixturevalue("to_gpu")
    monkeypatch.setattr(torch.version, "xpu", "20260000")
    bundle = kernels.get_local_kernel(tmp_path / "bundle", backend="xpu")
    x, weight = normal(3, 200).bfloat16(), normal(200).bfloat16()
    expected = torch.nn.functional.rms_norm(x.double(), (200,), weight.double(), 1e-6)
    for _ in range(3):
        with machine.held_up():
            result = bundle.rms_norm(to_gpu(x), to_gpu(weight), eps=1e-6)
        assert (result.cpu() - expected).norm() < 4e-3 * expected.norm()
    assert modules and bundle.target("xpu:0") == "xpu"
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="failed: the device is lost"):
        patch.setattr(c_int.in_dll(machine.sycl, "is_lost"), "value", 1)
        bundle.synchronize()
