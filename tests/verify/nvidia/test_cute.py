"""The tables that test_tensor_cores.py holds the emulator to are CuTe's layouts."""

import ast
import importlib.util
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tiers import slow
from verify.nvidia import isa_layouts
from verify.nvidia.support import installed


@slow
def test_every_table_is_cutes(tmp_path):
    if not (cutlass := importlib.util.find_spec("cutlass_library")) or not shutil.which("g++"):
        pytest.skip("CuTe needs g++ and the nvidia-cutlass wheel")
    folders = [Path(cutlass.origin).parent / "source/include", installed("nvidia-cuda-runtime", "include")]
    folders += [installed("nvidia-cuda-cccl", folder) for folder in ("include", "include/cccl")]
    source, program = Path(__file__).with_name("cute_layouts.cpp"), tmp_path / "layouts"
    subprocess.run(
        ["g++", "-std=c++17", "-w", *(f"-I{each}" for each in folders), source, "-o", program], check=True
    )
    lines = [line for line in subprocess.check_output([program], text=True).splitlines() if "):" in line]
    assert len(lines) == 76
    for line in lines:
        text, numbers = line.split(":")
        call = ast.parse(text, mode="eval").body
        options = {each.arg: each.value.value for each in call.keywords}
        table = getattr(isa_layouts, call.func.id)(*(each.value for each in call.args), **options)
        assert np.ravel(table).tolist() == list(map(int, numbers.split())), text
