"""A mock H100 for the rest of this process, on which `gpu_check.py --mock` rehearses."""

import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from runtime.mock_gpus.machine import Machine, build_driver
from runtime.mock_gpus.tensors import install_torch

from terrazzo.bench.hardware.run import Rig


@cache
def mock_rig():
    """Terrazzo runs on the mock. The peers run on the CPU, where Triton's interpreter lacks bfloat16."""
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine("nvidia", ["sm_90"], build_driver("nvidia", Path(folder)))
    patch = pytest.MonkeyPatch()
    to_gpu = install_torch(patch, machine)
    patch.setattr(torch.Tensor, "cuda", to_gpu)
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
    return Rig("cpu", torch.float16, to_gpu, flush_bytes=64, rounds=1)
