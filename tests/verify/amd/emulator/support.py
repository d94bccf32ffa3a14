"""Small kernels for the emulator's tests, from assembly or LLVM IR."""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from amd_assembly import WAVE_SIZES, ZIG, assemble

import terrazzo as tz
from terrazzo.targets.llvm import codegen

_GFX11_SPELLINGS = (
    ("BARRIER", "s_barrier"),
    (r"s_wait_loadcnt (\d+)", r"s_waitcnt vmcnt(\1)"),
    (r"s_wait_(?:ds|km)cnt (\d+)", r"s_waitcnt lgkmcnt(\1)"),
    (r"s_(add|sub)_co_", r"s_\1_"),
)
_GFX9_SPELLINGS = (
    *_GFX11_SPELLINGS,
    ("ds_load", "ds_read"),
    ("ds_store", "ds_write"),
    ("_nc_u32", "_u32"),
    *(
        (rf"(load|store)_b{bits}", rf"\1_{name}")
        for bits, name in ((32, "dword"), (64, "dwordx2"), (128, "dwordx4"))
    ),
)


def compile_llvm(text, chip, true16=False):
    features = () if WAVE_SIZES[chip] == 64 else ("real-true16" if true16 else "-real-true16",)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.o").write_bytes(
            codegen.generate(text, codegen.Machine("amdgcn-amd-amdhsa", chip, features))
        )
        subprocess.run([ZIG, "ld.lld", "-shared", "k.o", "-o", "k.co"], cwd=folder, check=True)
        return Path(folder, "k.co").read_bytes()


def spelled(text, chip):
    """gfx12's spelling, which the tests use, as the chip's."""
    if chip.startswith("gfx12"):
        return text.replace("BARRIER", "s_barrier_signal -1\ns_barrier_wait -1")
    for newer, older in _GFX11_SPELLINGS if chip.startswith("gfx11") else _GFX9_SPELLINGS:
        text = re.sub(newer, older, text)
    return text


def wait_for_all(chip):
    return spelled("s_wait_loadcnt 0\ns_wait_dscnt 0\ns_wait_kmcnt 0", chip)


def kernel(body, chip, pointers=1, **options):
    """The body starts with pointers in s[8:9], s[10:11] and so on, and 4 times the thread's id in v1."""
    loads = [f"s_load_b64 s[{8 + 2 * at}:{9 + 2 * at}], s[0:1], {8 * at}" for at in range(pointers)]
    text = "\n".join([*loads, "s_wait_kmcnt 0", "v_lshlrev_b32 v1, 2, v0", body])
    return assemble(spelled(text, chip), chip, arguments="* " * pointers, **options)


def run(body, chip, *tensors, waves=1, grid=1, launch=None, **options):
    binary = kernel(body, chip, len(tensors), **options)
    return tz.verify.run_code_object(
        binary, "kernel", grid, waves * WAVE_SIZES[chip], tensors, **(launch or {})
    )


def fault(*arguments, **options):
    with pytest.raises(tz.verify.EmulationError) as raised:
        run(*arguments, **options)
    return raised.value


def words(values):
    values = np.asarray(values)
    return values.view(np.uint32) if values.dtype.itemsize == 4 else values.astype(np.uint32)


def compute(body, chip, sources, results=1, tensors=(), **options):
    """Rows of `sources`, a word for each lane, are in v10 and up. Gives the rows from v80 up.

    Those start as 7. Further tensors are at s[12:13] and up.
    """
    lanes = WAVE_SIZES[chip]
    sources, out = np.array([words(row) for row in sources]), np.zeros((results, lanes), np.uint32)
    lines = [f"v_mov_b32 v{80 + at}, 7" for at in range(results)]
    for at in range(len(sources)):
        lines += [f"v_add_nc_u32 v2, {4 * lanes * at}, v1", f"global_load_b32 v{10 + at}, v2, s[8:9]"]
    lines += [wait_for_all(chip), body, wait_for_all(chip)]
    lines += ["s_mov_b64 exec, -1" if lanes == 64 else "s_mov_b32 exec_lo, -1"]
    for at in range(results):
        lines += [f"v_add_nc_u32 v2, {4 * lanes * at}, v1", f"global_store_b32 v2, v{80 + at}, s[10:11]"]
    run("\n".join(lines), chip, sources, out, *tensors, **options)
    return out
