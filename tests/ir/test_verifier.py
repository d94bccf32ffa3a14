"""A small valid function, its text, and each way of breaking it."""

from types import SimpleNamespace

import pytest

from terrazzo.formats.dtypes import int64
from terrazzo.ir.effects import written_parameters
from terrazzo.ir.nodes import Block, Function, Location, Op, Var
from terrazzo.ir.printer import print_function
from terrazzo.ir.types import BOOL, INDEX, pointer_type, tile_type
from terrazzo.ir.verifier import InvalidIRError, verify


@pytest.fixture
def ir():
    """Doubles n until it reaches a limit, and stores it."""
    source, out, n = Var(pointer_type(int64)), Var(pointer_type(int64)), Var(INDEX)
    limit, carried, below, twice, result = Var(INDEX), Var(INDEX), Var(BOOL), Var(INDEX), Var(INDEX)
    loop = Op("loop", [n], [result])
    add, repeat = Op("add", [carried, carried], [twice]), Op("repeat", [twice], target=loop)
    leave = Op("leave", [carried], target=loop)
    branch = Op("if", [below], [], {"diverges": True}, [Block([], [add, repeat]), Block([], [leave])])
    loop.blocks = [Block([carried], [Op("lt", [carried, limit], [below]), branch])]
    store = Op("store", [out, result], location=Location("/folder/grow.py", 7, "out[0] = n"))
    body = Block([source, out, n], [Op("load", [source], [limit]), loop, store, Op("return")])
    return SimpleNamespace(function=Function("grow", "kernel", body), **locals())


def test_printer(ir):
    verify(ir.function, tiles_allowed=False)
    assert print_function(ir.function).splitlines() == [
        "kernel @grow.0(%0: global<int64>, %1: global<int64>, %2: int64):",
        "  %3: int64 = load %0",
        "  %4: int64 = loop ^0 %2 as (%5: int64):",
        "    %6: bool = lt %5, %3",
        "    if ^1 %6 diverges=True:",
        "      %7: int64 = add %5, %5",
        "      repeat ^0 %7",
        "    else:",
        "      leave ^0 %5",
        "  store %1, %4  # grow.py:7",
        "  return",
    ]


def test_only_stored_through_parameters_count_as_written(ir):
    assert written_parameters(ir.function) == [1]


BREAKAGES = {
    "no terminator": lambda ir: ir.body.ops.pop(),
    "not the last": lambda ir: ir.body.ops.insert(0, Op("return")),
    "outside its definition": lambda ir: setattr(ir.store, "operands", [ir.out, ir.twice]),
    "defines a value again": lambda ir: ir.body.ops.insert(1, Op("load", [ir.source], [ir.limit])),
    "load at None defines a value again": lambda ir: ir.body.ops.insert(0, Op("load", [ir.source], [ir.n])),
    "add at None is ill-formed": lambda ir: setattr(ir.add, "operands", [ir.carried, ir.below]),
    "if at None is ill-formed": lambda ir: ir.branch.blocks.pop(),
    "wrong types": lambda ir: setattr(ir.leave, "operands", [ir.below]),
    "does not enclose": lambda ir: setattr(ir.leave, "target", ir.store),
    "cannot jump to this if": lambda ir: setattr(ir.repeat, "target", ir.branch),
    "never left": lambda ir: setattr(ir.leave, "name", "repeat"),
    "not an operation of a kernel": lambda ir: ir.body.ops.insert(0, Op("num_workers", [], [Var(INDEX)])),
    "still has a tile": lambda ir: ir.body.ops.insert(0, Op("iota", [], [Var(tile_type(int64, (4,)))])),
}


@pytest.mark.parametrize("reason", BREAKAGES)
def test_broken_ir_is_rejected(ir, reason):
    BREAKAGES[reason](ir)
    with pytest.raises(InvalidIRError, match=reason):
        verify(ir.function, tiles_allowed=False)
