"""Misuse of roles, rings and tensor maps is refused at its line."""

import runpy

import numpy as np
import pytest

import terrazzo as tz

SOURCE = """
import terrazzo as tz

@tz.function
def idle(*arguments):
    pass

@tz.function
def run(function, *arguments):
    function(*arguments)

@tz.function
def use(x, tile):
    x[0, tz.span(0, 8)] = tile

@tz.kernel
def kernel(x):
    tz.set_workgroup({threads}, cluster=(2,))
    {line}
"""
STORE = ".store((0, 0), tz.zeros((8, 8)))"
MISTAKES = [
    ("x[0, tz.span(0, 8)] = 1.0", "only inside the roles"),
    ("tz.Pipeline(tz.Feed(x, (8, 8)))", "only inside the roles"),
    ("tz.Role(idle, threads=96)", "power of two"),
    ("tz.Role(print, threads=32)", "runs a @tz.function"),
    ("tz.Role(idle, threads=32, registers=100)", "multiple of 8"),
    ("tz.run_roles(tz.Role(idle, threads=32), *[tz.Role(idle, threads=128)] * 3)", "take 512 threads"),
    ("tz.run_roles(tz.Role(idle, threads=256, registers=232))", "add up to 632; the most is 504"),
    ("tz.run_roles(tz.Role(idle, threads=32, registers=40), tz.Role(idle, threads=32))", "same registers"),
    ("tz.run_roles(tz.Role(idle, threads=32)); x[0, 0] = 1.0", "last thing"),
    ("for _ in range(x.shape[0]): tz.run_roles(tz.Role(idle, threads=32))", "last thing"),
    ("tz.run_roles(tz.Role(run, tz.Ring, threads=32))", "before tz.run_roles"),
    ("tz.run_roles(tz.Role(run, tz.barrier, 'cluster', threads=32))", "whole cluster"),
    ("tz.run_roles(tz.Role(run, tz.run_roles, threads=32))", "cannot be split"),
    ("for _ in range(x.shape[0]): tz.mbarriers(2)", "out of the loop"),
    ("tz.mbarriers(128); tz.mbarriers(1)", "can have 128 mbarriers"),
    ("tz.mbarriers(2).arrive()", "one mbarrier"),
    ("b = tz.mbarriers(2); b[0].arrive(); b[1].arrive('cluster')", "cannot be counted"),
    ("tz.Ring(x)", "a ring holds"),
    ("tz.Ring(((8,), tz.int8)).put()", "1 entries, and is given 0"),
    ("tz.Ring(tz.TensorMap(x.T, (8, 8)))", "last stride of 1"),
    ("tz.Ring(tz.TensorMap(x, (8, 3)))", "multiple of 16 bytes"),
    ("tz.Ring(tz.TensorMap(x, (8, 8), multicast=0)).put((0, 0))", "multiple of 16"),
    ("tz.Ring(tz.TensorMap(x, (8, 8))).put(0)", "1 indices; the source has 2"),
    ("tz.Ring(tz.TensorMap(x[tz.program_id(0) :], (8, 8))).put((0, 0))", "only on the kernel's arguments"),
    ("tz.TensorMap(x, (8, 8)).store((0, 0), tz.shared((8, 8), x.dtype))", "tz.swizzled_shared"),
]


def compile_line(folder, line, chip="sm_90", threads=384):
    (path := folder / "mistake.py").write_text(SOURCE.format(line=line, threads=threads))
    runpy.run_path(str(path))["kernel"].report(chip)(np.zeros((8, 8), np.float32))


@pytest.mark.parametrize(("line", "problem"), MISTAKES)
def test_a_mistake_is_refused_at_its_line(tmp_path, line, problem):
    with pytest.raises(tz.CompileError, match=problem) as caught:
        compile_line(tmp_path, line)
    assert line in str(caught.value)


def test_a_role_takes_no_tile(tmp_path):
    with pytest.raises(tz.CompileError, match="cannot take a tile"):
        compile_line(tmp_path, "tz.run_roles(tz.Role(use, x, x[1, tz.span(0, 8)], threads=32))", threads=64)


@pytest.mark.parametrize(
    "line", ["tz.Ring()", "tz.mbarriers(1)", "tz.run_roles()", f"tz.TensorMap(x, (8, 8)){STORE}"]
)
def test_a_chip_without_tma_refuses_by_name(tmp_path, line):
    with pytest.raises(tz.CompileError, match="needs a chip with TMA, such as sm_90, and gfx1250 has none"):
        compile_line(tmp_path, line, "gfx1250", 64)
