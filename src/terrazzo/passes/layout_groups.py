"""Tiles joined by elementwise operations and by jumps form a group that shares one layout."""

from collections.abc import Iterator

from terrazzo.ir.nodes import Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.layout import Layout


def tiles_of(ops: list[Op]) -> list[Var]:
    defined = (var for op in ops for var in (*op.results, *(op.receivers if op.blocks else ())))
    return [var for var in defined if var.type.is_tile]


def partners(op: Op) -> Iterator[tuple[int, Var]]:
    """For each tile operand that must share a layout with another tile: its position, and that tile."""
    others = [op.result] * len(op.operands) if SPECS[op.name].is_elementwise else op.receivers
    return ((position, partner) for position, partner in enumerate(others) if partner.type.is_tile)


class Groups:
    """Union-find over tiles, in which a group has at most one layout."""

    def __init__(self, tiles: list[Var]) -> None:
        self.parents = {tile: tile for tile in tiles}
        self.layouts = {tile: tile.type.layout for tile in tiles}

    def root(self, tile: Var) -> Var:
        while self.parents[tile] is not tile:
            self.parents[tile] = self.parents[self.parents[tile]]
            tile = self.parents[tile]
        return tile

    def layout(self, tile: Var) -> Layout | None:
        return self.layouts[self.root(tile)]

    def suggest(self, tile: Var, layout: Layout | None) -> None:
        root = self.root(tile)
        if self.layouts[root] is None:
            self.layouts[root] = layout

    def join(self, a: Var, b: Var) -> None:
        a, b = self.root(a), self.root(b)
        if len({self.layouts[a], self.layouts[b]} - {None}) < 2:
            self.suggest(a, self.layouts[b])
            self.parents[b] = a
