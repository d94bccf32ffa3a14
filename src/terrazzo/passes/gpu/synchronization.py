"""The GPU passes that order memory: implicit barriers, split barriers, and the counts of copy waits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from functools import cache, partial
from typing import NamedTuple

from terrazzo.ir.effects import ATOMICS
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import ACQUIRING, RELEASING, SPECS
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.values import Value, perform
from terrazzo.lang.ops.grid import barrier, thread_id
from terrazzo.passes.gpu.analysis import LOADS, KnownValues, LoopMotion
from terrazzo.passes.gpu.atomics import run_once
from terrazzo.passes.gpu.dataflow import Tensors
from terrazzo.passes.layout import LinearLayout
from terrazzo.passes.rewriting import AccessOperands, Rewriter

_ABOUT_THREADS = {"thread_id", "wave_id", "shuffle", "wave_shuffle", "copy"}
_STORES = {"store", "store_part", "scatter", "store_tile"}
_MAX_COMPARED_DEPTH = 12


def asks_for_threads(ops: Collection[Op]) -> bool:
    """Whether a kernel's operations tell its threads apart. A kernel whose operations do not is *plain*."""
    return any(op.name in _ABOUT_THREADS for op in ops)


class BarrierInserter(Rewriter):
    """Makes a kernel that never asks for its thread behave as on a CPU: as one program for each workgroup.

    Its global accesses then happen in order, and its atomics and prints happen once. All of its threads take
    the same paths, so a barrier is safe anywhere in it. Ordering shared memory is left to the author.
    """

    def run(self) -> None:
        ops = list(self.function.body.walk())
        if not asks_for_threads(ops):
            self.hazards = _Hazards(self.function, ops)
            super().run()

    def handle(self, op: Op) -> None:
        operands = [Value(var) for var in op.operands]
        if op in self.hazards.need_barriers:
            barrier()
        if op.name == "atomic":
            self.replace(op, run_once(op, is_read=op.result in self.hazards.used))
        elif op.name == "atomic_tile":
            if op.attrs["order"] in RELEASING:
                barrier()
            self.keep(op)
            if op.attrs["order"] in ACQUIRING:
                barrier()
        elif op.name in ("fail", "load"):
            op.attrs["by_all"] = True
            self.keep(op)
        elif op.name == "print" and not any(var.type.is_tile for var in op.operands):
            branch(thread_id() == 0, lambda: perform("print", *operands, **op.attrs))
        else:
            self.keep(op)


def _tile_of(access: Op) -> Var | None:
    return AccessOperands.of(access).tile if access.name.endswith("_tile") else None


class _Earlier(NamedTuple):
    """An access that may have happened since the last barrier, and a loop that has repeated since."""

    access: Op
    loop: Op | None = None


class _Hazards:
    """Finds `need_barriers`: the global accesses that may conflict with an earlier one in another thread."""

    def __init__(self, function: Function, ops: list[Op]) -> None:
        self.tensors = Tensors(ops)
        self.used = {var for op in ops for var in op.operands}
        self.need_barriers: set[Op] = set()
        self.arriving: defaultdict[tuple[Op, str], frozenset[_Earlier]] = defaultdict(frozenset)
        self.formula = cache(self._formula)
        self.known = KnownValues(function)
        self.motion = cache(partial(LoopMotion, known=self.known))
        self.scan(function.body, frozenset())

    def _formula(self, var: Var, depth: int = _MAX_COMPARED_DEPTH) -> Hashable:
        """Return a key that is equal for values that are computed alike."""
        op = self.tensors.definitions.get(var)
        if op is None or not depth or op.name in LOADS or SPECS[op.name].has_effects:
            return var
        return op.name, var.type, repr(op.attrs), *(self.formula(each, depth - 1) for each in op.operands)

    def _start(self, var: Var) -> tuple[Hashable, int]:
        """Split an index into a formula and a constant."""
        constants, op = self.known.constants, self.tensors.definitions.get(var)
        if op is not None and op.name == "add" and op.operands[1] in constants:
            return self.formula(op.operands[0]), constants[op.operands[1]]
        return (None, constants[var]) if var in constants else (self.formula(var), 0)

    def are_side_by_side(self, *accesses: Op) -> bool:
        """Whether two tiles of one view lie a constant distance apart along an axis, and share nothing."""
        first, second = map(AccessOperands.of, accesses)
        views = [
            [*map(self.formula, (op.operands[0], *each.strides, each.origin)), op.attrs["swizzle"]]
            for op, each in zip(accesses, (first, second), strict=True)
        ]
        for axis, starts in enumerate(
            zip(first.starts, second.starts, strict=True) if views[0] == views[1] else ()
        ):
            (base, low), (other, high) = map(self._start, starts)
            is_apart = not -second.tile.type.shape[axis] < high - low < first.tile.type.shape[axis]
            if base == other and is_apart:
                return True
        return False

    def commute(self, *accesses: Op) -> bool:
        """Whether these are atomics of one kind, whose order nothing can tell but by a float's rounding."""
        kinds = {(op.attrs.get("combine"), op.operands[0].type) for op in accesses}
        return len(kinds) == 1 and all(
            "exchange" not in op.attrs["combine"] and op.result not in self.used for op in accesses
        )

    def conflict(self, earlier: Op, loop: Op | None, later: Op) -> bool:
        if earlier.name in LOADS and later.name in LOADS:
            return False
        first, second = _tile_of(earlier), _tile_of(later)
        is_one_tensor = self.tensors.may_be_one(earlier, later)
        if "buffer" in earlier.attrs:  # a pipelined load is followed by a barrier before its tile is used
            return is_one_tensor
        if earlier.name in ATOMICS or later.name in ATOMICS:
            is_in_one_thread = earlier.name == later.name == "atomic"
            return is_one_tensor and not is_in_one_thread and not self.commute(earlier, later)
        if first is None and second is None:
            # Each thread does the whole access, so the last store of all is the last of some thread.
            may_be_in_place = earlier.name in LOADS and earlier.operands[0].type == later.operands[0].type
            return earlier is not later and (is_one_tensor or may_be_in_place)
        if first is None or second is None:
            return is_one_tensor
        threads = [LinearLayout.of(tile.type.layout).threads for tile in (first, second)]
        is_alike = first.type.shape == second.type.shape and threads[0] == threads[1]
        stays_in_its_thread = is_alike and (all(threads[0]) or earlier.name == later.name)
        if is_one_tensor:
            if loop is None and self.are_side_by_side(earlier, later):
                return False
            places = [
                [self.formula(var) for var in (op.operands[0], *op.operands[2:])] for op in (earlier, later)
            ]
            may_repeat_elements = any(index.type.is_tile for index in AccessOperands.of(later).starts)
            if may_repeat_elements or not stays_in_its_thread or places[0] != places[1]:
                return True
            return loop is not None and not self.motion(loop).moves_by_whole_tiles(later)
        # An output may be given the memory of an input, to work in place.
        return earlier.name in LOADS and first.type.dtype is second.type.dtype and not stays_in_its_thread

    def scan(self, block: Block, pending: frozenset[_Earlier]) -> None:
        for op in block.ops:
            order = op.attrs["order"] if op.name in ATOMICS else None
            if order in RELEASING:
                pending = frozenset()
            if op.name in LOADS | _STORES | ATOMICS and op.operands[0].type.space == "global":
                if op in self.need_barriers or any(self.conflict(*earlier, op) for earlier in pending):
                    self.need_barriers.add(op)
                    pending = frozenset()
                pending |= {_Earlier(op)}
            if order in ACQUIRING or (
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


def barriers_of(function: Function) -> list[Op]:
    return [op for op in function.body.walk() if op.name == "barrier"]


def join_interrupted_barriers(function: Function, written: Collection[Op]) -> None:
    """Make split barriers whole if the compiler has put a barrier between an arrive and its wait.

    No barrier may stand there. `written` are the barriers that the author wrote.
    """
    barriers, is_open, is_interrupted = barriers_of(function), False, False
    for op in barriers:
        is_interrupted |= is_open and (op not in written or "implicit" in op.attrs)
        is_open = {"arrive": True, "wait": False}.get(op.attrs["phase"], is_open)
    if not is_interrupted:
        return
    arrivals = {op for op in barriers if op.attrs["phase"] == "arrive"}
    for block in [function.body, *(block for op in function.body.walk() for block in op.blocks)]:
        block.ops = [op for op in block.ops if op not in arrivals]
    for op in barriers:
        op.attrs["phase"] = "both"


def count_copies(function: Function) -> None:
    """Give each wait for copy groups its `counts`: for each hardware counter, the copies left in flight.

    A count that is too low only waits longer. So each group counts as the smallest that the kernel commits,
    and of that only the copies that are sure to run. A thread also waits for its copies before it ends.
    """
    ops = list(function.body.walk())
    atoms = [op.attrs["atom"] for op in ops if op.name == "copy" and op.attrs["atom"].is_asynchronous]
    blocks = [function.body, *(block for op in ops for block in op.blocks)]
    groups = [group for block in blocks for group in _copy_groups(block)]
    least = {
        atom.counter: min((group[atom.counter] for group in groups), default=0)
        for atom in atoms
        if atom.counter
    }
    for block in blocks:
        if atoms and block.ops[-1].name == "return":
            here = partial(Op, location=block.ops[-1].location)
            block.ops[-1:-1] = [here("commit_copies"), here("await_copies", attrs={"pending": 0})]
    for op in function.body.walk():
        if op.name == "await_copies":
            op.attrs["counts"] = {counter: count * op.attrs["pending"] for counter, count in least.items()}


def _copy_groups(block: Block) -> list[Counter[str]]:
    groups, group = [], Counter[str]()
    for op in block.ops:
        if op.name == "copy" and op.attrs["atom"].always_counts:
            group[op.attrs["atom"].counter] += 1
        elif any(inner.name == "commit_copies" for inner in Block(ops=[op]).walk()):
            groups += [group] if op.name == "commit_copies" else []
            group = Counter()
    return groups
