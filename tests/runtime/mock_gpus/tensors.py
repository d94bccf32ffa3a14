"""Tensors that say that they are on a GPU, and whose memory only the mock machine may touch."""

from contextlib import contextmanager
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch

from terrazzo.host import dlpack
from terrazzo.host.devices import Device
from terrazzo.host.tensors import fast_keys, libraries, numpy_dtype, torch_library

STREAM = 0x5EED00


def install_torch(monkeypatch, machine, streams=None):
    """Makes PyTorch look like its build for this vendor. Gives the function that moves a tensor to a GPU."""
    empty, current = torch.empty, streams or [STREAM + ordinal for ordinal in range(len(machine.chips))]
    guards, kind = torch._C._dynamo.guards, Device(machine.vendor, 0).torch_type

    class OnGpu(torch.Tensor):
        is_cpu, is_cuda, is_xpu = False, kind == "cuda", kind == "xpu"

        @property
        def device(self):
            return torch.device(kind, self.ordinal)

        def get_device(self):
            return self.ordinal

        def cpu(self):
            machine.drain(self.ordinal)
            return self.as_subclass(torch.Tensor).clone()

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
            is_ours = type(result) is torch.Tensor and function.__name__ != "as_subclass"
            return place(result, args[0].ordinal) if is_ours else result

    def place(tensor, ordinal):
        storage, result = tensor.untyped_storage(), tensor.as_subclass(OnGpu)
        machine.map(storage.data_ptr(), storage.nbytes(), storage)
        result.ordinal = ordinal
        return result

    def empty_anywhere(*shape, device=None, **options):
        result, device = empty(*shape, **options), torch.device(device or "cpu")
        return result if device.type == "cpu" else place(result, device.index)

    @contextmanager
    def use_stream(stream):
        handle, ordinal = stream
        previous, current[ordinal] = current[ordinal], handle
        try:
            yield
        finally:
            current[ordinal] = previous

    def fast_key(tensor):
        """No real PyTorch has two vendors' GPUs, but in this process "cuda:0" stands for both in turn."""
        key, addresses = libraries[OnGpu].fast_key(tensor)
        return (machine.vendor, key), addresses

    libraries[OnGpu], fast_keys[OnGpu] = torch_library(), fast_key
    monkeypatch.setattr(torch, "empty", empty_anywhere)
    monkeypatch.setattr(getattr(torch, kind), "is_initialized", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.0" if machine.vendor == "amd" else None)
    monkeypatch.setattr(torch._C, f"_{kind}_getCurrentRawStream", current.__getitem__, raising=False)
    monkeypatch.setattr(torch._C, f"_{kind}_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(
        guards, f"_empty_strided_{kind}", lambda *form: place(guards._empty_strided_cpu(*form), 0)
    )
    monkeypatch.setattr(torch.xpu, "device_count", lambda: len(current) * (kind == "xpu"))
    monkeypatch.setattr(torch.xpu, "init", lambda: None)
    maker = "get_stream_from_external" if kind == "xpu" else "ExternalStream"
    monkeypatch.setattr(getattr(torch, kind), maker, lambda handle, device: (handle, device))
    monkeypatch.setattr(getattr(torch, kind), "stream", use_stream)
    return lambda tensor, ordinal=0: place(tensor.clone(), ordinal)


class Foreign:
    """An array of another library, known only through DLPack. NumPy makes its capsules."""

    codes = {ml_dtypes.bfloat16: 4, ml_dtypes.float8_e4m3fn: 10}  # noqa: RUF012

    def __init__(self, machine, array, ordinal=0):
        self.machine, self.array, self.streams = machine, array, []
        self.device = {"nvidia": 2, "amd": 10}[machine.vendor], ordinal
        base = array if array.base is None else array.base
        machine.map(base.ctypes.data, base.nbytes, base)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        code = self.codes.get(self.array.dtype.type)
        array = self.array.view(f"u{self.array.itemsize}") if code else self.array
        capsule = array.__dlpack__(max_version=max_version)
        tensor, _ = dlpack._open(capsule, "it")
        tensor.device[:], tensor.code = self.device, code or tensor.code
        return capsule

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=self.from_dlpack)

    def from_dlpack(self, source, **options):
        place = dlpack.gpu_of(source, "it")
        memory = dlpack.borrow(source, "it", place, **options)
        result = object.__new__(Foreign)
        vars(result).update(vars(self), array=dlpack.as_unsigned(memory).view(numpy_dtype(memory.dtype)))
        return result

    def get(self):
        self.machine.drain(self.device[1])
        return np.array(self.array)
