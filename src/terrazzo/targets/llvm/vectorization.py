"""Which loops LLVM's loop vectoriser must skip.

To decide whether a value is the same in every iteration, it follows each path through the operands and
remembers nothing. A chain in which each step uses the last one twice therefore takes exponential time,
unless it starts from a value that varies: the search ends at the first of those.
"""

from collections import defaultdict
from collections.abc import Iterable

from terrazzo.ir.nodes import Block, Var

_MAX_PATHS = 1 << 18  # some tens of milliseconds
SKIP_VECTORIZER = '!100 = distinct !{!100, !{!"llvm.loop.isvectorized", i32 1}}'


def has_too_many_paths(body: Block, carried: Iterable[Var]) -> bool:
    """Whether too many paths lead to a value in a loop that depends on nothing that the loop carries."""
    paths: defaultdict[Var, int] = defaultdict(lambda: 1)
    varying = set(carried)
    in_scratch = 0  # LLVM may forward what is stored in shared or private memory to a load
    for op in body.walk():
        if op.results and not op.blocks and not varying.isdisjoint(op.operands):
            varying.update(op.results)
            continue
        count = sum(paths[var] for var in op.operands)
        if op.operands and op.operands[0].type.space in ("shared", "private"):
            if op.name == "store":
                in_scratch = max(in_scratch, count)
            elif op.name == "load":
                count += in_scratch
        if count > _MAX_PATHS:
            return True
        # The results of an `if` start with the paths of its condition, and gain those of each arm.
        paths.update(dict.fromkeys(op.results, max(count, 1)))
        for receiver, var in zip(op.receivers, op.operands, strict=True) if op.name == "leave" else ():
            paths[receiver] += paths[var]
            if var in varying:
                varying.add(receiver)
    return False
