"""Grids that are functions of a launch's arguments."""

from functools import partial

import numpy as np
import pytest

import terrazzo as tz


@tz.kernel
def count(out: tz.Tensor, n: int, block: tz.Const[int] = 4):
    out[0] = tz.num_programs(0)


def blocks(args, extra=0):
    return tz.cdiv(args["n"], args["block"]) + extra


@pytest.mark.parametrize(
    "grid",
    [
        lambda meta: (tz.cdiv(meta["n"], meta["block"]),),
        lambda n, block: tz.cdiv(n, block),
        lambda **named: blocks(named),
        lambda n: n - 7,
        blocks,
        partial(blocks, extra=0),
    ],
)
@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_grid_gets_a_dict_or_what_it_names(grid, is_tuned, monkeypatch):
    monkeypatch.setenv("TERRAZZO_AUTOTUNE", "off")
    kernel = tz.autotune({"block": [4, 2]})(count) if is_tuned else count
    kernel[grid](out := np.zeros(1, np.int64), n=10)
    assert out[0] == 3


def test_in_a_program_a_grid_is_a_traced_function():
    traced = tz.function(blocks)

    @tz.program
    def launch(out: tz.Tensor, n: int, is_traced: tz.Const[bool]):
        count[traced if is_traced else blocks](out, 2 * n)

    launch(out := np.zeros(1, np.int64), 9, True)
    assert out[0] == 5
    with pytest.raises(tz.CompileError, match=r"should be a @tz\.function"):
        launch(out, 9, False)


def test_bad_grid_functions():
    with pytest.raises(TypeError, match="grid takes blok; it should take some of out, n, block"):
        count[lambda n, blok: 1](np.zeros(1), 1)
    with pytest.raises(TypeError, match=r"grid\[0\] is 2.5; it should be an int"):
        count[lambda args: args["n"] / args["block"]](np.zeros(1), 10)
