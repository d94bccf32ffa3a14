import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiers import slow


@slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="bundles for GPUs have x86-64 hosts")
@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="this PyTorch loads a real driver")
def test_the_launcher_against_mock_drivers():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("gpu_checks.py")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
