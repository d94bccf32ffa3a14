"""Makes a kernel that never asks which thread it is behave as on a CPU: as one program for each workgroup.

Its accesses to global memory happen in order, and its atomics and prints happen once. All its threads take
the same paths, so a barrier is safe anywhere in it. Shared memory stays the author's to order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import cache, partial
from typing import NamedTuple

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import INDEX
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import barrier, thread_id
from terrazzo.passes.gpu.known_values import KnownValues
from terrazzo.passes.gpu.loop_motion import LoopMotion
from terrazzo.passes.gpu.positions import Position
from terrazzo.passes.rewriting import Rewriter

_ABOUT_THREADS = {"thread_id", "wave_id", "shuffle", "wave_shuffle", "copy"}
_READS = {"load", "load_part", "gather", "load_tile"}
_WRITES = {"store", "store_part", "scatter", "store_tile"}
_MAX_COMPARED_DEPTH = 12


def keep_sequence(function: Function, target: Target) -> None:
    ops = list(function.body.walk())
    if any(op.name in _ABOUT_THREADS for op in ops):
        return
    hazards = _Hazards(function, ops)
    hazards.scan(function.body, frozenset())
    rewriter, used = Rewriter(function, target), {var for op in ops for var in op.operands}

    def handle(op: Op) -> None:
        operands = [Value(var) for var in op.operands]
        if op.name == "atomic":
            barrier()
            type = op.result.type
            old = branch(
                thread_id() == 0, lambda: emit("atomic", operands, type, **op.attrs), lambda: operands[1]
            )
            barrier()
            if op.result in used:
                rewriter.replace(op, emit("shuffle", (old, coerce(0, INDEX)), type))
        elif op.name == "print" and not any(var.type.is_tile for var in op.operands):
            branch(thread_id() == 0, lambda: perform("print", *operands, **op.attrs))
        else:
            if op in hazards.need_barriers:
                barrier()
            rewriter.keep(op, handle)

    rewriter.rewrite(function.body, handle)


def _tile_of(access: Op) -> Var | None:
    if not access.name.endswith("_tile"):
        return None
    return access.result if access.results else access.operands[1]


class _Earlier(NamedTuple):
    """An access that may have happened since the last barrier, and a loop that has repeated since."""

    access: Op
    loop: Op | None = None


class _Hazards:
    def __init__(self, function: Function, ops: list[Op]) -> None:
        self.definitions = {op.result: op for op in ops if op.results and not op.blocks}
        self.need_barriers: set[Op] = set()
        self.arriving: defaultdict[tuple[Op, str], frozenset[_Earlier]] = defaultdict(frozenset)
        self.joined = {var for op in ops if op.blocks for var in (*op.results, *op.receivers)}
        self.formula = cache(self._formula)
        self.motion = cache(partial(LoopMotion, known=KnownValues(function)))

    def _formula(self, var: Var, depth: int = _MAX_COMPARED_DEPTH) -> Hashable:
        """Equal for values that are computed alike."""
        op = self.definitions.get(var)
        if op is None or not depth or op.name in _READS or SPECS[op.name].has_effects:
            return var
        return op.name, var.type, repr(op.attrs), *(self.formula(each, depth - 1) for each in op.operands)

    def tensor(self, access: Op) -> Var | None:
        """The argument that it reaches, or None if that depends on the path."""
        pointer = access.operands[0]
        while pointer in self.definitions:
            pointer = self.definitions[pointer].operands[0]
        return None if pointer in self.joined else pointer

    def conflict(self, earlier: Op, loop: Op | None, later: Op) -> bool:
        if earlier.name in _READS and later.name in _READS:
            return False
        first, second = _tile_of(earlier), _tile_of(later)
        tensors = self.tensor(earlier), self.tensor(later)
        is_one_tensor = tensors[0] is tensors[1] or None in tensors
        if first is None and second is None:
            # Each thread does the whole access, so the last store of all is the last of some thread.
            may_be_in_place = earlier.name in _READS and earlier.operands[0].type == later.operands[0].type
            return earlier is not later and (is_one_tensor or may_be_in_place)
        if first is None or second is None:
            return is_one_tensor
        threads = [Position.of(tile.type.layout).threads for tile in (first, second)]
        is_alike = first.type.shape == second.type.shape and threads[0] == threads[1]
        stays_in_its_thread = is_alike and (all(threads[0]) or earlier.name == later.name)
        if is_one_tensor:
            places = [
                [self.formula(var) for var in (op.operands[0], *op.operands[2:])] for op in (earlier, later)
            ]
            may_repeat_elements = any(index.type.is_tile for index in later.operands[2:-1:3])
            if may_repeat_elements or not stays_in_its_thread or places[0] != places[1]:
                return True
            return loop is not None and not self.motion(loop).moves_by_whole_tiles(later, second.type.shape)
        # An output may be given the memory of an input, to work in place.
        return earlier.name in _READS and first.type.dtype is second.type.dtype and not stays_in_its_thread

    def scan(self, block: Block, pending: frozenset[_Earlier]) -> None:
        for op in block.ops:
            if op.name in _READS | _WRITES and op.operands[0].type.space == "global":
                if op in self.need_barriers or any(self.conflict(*earlier, op) for earlier in pending):
                    self.need_barriers.add(op)
                    pending = frozenset()
                pending |= {_Earlier(op)}
            elif op.name == "atomic" or (
                op.name == "barrier" and (op.attrs["phase"], op.attrs["memory"]) == ("both", "all")
            ):
                pending = frozenset()
            elif op.target is not None:
                if op.name == "repeat":
                    pending |= {_Earlier(each.access, op.target) for each in pending}
                self.arriving[op.target, op.name] |= pending
            elif op.blocks:
                entering = None
                while entering != (entering := pending | self.arriving[op, "repeat"]):
                    for inner in op.blocks:
                        self.scan(inner, entering)
                pending = self.arriving[op, "leave"]
