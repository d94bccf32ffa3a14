"""Launches on PyTorch's XPU tensors, from the JIT and from a bundle, on the machine of machine.py."""

from ctypes import c_char, c_size_t, c_uint32, c_void_p

import numpy as np
import pytest
import tiers
from targets.intel import tools

import terrazzo as tz
from terrazzo.engine.placement import placement_on
from terrazzo.host.devices import Device
from terrazzo.runtime.gpus import gpu

pytestmark = [tiers.slow, tools.needed]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    from targets.intel.machine import Machine

    yield Machine(tmp_path_factory.mktemp("xpu"))
    gpu.in_use.pop(Device("intel", 0), None)


@pytest.fixture
def to_gpu(machine, monkeypatch):
    from runtime.mock_gpus.tensors import install_torch

    monkeypatch.setattr(machine, "refusals", {})
    return install_torch(monkeypatch, machine, machine.streams)


def normal(*shape):
    import torch

    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


@tz.kernel
def double(x, out, block: tz.Const[int] = 64):
    columns = tz.span(tz.program_id(0) * block, block)
    out[columns] = x[columns] * 2


@tz.kernel
def pick(x, index, out):
    out[0] = x[index[0]]


def test_it_uses_the_context_and_the_device_of_the_queue(machine, to_gpu):
    x, out, queue = to_gpu(normal(100)), to_gpu(normal(100)), c_void_p(machine.streams[0])
    double[2](x, out)
    assert out.cpu().equal(2 * x.cpu())
    assert machine.lists[0] == (machine.sycl.context_of(queue), machine.sycl.device_of(queue))
    found = gpu.gpu_at(Device("intel", 0))
    assert (found.name, found.target.name, found.units) == ("Mock Arc", "xpu", 20)


def test_a_launch_follows_the_work_on_the_current_queue(machine, to_gpu):
    x, out = to_gpu(normal(100)), to_gpu(normal(100))
    for step in range(4):  # the later calls take the fast path
        machine.streams[0], later = machine.sycl.new_queue(), normal(100) + step
        addresses = machine.streams[0], x.data_ptr(), later.data_ptr()
        machine.sycl.copy_slowly(*map(c_void_p, addresses), c_size_t(400))
        double[2](x, out)
        assert out.cpu().equal(2 * later)


def test_an_operator_with_workspace(machine, to_gpu):
    x, w = normal(3, 2048).bfloat16(), tz.quantize(normal(40, 2048), "fp8-block128")
    moved = tz.QuantizedTensor(to_gpu(w.data), to_gpu(w.scale), "fp8-block128")
    expected = x.double() @ w.dequantize().double().T
    for _ in range(3):
        before, result = machine.launches, tz.ops.linear(to_gpu(x), moved)
        assert result.device.type == "xpu" and machine.launches == before + 2  # K is split
        assert (result.cpu() - expected).norm() < 4e-3 * expected.norm()


def test_a_failure_is_raised_later(to_gpu):
    import torch

    pick[1](to_gpu(normal(5)), to_gpu(torch.tensor([7])), to_gpu(normal(1)))
    with pytest.raises(IndexError, match="7") as raised:
        tz.synchronize()
    assert "pick on xpu:0" in raised.value.__notes__[0]


def test_copies_and_tables(to_gpu):
    @tz.kernel
    def firsts(table, out):
        out[tz.program_id(0)] = table[tz.program_id(0)][0]

    tensors, out, back = [to_gpu(normal(size)) for size in (3, 4)], to_gpu(normal(2)), np.zeros(2, np.float32)
    firsts[2](tz.Table(tensors), out)
    tz.copy(back, out)
    assert list(back) == [each.cpu()[0] for each in tensors]


def test_the_compilers_log_is_shown(machine, to_gpu):
    from targets.intel.machine import BUILD_FAILURE

    machine.refusals["create_module"] = BUILD_FAILURE
    with pytest.raises(RuntimeError, match=r"loading tz_double.*0x70000004: the compiler's log$"):
        double[1](to_gpu(normal(8)), to_gpu(normal(8)), block=32)


def test_what_it_refuses(machine, to_gpu, monkeypatch):
    with pytest.raises(ValueError, match=r"xpu:0 has no tz\.Stream"):
        tz.Stream("xpu")
    with pytest.raises(ValueError, match="xpu:0 has no engine"):
        placement_on("xpu")
    with pytest.raises(RuntimeError, match="xpu:3 is reached only through PyTorch"):
        tz.Stream("xpu:3")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="Xe with sub-groups of 8"):
        patch.setattr(c_uint32.in_dll(machine.driver, "smallest_sub_group"), "value", 8)
        double[1](to_gpu(normal(8), 1), to_gpu(normal(8), 1))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="should be one of Level Zero's"):
        patch.setattr(c_char.in_dll(machine.sycl, "claimed_backend"), "value", b"\1")
        double[1](to_gpu(normal(8), 2), to_gpu(normal(8), 2))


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
    x, weight, before = normal(3, 200).bfloat16(), normal(200).bfloat16(), machine.launches
    expected = torch.nn.functional.rms_norm(x.double(), (200,), weight.double(), 1e-6)
    for _ in range(3):
        result = bundle.rms_norm(to_gpu(x), to_gpu(weight), eps=1e-6)
        assert (result.cpu() - expected).norm() < 4e-3 * expected.norm()
    assert modules and bundle.target("xpu:0") == "xpu" and machine.launches == before + 3
