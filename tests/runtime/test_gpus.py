"""The CUDA and HIP paths, against mock drivers that are built from the vendors' own headers."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="this PyTorch loads a real driver")
def test_against_mock_drivers():
    if not all(map(find_spec, ("triton", "ziglang", "nvidia"))):
        pytest.skip("needs the gpu and cuda extras, and Triton for HIP's headers")
    checks = Path(__file__).with_name("mock_gpus") / "checks.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(checks)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and not result.stderr, result.stdout + result.stderr
