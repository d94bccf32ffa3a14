"""Times the host's side of a launch, on a mock CUDA driver whose calls do nothing. A real one adds its own.

Run it as `PYTHONPATH=tests python -m runtime.mock_gpus.launch_cost [GPUS]`. PyTorch then sees so many GPUs.
"""

import ctypes
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from runtime.gpu_checks import add
from runtime.mock_gpus.machine import Machine, build_driver

import terrazzo as tz

CALLS, ROUNDS = 200, 200


def pose_as_cuda(gpus=1):
    """Make every tensor say that it is on a GPU. A subclass would be slower than PyTorch's own tensors."""
    empty = torch.empty
    torch.empty = lambda *shape, device=None, **options: empty(*shape, **options)
    torch.Tensor.is_cpu, torch.Tensor.is_cuda, torch.Tensor.get_device = False, True, lambda _: 0
    torch.cuda.is_initialized, torch._C._cuda_getCurrentRawStream = lambda: True, [1].__getitem__
    torch._C._cuda_getDevice, torch.cuda.device_count = int, lambda: gpus
    torch._C._dynamo.guards._empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cpu


def main():
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine("nvidia", ["sm_89"], build_driver("nvidia", Path(folder)))
    pose_as_cuda(*map(int, sys.argv[1:]))
    a, b, out = torch.zeros(3, 1024)
    w = tz.QuantizedTensor(
        torch.empty(4096, 4096, dtype=torch.float8_e4m3fn), torch.ones(32, 32), "fp8-block128"
    )
    one, many = (torch.empty(tokens, 4096, dtype=torch.bfloat16) for tokens in (1, 512))
    calls = {
        "a kernel of three tensors": lambda: add[4](a, b, out),
        "linear, 512 tokens": lambda: tz.ops.linear(many, w),
        "linear, 1 token: two launches and a workspace": lambda: tz.ops.linear(one, w),
    }
    for call in calls.values():
        call()  # loads its kernels
    ctypes.c_int.in_dll(machine.library, "is_idle").value = 1
    for name, call in calls.items():
        print(f"{name}: {min(timeit.repeat(call, number=CALLS, repeat=ROUNDS)) / CALLS * 1e6:.1f} us")


if __name__ == "__main__":
    main()
