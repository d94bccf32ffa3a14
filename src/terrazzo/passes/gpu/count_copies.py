"""Turns waits for groups of copies into the instruction counts that AMD's counters need."""

from collections import Counter

from terrazzo.ir.nodes import Block, Function, Op


def count_copies(function: Function) -> None:
    """Gives each wait its `counts`: for each counter, how many copies may stay in flight.

    A count that is too low only waits longer. So each group counts as the smallest that the kernel commits,
    and of that only the copies that are sure to run. A thread also waits for its copies before it ends.
    """
    ops = list(function.body.walk())
    atoms = [op.attrs["atom"] for op in ops if op.name == "copy" and op.attrs["atom"].is_asynchronous]
    blocks = [function.body, *(block for op in ops for block in op.blocks)]
    groups = [group for block in blocks for group in _groups(block)]
    least = {
        atom.counter: min((group[atom.counter] for group in groups), default=0)
        for atom in atoms
        if atom.counter
    }
    for block in blocks:
        if atoms and block.ops[-1].name == "return":
            where = block.ops[-1].location
            block.ops[-1:-1] = [
                Op("commit_copies", location=where),
                Op("await_copies", [], [], {"pending": 0}, [], where),
            ]
    for op in function.body.walk():
        if op.name == "await_copies":
            op.attrs["counts"] = {counter: count * op.attrs["pending"] for counter, count in least.items()}


def _groups(block: Block) -> list[Counter[str]]:
    groups, group = [], Counter[str]()
    for op in block.ops:
        if op.name == "copy" and op.attrs["atom"].always_counts:
            group[op.attrs["atom"].counter] += 1
        elif any(inner.name == "commit_copies" for inner in Block(ops=[op]).walk()):
            groups += [group] if op.name == "commit_copies" else []
            group = Counter()
    return groups
