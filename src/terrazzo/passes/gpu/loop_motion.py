"""How a tile's place in memory changes from one pass of a loop to another."""

from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.passes.gpu.known_values import KnownValues

_LOADS = ("load", "load_part", "gather", "load_tile")


class LoopMotion:
    def __init__(self, loop: Op, known: KnownValues) -> None:
        self.known = known
        # Each value that may differ between passes, and its operation if that only computes.
        self.varying: dict[Var, Op | None] = dict.fromkeys(loop.receivers)
        for op in loop.blocks[0].walk():
            if op.blocks or op.name in _LOADS or SPECS[op.name].has_effects:
                self.varying |= dict.fromkeys([*op.results, *(op.receivers if op.blocks else ())])
            elif any(var in self.varying for var in op.operands):
                self.varying[op.result] = op

    def moves_by_whole_tiles(self, access: Op, shape: tuple[int, ...]) -> bool:
        """Whether any two passes reach either the same tile, or tiles that share no element."""
        pointer, _, *axes, origin = access.operands
        starts, extents, strides = axes[::3], axes[1::3], axes[2::3]
        return (
            not any(var in self.varying for var in (*extents, *strides, origin))
            and self._changes_only_rows(pointer)
            and all(self._steps_by(start, size) for start, size in zip(starts, shape, strict=True))
        )

    def _terms(self, var: Var) -> list[Var]:
        """The parts of a sum, or of a pointer, that vary."""
        op = self.varying.get(var)
        if op is not None and op.name in ("add", "offset"):
            return [term for each in op.operands for term in self._terms(each)]
        return [var] if var in self.varying else []

    def _steps_by(self, start: Var, size: int) -> bool:
        return all(self.known.divisors.get(term, 1) >= size for term in self._terms(start))

    def _changes_only_rows(self, pointer: Var) -> bool:
        """An integer index multiplies a stride. So does a slice's start, but that is clamped first."""

        def is_clamped(var: Var) -> bool:
            op = self.varying.get(var)
            return op is not None and op.name == "select"

        products = [self.varying[term] for term in self._terms(pointer)]
        return all(op and op.name == "mul" and not any(map(is_clamped, op.operands)) for op in products)
