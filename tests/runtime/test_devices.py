"""What a device is given, and what comes back from it."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from runtime.processes import run, write_script

import terrazzo as tz
from terrazzo.host.provider import target_named
from terrazzo.runtime.devices import HostDevice, use_device


class Recorder(HostDevice):
    def __init__(self, name, then=lambda launch: None):
        super().__init__(target_named(name))
        self.launches, self.then = [], then

    def run(self, launch):
        self.launches.append(launch)
        self.then(launch)


@tz.kernel
def touch(source: tz.Tensor, destination: tz.Tensor, gain: float = 1.0):
    destination[0] = source[0] * gain


@tz.program
def through_workspace(source: tz.Tensor, destination: tz.Tensor):
    middle = tz.workspace(5, tz.float32)
    touch[tz.num_workers()](source, middle)
    touch[1, 0](source, destination)
    touch[2, 3](middle, destination)


def floats(count=12):
    return np.arange(count, dtype=np.float32)


def test_launches_and_the_memory_in_play():
    source, destination = floats(), floats(3)
    with use_device(Recorder("gfx942")) as device:
        through_workspace(source[9::-3], destination)
    first, second = device.launches
    assert (first.grid, second.grid) == ((device.target.units, 1, 1), (2, 3, 1))
    assert first.arguments[:3] == (source.ctypes.data + 36, 4, 2**64 - 3)
    assert first.slots == (*first.grid, *first.arguments, first.memory[-1].address)
    assert first.memory[:3] == second.memory[:3]
    read, written, workspace = first.memory[:3]
    assert (read.name, read.address, read.size, read.is_written) == ("source", source.ctypes.data, 40, False)
    assert (written.address, written.size, written.is_written) == (destination.ctypes.data, 12, True)
    assert workspace.size == 20 and workspace.is_uninitialised and "test_devices.py:" in workspace.name
    assert workspace.address == second.arguments[0] and workspace.address % 256 == 0
    assert np.array_equal(destination, floats(3))


def test_a_narrow_argument_has_zeros_above_it():
    @tz.kernel
    def take(flag, small, single):
        pass

    @tz.program
    def give(n: int):
        take[1](n < 0, n.to(tz.int16), n.to(tz.float32))

    with use_device(Recorder("sm_90")) as device:
        give(-2)
    assert device.launches[0].arguments == (1, 0xFFFE, *struct.unpack("I", struct.pack("f", -2)))


@pytest.mark.parametrize("error", [LookupError("mine"), KeyboardInterrupt(), SystemExit(3)])
@pytest.mark.parametrize("service", ["run", "allocate", "workers"])
def test_what_a_device_raises_ends_the_program_and_reaches_the_caller(service, error, monkeypatch):
    calls, device = [], Recorder("gfx950")

    def refuse(*arguments):
        calls.append(arguments)
        raise error

    with use_device(device):
        with monkeypatch.context() as patch, pytest.raises(type(error)) as caught:
            patch.setattr(device, service, refuse)
            through_workspace(floats(), floats())
        assert caught.value is error and len(calls) == 1 and not device.launches
        through_workspace(floats(), floats())
    assert len(device.launches) == 2


@pytest.mark.parametrize("value", [-7.25, 1e30, 123456789.0, float("nan"), -float("nan"), -float("inf")])
def test_an_error_record_gives_the_cpus_exception(value):
    @tz.kernel
    def complain(x: float, n: int):
        tz.require(
            n > 0, f"100% {x} {x.to(tz.float32)} {n.to(tz.int8)} {n.to(tz.uint32)} {n < 0} {'é' * 600}"
        )

    def fail(launch):
        data = struct.pack("=qdf4xb7xI4x?7x", 1, value, value, -3, 2**32 - 3, True)
        ctypes.memmove(launch.slots[-1], data, len(data))

    with pytest.raises(ValueError) as on_cpu:
        complain[1](value, -3)
    with use_device(Recorder("gfx950", fail)), pytest.raises(ValueError) as on_device:
        complain[1](value, -3)
    with tz.simulate("gfx950"), pytest.raises(ValueError) as simulated:
        complain[1](value, -3)
    assert str(on_device.value) == str(on_cpu.value) and str(simulated.value).startswith(str(on_cpu.value))


def test_nothing_compiled_for_one_target_or_device_serves_another():
    x, w = np.ones((2, 128), np.float32), tz.quantize(np.ones((16, 128), np.float32), "fp8-block128")
    devices = [Recorder(name) for name in ("gfx950", "gfx950")]
    for device in devices:
        for _ in range(2):
            with use_device(device):
                tz.ops.linear(x, w)
            np.testing.assert_allclose(tz.ops.linear(x, w), 128, rtol=1e-6)
    assert len(devices[0].launches) == len(devices[1].launches) >= 2
    assert devices[0].launches[0].kernel is devices[1].launches[0].kernel
    for name in ("gfx950", "generic", "gfx942"):
        with use_device(Recorder(name)) as device:
            touch[1](floats(), floats())
        assert device.launches[0].kernel.target.name == name


def test_a_device_belongs_to_its_thread_and_runs_its_own_kernels_natively():
    ours, theirs, inner = floats(), floats(), floats()
    with use_device(Recorder("gfx950", lambda launch: touch[1](floats()[5:], inner))):
        with ThreadPoolExecutor(1) as other:
            other.submit(touch[1], floats()[4:], theirs).result()
        touch[1](floats()[3:], ours)
    assert (ours[0], theirs[0], inner[0]) == (0, 4, 5)


def test_a_program_touches_memory_only_on_a_cpu():
    @tz.program
    def peek(sizes: tz.Tensor, out: tz.Tensor):
        scratch = tz.workspace(1, tz.float32)
        scratch[0] = sizes[0] + 2
        touch[1](scratch, out)

    out = floats()
    with tz.simulate("amx"):
        peek(floats(), out)
    assert out[0] == 2
    with (
        use_device(Recorder("sm_90")),
        pytest.raises(tz.CompileError, match=r"(?s)on the host.*sizes\[0\] \+ 2"),
    ):
        peek(floats(), out)


def test_gpus_need_aligned_tensors():
    crooked = np.zeros(17, np.uint8)[1:].view(np.float32)
    with use_device(Recorder("avx2")):
        touch[1](crooked, floats())
    with use_device(Recorder("gfx942")), pytest.raises(ValueError, match=r"source is at .* element size, 4"):
        touch[1](crooked, floats())


@pytest.mark.parametrize(
    ("name", "largest"), [("gfx950", (2**24 - 1, 65535, 65535)), ("sm_90", (2**31 - 1, 65535, 65535))]
)
def test_the_limits_of_a_grid(name, largest):
    with use_device(Recorder(name)) as device:
        for axis, size in enumerate(largest):
            touch[(*[1] * axis, size)](floats(), floats())
            with pytest.raises(ValueError, match=f"axis {axis}; on {name} it should be at most {size:,}"):
                touch[(*[1] * axis, size + 1)](floats(), floats())
        touch[0, 1 << 20](floats(), floats())
    assert len(device.launches) == 3


def test_a_grid_is_whole_clusters():
    @tz.kernel
    def paired():
        tz.set_workgroup(64, (1, 2))

    with use_device(Recorder("gfx1250")):
        paired[3, 4]()
        with pytest.raises(ValueError, match=r"size 3 along axis 1; .* a multiple of its cluster's, 2"):
            paired[4, 3]()


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float8_e4m3fnuz"])
def test_every_library_passes_the_newer_float8s(name):
    @tz.kernel
    def widen(codes: tz.Tensor, out: tz.Tensor):
        out[tz.span(0, 256)] = codes[tz.span(0, 256)].to(tz.float32)

    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__ = tensor.__dlpack__

    array = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    tensor = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    for codes in (array, tensor, Foreign(tensor)):
        widen[1](codes, out := floats(256))
        np.testing.assert_array_equal(out, array.astype(np.float32))


@pytest.mark.parametrize(("name", "instruction"), [("gfx950", "s_endpgm"), ("sm_90", "st.global")])
def test_a_report_has_each_kernels_binary(name, instruction):
    pytest.importorskip("ziglang" if name == "gfx950" else "nvidia")
    report = through_workspace.report(name)(floats(), floats())
    assert [kernel.name for kernel in report.kernels] == ["touch"] * 3
    assert report.kernels[0].binary.code.startswith(b"\x7fELF") and "tz_touch" in str(
        report.kernels[0].report
    )
    assert instruction in report.assembly and "tz_touch" in report.llvm_ir and "launch" in report.thread_ir


def test_a_binary_is_built_at_its_first_launch_and_later_found_without_tracing(tmp_path):
    pytest.importorskip("ziglang")
    body = """
        from terrazzo.host.provider import target_named
        from terrazzo.runtime import devices
        from terrazzo.runtime.jit.compile_key import CompileKey
        from terrazzo.targets.gpu import binary

        @tz.kernel
        def fill(out: tz.Tensor, value: tz.Const[int]):
            out[0] = value

        @tz.program
        def choose(out: tz.Tensor, first: bool):
            if first:
                fill[1](out, 1)
            else:
                fill[1](out, 2)

        def counted(owner, name):
            original = getattr(owner, name)
            setattr(owner, name, lambda *args, **kwargs: print(name) or original(*args, **kwargs))

        class Loader(devices.HostDevice):
            def run(self, launch):
                print(launch.kernel.binary.target)

        counted(binary, "build"), counted(CompileKey, "trace")
        for chip, first in zip(sys.argv[1::2], sys.argv[2::2]):
            with devices.use_device(Loader(target_named(chip))):
                choose(np.zeros(1, np.int32), first == "first")
    """
    script, cache = write_script(tmp_path, body), tmp_path / "cache"
    assert run(script, "gfx950", "first", TERRAZZO_CACHE=cache) == ["trace", "build", "gfx950"]
    later = run(script, "gfx950", "first", "gfx950", "second", "gfx942", "first", TERRAZZO_CACHE=cache)
    assert later == ["gfx950", "trace", "build", "gfx950", "trace", "build", "gfx942"]
