"""Grids, clusters, arguments and their refusals."""

import subprocess
import sys

import numpy as np
import pytest
from amd_assembly import CHIPS, assemble, kernel_text, link, metadata_text
from verify.amd.emulator.support import compile_llvm, kernel, run

import terrazzo as tz
from terrazzo.verify import run_code_object

AXES = "xyz"


def ids_kernel(*extra_lines):
    """Each thread appends its ids, the sizes in the dispatch packet, and the first hidden argument."""
    lines = [
        f"%{kind}{axis} = call i32 @llvm.amdgcn.{kind}.id.{axis}()"
        for kind in ("workgroup", "workitem")
        for axis in AXES
    ]
    lines += [
        *extra_lines,
        "%packet = call ptr addrspace(4) @llvm.amdgcn.dispatch.ptr()",
        "%at = getelementptr i8, ptr addrspace(4) %packet, i32 16",
        "%height = load i32, ptr addrspace(4) %at",
        "%hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()",
        "%across = load i32, ptr addrspace(4) %hidden",
        '%row = atomicrmw add ptr addrspace(1) %count, i32 1 syncscope("agent") monotonic',
    ]
    names = [f"{kind}{axis}" for kind in ("workgroup", "workitem") for axis in AXES] + ["height", "across"]
    for column, name in enumerate(names):
        lines.append(f"%to{name} = getelementptr [8 x i32], ptr addrspace(1) %out, i32 %row, i32 {column}")
        lines.append(f"store i32 %{name}, ptr addrspace(1) %to{name}")
    header = "define amdgpu_kernel void @kernel(ptr addrspace(1) inreg %out, ptr addrspace(1) inreg %count) {"
    return "\n".join([header, *lines, "ret void\n}"])


@pytest.mark.parametrize(("chip", "cluster"), [*((chip, None) for chip in CHIPS), ("gfx1250", (2, 3, 1))])
def test_every_thread_runs_once_with_its_ids(chip, cluster):
    grid, block = (4, 3, 2), (5, 3, 7)
    out, count = np.zeros((np.prod(grid + block), 8), np.int32), np.zeros(1, np.int32)
    binary = compile_llvm(ids_kernel(*["call void @llvm.amdgcn.s.cluster.barrier()"] * bool(cluster)), chip)
    run_code_object(binary, "kernel", grid, block, [out, count], cluster=cluster)
    assert sorted(map(tuple, out.tolist())) == [(*ids, 9, 4) for ids in np.ndindex(grid + block)]


def test_a_cluster_barrier_holds_workgroups_until_all_have_come():
    body = """
        v_mov_b32 v2, 1
        global_atomic_add_u32 v1, v2, s[8:9]
        s_barrier_signal -3
        s_barrier_wait -3
        global_load_b32 v2, v1, s[8:9]
        s_wait_loadcnt 0
        global_atomic_add_u32 v1, v2, s[10:11]
    """
    count, seen = np.zeros((2, 32), np.int32)
    run(body, "gfx1250", count, seen, grid=8, launch={"cluster": 4})
    assert (seen == 4 * 4 + 4 * 8).all()


def test_workgroups_may_poll_for_later_ones():
    body = """
        s_mov_b64 exec, 1
        v_mov_b32 v2, 1
        global_atomic_add v1, v2, s[8:9]
        again:
        s_load_dword s20, s[8:9], 0 glc
        s_waitcnt lgkmcnt(0)
        s_nop 0
        s_nop 0
        s_cmp_lt_u32 s20, 40
        s_cbranch_scc1 again
    """
    count = np.zeros(1, np.int32)
    run(body, "gfx942", count, grid=40)
    assert count == 40


def echo(arguments):
    """Copies 64 bytes of its arguments to the first."""
    return assemble(ECHO, "gfx942", arguments=arguments, directives={"kernarg_size": 64})


ECHO = """
    s_load_dwordx2 s[8:9], s[0:1], 0
    v_lshlrev_b32 v1, 2, v0
    global_load_dword v2, v1, s[0:1]
    s_waitcnt 0
    global_store_dword v1, v2, s[8:9]
"""
VALUES = [np.int8(-2), np.float32(1.5), None, np.int16(3), np.int64(4)]
PACKED = [0xFE, 0x3FC00000, 0, 0, 3, 0, 4, 0]


@pytest.mark.parametrize("arguments", ["* 1 4 * 2 8", "* 1 4 * 16", None])
def test_arguments_go_where_the_metadata_or_c_puts_them(arguments, tmp_path):
    path, out = tmp_path / "echo.co", np.zeros(16, np.uint32)
    path.write_bytes(echo(arguments) if arguments else link(kernel_text(ECHO, "gfx942"), "gfx942"))
    assert run_code_object(path, "kernel", 1, 16, [out, *VALUES]) == ("gfx942", "kernel", 7)
    assert out[2:10].tolist() == PACKED and out[:2].view(np.uint64) == out.ctypes.data


def test_padding_may_be_given_or_left_out():
    metadata = metadata_text("gfx942", "kernel", "* 8 4").replace("{.offset: 8,", "{.name: pad, .offset: 8,")
    binary = link(kernel_text(ECHO, "gfx942") + metadata, "gfx942")
    for rest in ([np.int32(5)], [None, np.int32(5)], [np.int32(0), np.int32(0), np.int32(5)]):
        out = np.ones(16, np.uint32)
        run_code_object(binary, None, 1, 16, [out, *rest])
        assert out[2:5].tolist() == [0, 0, 5]


def test_torch_tensors_and_views():
    torch = pytest.importorskip("torch")
    memory = torch.zeros(3, 64, dtype=torch.int32)
    store = kernel("global_store_b32 v1, v0, s[8:9]", "gfx942")
    run_code_object(store, "kernel", 1, 64, [memory[1].view(torch.float8_e8m0fnu)])
    assert memory.tolist() == [[0] * 64, list(range(64)), [0] * 64]
    with pytest.raises(tz.verify.EmulationError, match="lane 63"):
        run_code_object(store, "kernel", 1, 64, [memory[1, :63]])


OUT = np.zeros(16, np.uint32)
REFUSALS = [
    ({"kernel_name": "other"}, ValueError, "kernels are: kernel"),
    ({"path": b"\x7fELF"}, ValueError, "truncated|ELF"),
    ({"chip": "gfx950"}, ValueError, "no code object for it"),
    ({"grid": -1}, ValueError, "grid is -1"),
    ({"grid": 1.0}, TypeError, "grid is 1.0"),
    ({"grid": (1, 1, 1, 1)}, ValueError, "1 to 3 sizes"),
    ({"grid": (1 << 20, 1 << 20)}, ValueError, "workgroups; .* the limit is"),
    ({"block": 0}, ValueError, "block is 0"),
    ({"block": (64, 17)}, ValueError, "1088 threads"),
    ({"cluster": 2}, ValueError, "cluster has 2 workgroups"),
    ({"dynamic_lds": 65537}, ValueError, "65537 bytes; .* 65536"),
    ({"max_instructions": 0}, ValueError, "max_instructions is 0"),
    ({"races": "no"}, TypeError, "races is 'no'"),
    ({"args": OUT}, TypeError, "list or a tuple"),
    ({"args": [OUT]}, ValueError, "1 values, but kernel takes 2"),
    ({"args": [OUT, np.int32(1), None]}, ValueError, "3 values, but kernel takes 2"),
    ({"args": [OUT, 1]}, TypeError, r"args\[1\] is the Python number 1"),
    ({"args": [OUT, np.int64(1)]}, TypeError, r"args\[1\] has 8 bytes, but kernel takes 4"),
    ({"args": [OUT, np.int16(1)]}, TypeError, r"args\[1\] has 2 bytes, but kernel takes 4"),
    ({"args": [np.int32(1), OUT]}, TypeError, "takes a tensor or None"),
    ({"args": ["text", np.int32(1)]}, TypeError, r"args\[0\] is a str"),
    ({"args": [np.array([None]), np.int32(1)]}, TypeError, "Python objects"),
]


@pytest.mark.parametrize(("change", "error", "message"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_refusals(change, error, message):
    call = {"path": echo("* 4"), "kernel_name": "kernel", "grid": 1, "block": 16, "args": [OUT, np.int32(1)]}
    with pytest.raises(error, match=message):
        run_code_object(**call | change)


def test_an_empty_grid_runs_nothing():
    assert run("s_trap 2", "gfx942", grid=(3, 0)).instructions == 0


def test_the_extra_is_loaded_on_use_and_named_if_absent():
    script = """
import sys, terrazzo as tz
assert not {"elftools", "msgpack"} & set(sys.modules)
sys.modules["msgpack"] = None
tz.emulate("gfx942")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'ImportError: msgpack is missing: run pip install ".[gpu]"' in result.stderr
