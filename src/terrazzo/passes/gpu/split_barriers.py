"""No barrier may stand between the halves of another, and tile operations bring barriers of their own."""

from collections.abc import Collection

from terrazzo.ir.nodes import Function, Op


def barriers_of(function: Function) -> list[Op]:
    return [op for op in function.body.walk() if op.name == "barrier"]


def join_interrupted_barriers(function: Function, written: Collection[Op]) -> None:
    """If one that the author has not `written` does, whole barriers stand in for all the second halves."""
    barriers, is_open, is_interrupted = barriers_of(function), False, False
    for op in barriers:
        is_interrupted |= is_open and op not in written
        is_open = {"arrive": True, "wait": False}.get(op.attrs["phase"], is_open)
    if not is_interrupted:
        return
    arrivals = {op for op in barriers if op.attrs["phase"] == "arrive"}
    for block in [function.body, *(block for op in function.body.walk() for block in op.blocks)]:
        block.ops = [op for op in block.ops if op not in arrivals]
    for op in barriers:
        op.attrs["phase"] = "both"
