"""A bundle's launcher against the mock drivers, which no process can unload. `test_gpus` runs these apart."""

import ctypes
import sys
from itertools import groupby

import kernels
import pytest
import torch
from bundle_support import terrazzo
from runtime.gpu_checks import add_three, pick
from runtime.mock_gpus.checks import machine, machines, only_amd, python_calls, to_gpu  # noqa: F401  (fixtures)
from runtime.mock_gpus.machine import Machine
from runtime.mock_gpus.tensors import STREAM

from terrazzo.host.devices import Device
from terrazzo.runtime.gpus.driver import DriverDescription
from terrazzo.runtime.gpus.gpu import gpu_at
from terrazzo.targets.registry import target_named

RECIPE = """\
[bundle]
name = "sums"
source = "gpu_checks.py"
targets = ["gfx950", "sm_80", "sm_90"]
[variants]
add_three = ["a=f32[:] b=f32[:] c=f32[:] out=f32[:]"]
pick = ["table=f32[:] out=f32[:]"]
"""


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sums")
    with open(pick.python.__code__.co_filename) as file:
        (folder / "gpu_checks.py").write_text(f'{file.read()}\n__all__ = ["add_three", "pick"]\n')
    (folder / "build.toml").write_text(RECIPE)
    terrazzo("build", folder, "-o", folder / "bundle")
    return kernels.get_local_kernel(folder / "bundle")


@pytest.fixture(autouse=True)
def same_functions(monkeypatch):
    """The mock runs only what the JIT has loaded. So the bundle's binaries have to be the same."""
    load = Machine.get_function

    def get_function(self, result, module, symbol):
        gpu = gpu_at(Device(self.vendor, self.ordinal))
        for kernel, native in gpu.loaded.items():
            is_cubin = ctypes.string_at(module, 4) == b"\x7fELF"
            code = kernel.binary.code if is_cubin else kernel.binary.assembly.encode()
            is_same = (
                ctypes.string_at(module, 64) == code[:64] and ctypes.string_at(module, len(code)) == code
            )
            if is_same and native.function:
                ctypes.c_uint64.from_address(result).value = native.function
                return
        load(self, result, module, symbol)

    monkeypatch.setattr(Machine, "get_function", get_function)


@pytest.fixture
def images(monkeypatch):
    """The first bytes of each module that the driver loads."""
    found, load = [], Machine.load

    def noting_load(self, result, image):
        found.append(ctypes.string_at(image, 4))
        load(self, result, image)

    monkeypatch.setattr(Machine, "load", noting_load)
    return found


@pytest.mark.parametrize("machine", ["nvidia"], indirect=True)
def test_an_old_driver_gets_ptx_or_is_named(ops, machine, to_gpu, images):  # noqa: F811
    """It comes first, since a kernel stays loaded."""
    version = ctypes.c_int.in_dll(machine.library, "driver_version")
    table, out, newest = to_gpu(torch.arange(4.0)), to_gpu(torch.zeros(1)), version.value
    launcher = sys.modules[type(ops.pick).__module__].runtime.library()
    pick[1](table, out, 0)

    def pose_as(number):
        version.value = number
        launcher.tzrt_describe_driver(1, None, ctypes.byref(DriverDescription()))  # which asks again

    try:
        for number, problem in ((11080, r"11\.8; .* CUDA 12 or"), (12020, r"12\.2; .* CUDA 12\.4 or")):
            pose_as(number)
            with pytest.raises(RuntimeError, match=f"driver is for CUDA {problem} later"):
                ops.pick[1](table, out, 3)
        pose_as(12040)
        ops.pick[1](table, out, 3)
    finally:
        pose_as(newest)
    assert images[-1] == b"//\n/" and out.cpu().item() == 3


def test_a_program_with_workspace_runs_on_torchs_stream(ops, machine, to_gpu):  # noqa: F811
    parts, waits = torch.randn(3, 600), machine.synchronisations
    for program in (add_three, ops.add_three):
        program(*map(to_gpu, parts), out := to_gpu(torch.zeros(600)))
        assert torch.equal(out.cpu(), parts[0] + parts[1] + parts[2])
    assert machine.launched[:2] == machine.launched[2:] and machine.launched[2].stream == STREAM
    assert machine.synchronisations == waits


@pytest.mark.parametrize("has_allocator", [True, False])
def test_workspace_is_taken_before_the_first_launch(has_allocator, ops, machine, to_gpu, monkeypatch):  # noqa: F811
    """Without an allocator, as a C caller may have it, workspace comes from the driver's pool."""
    a, out = to_gpu(torch.ones(8)), to_gpu(torch.zeros(8))
    add_three(a, a, a, to_gpu(torch.zeros(8)))
    if not has_allocator:
        prebuilt = sys.modules[type(ops.add_three).__module__]
        monkeypatch.setattr(prebuilt, "_ALLOCATE", type(prebuilt._ALLOCATE)())
    with python_calls() as calls:
        ops.add_three(a, a, a, out)
    assert [len(list(run)) for name, run in groupby(calls) if name == "launch"] == [2]
    assert ("_allocate" in calls) == has_allocator and not machine.pooled
    assert out.cpu().eq(3).all()


@only_amd  # the simulator stops at the access
def test_a_kernels_failure_is_raised(ops, machine, to_gpu):  # noqa: F811
    table, out = to_gpu(torch.ones(4)), to_gpu(torch.zeros(1))
    pick[1](table, out, 0)
    ops.pick[1](table, out, -7)
    with pytest.raises(IndexError, match="index -7 is outside axis 0, of size 4"):
        ops.synchronize()
    ops.synchronize()


@pytest.mark.parametrize("machine", ["nvidia"], indirect=True)
@pytest.mark.parametrize(("chip", "start"), [("sm_86", b"\x7fELF"), ("sm_130", b"//\n/")])
def test_a_later_chip_gets_a_cubin_or_ptx(chip, start, ops, machine, to_gpu, images, monkeypatch):  # noqa: F811
    ordinal = machine.chips.index(chip)
    monkeypatch.setattr(gpu_at(Device("nvidia", ordinal)), "target", target_named("sm_80"))
    table, out = to_gpu(torch.arange(4.0), ordinal), to_gpu(torch.zeros(1), ordinal)
    pick[1](table, out, 0)
    images.clear()
    ops.pick[1](table, out, 3)
    assert images == [start] and out.cpu().item() == 3


def test_another_chip_is_refused(ops, machine, to_gpu):  # noqa: F811
    old = to_gpu(torch.ones(4), 2)
    with pytest.raises(RuntimeError, match=f"no code for this GPU, {machine.chips[2]}. It was built for"):
        ops.pick[1](old, old, 0)
