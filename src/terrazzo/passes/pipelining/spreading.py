"""Spreads a pipeline's copies among the matrix instructions that follow them.

A compute unit takes 16 cycles to address one wave's 16-byte loads, and a wave that has to wait for that
issues nothing else. So a burst of copies after a barrier leaves the matrix units idle.
"""

from terrazzo.ir.nodes import Block, Function, Op, Var


def _ends_run(op: Op) -> bool:
    """Whether the copies have to start before this: it may wait for them, read them or change the source."""
    if op.name == "barrier":
        return bool(op.attrs["phase"] != "wait")
    space = op.operands[0].type.space if op.operands else None
    if space == "private":
        return op.name != "offset" and op.name != "store"
    is_write = space == "global" and op.name.startswith(("store", "scatter", "atomic"))
    return is_write or bool(op.blocks) or op.name == "await_copies"


def _spread(run: list[Op]) -> list[Op]:
    """Deal the copies out to the first half of the scheduling fences, which leaves them time to land."""
    copies, kept, owners = list[list[Op]](), list[Op](), dict[Var, list[Op]]()
    for op in run:
        if "may_wait" in op.attrs:
            copies.append([])
            owner: list[Op] | None = copies[-1]
        elif op.name == "commit_copies":
            owner = copies[-1]
        else:
            owner = next((owners[var] for var in op.operands if var in owners), None)
        (kept if owner is None else owner).append(op)
        owners |= {} if owner is None else dict.fromkeys(op.results, owner)
    fences = [at for at, op in enumerate(kept) if op.name == "hint" and op.attrs["hint"] == "fence"]
    if not fences or run.index(kept[fences[0]]) < run.index(copies[-1][-1]):
        return run
    for number, ops in reversed(list(enumerate(copies))):
        at = fences[number * len(fences) // (2 * len(copies))]
        kept[at:at] = ops
    return kept


def _spread_in(block: Block) -> None:
    ops, run = list[Op](), list[Op]()
    for op in block.ops:
        if run and (_ends_run(op) or op is block.ops[-1]):
            ops, run = ops + _spread(run), []
        (run if run or "may_wait" in op.attrs else ops).append(op)
    block.ops = ops


def spread_copies(function: Function) -> None:
    """Move the copies that are marked `may_wait`, each with the store of its result."""
    for block in [function.body, *(block for op in function.body.walk() for block in op.blocks)]:
        _spread_in(block)
