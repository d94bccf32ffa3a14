"""The GPU's tile expander: it turns tile operations into each thread's operations on short vectors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from terrazzo.ir.effects import ATOMICS
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.values import Value, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import thread_id
from terrazzo.lang.ops.tile_layouts import bits_of
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.atomics import expand_atomic_tile, is_packed
from terrazzo.passes.gpu.dot import C, expand_dot
from terrazzo.passes.gpu.fragments import Fragments, Reader, Registers, moved, scratch, shuffle, synchronize
from terrazzo.passes.gpu.global_access import GlobalAccess
from terrazzo.passes.gpu.index_masks import index_mask
from terrazzo.passes.gpu.placement import Placement, relayout
from terrazzo.passes.gpu.reductions import expand_reduce
from terrazzo.passes.gpu.scans import depends_on_order, expand_ordered_reduce, expand_scan
from terrazzo.passes.gpu.slices import Take
from terrazzo.passes.gpu.sorting import expand_sort
from terrazzo.passes.gpu.staging import Stages
from terrazzo.passes.gpu.tile_access import TileAccess
from terrazzo.passes.layout import VIEWS, LinearLayout, call_atom_at
from terrazzo.passes.rewriting import TileExpander, count_conversion, tiles_of
from terrazzo.passes.warpgroups.dot import Products
from terrazzo.passes.warps.tensor_memory import expand_tensor_dot, expand_tensor_read

# Past this, most of a tile would be spilled, and LLVM would take minutes.
MAX_VALUES_PER_THREAD = 1024
_PIECE_BITS = 3
_MAX_DEFERRED = 100  # reading them recurses


def _deferred_to_dots(block: Block, uses: Counter[Var]) -> set[Op]:
    """Find the shared-memory loads and arithmetic that feed only one dot's a and b, with no write between.

    The dot performs these as it goes, so that only part of each operand is in registers at a time.
    """
    found: set[Op] = set()
    wanted, budget = Counter[Var](), 0
    for op in reversed(block.ops):
        is_shared_load = op.name in ("load_tile", "stage_read") and op.operands[0].type.space == "shared"
        may_wait = (
            is_shared_load or op.name in VIEWS or SPECS[op.name].is_elementwise
        ) and op.result.type.is_tile
        if op.name == "dot" and op.attrs["atom"].threads > 1:
            # Where operands take many registers, a chain of dots defers the loads of all its links.
            later = wanted if budget and op.attrs["atom"].steps_along_k else Counter[Var]()
            wanted, budget = later + Counter(op.operands[:C]), _MAX_DEFERRED
        elif SPECS[op.name].has_effects:
            budget = 0
        elif budget and may_wait and wanted[op.result] == uses[op.result]:
            found.add(op)
            wanted.update(op.operands)
            budget -= 1
        for inner in op.blocks:
            found |= _deferred_to_dots(inner, uses)
    return found


class GpuExpander(TileExpander):
    """Expands a function's tiles, and reports the conversions that move data between threads."""

    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        self.fragments, self.known = Fragments(), KnownValues(function)
        ops = list(function.body.walk())
        self.definitions = {op.result: op for op in ops if op.results and not op.blocks}
        self.uses = Counter(var for op in ops for var in op.operands)
        self.deferred = _deferred_to_dots(function.body, self.uses)
        self.stages = Stages(ops, self.fragments, self.known)
        self.products = Products(ops, self.fragments, self.known)
        # An accumulator is kept in the pieces that its atom takes.
        dots = [op for op in ops if op.name == "dot" and op.attrs["atom"].threads > 1]
        self.piece_bits = {op.result.type.layout: len(op.attrs["plan"].one(C).values) for op in dots}
        types = [op.result.type for op in ops if op.name in ("load_tile", "dot")]
        bits = (type.layout[1].size * type.dtype.bits for type in types if type.layout is not None)
        function.report.update(tile_registers=max(bits, default=0) // 32)

    def pieces(self, type: Type) -> list[LinearLayout]:
        whole = LinearLayout.of(type.layout)
        return whole.split(whole.values[: self.piece_bits.get(type.layout, _PIECE_BITS)])

    def handle(self, op: Op) -> None:
        for tile in tiles_of([op]):
            if tile.type.layout is not None and (count := tile.type.layout[1].size) > MAX_VALUES_PER_THREAD:
                raise CompileError(
                    f"each thread would hold {count:,} elements of this {tile.type.shape} tile, and can hold "
                    f"{MAX_VALUES_PER_THREAD:,}; use a smaller tile, or more threads",
                    op.location,
                )
        if op.name in ("store_tile", *ATOMICS) and op.operands[0].type.space == "private":
            what = "an atomic" if op.name in ATOMICS else "a tile's store"
            raise CompileError(
                f"on a GPU each thread has private memory of its own, so {what} cannot use it; use tz.shared",
                op.location,
            )
        if op.name in ("load", "store") and self.target.needs_alignment:
            self.note_alignment(op)
        if op.name == "shuffle":
            self.replace(op, shuffle(*map(Value, op.operands)))
        elif op.name == "stage_copy":
            self.stages.copy(op)
        else:
            super().handle(op)

    def note_alignment(self, op: Op) -> None:
        """Say how a vector in shared memory is aligned, lest LLVM, which looks less far, split the access."""
        pointer, type = op.operands[0], (op.results or op.operands)[-1].type
        size = type.size * type.dtype.itemsize
        align = min(self.known.divisor(pointer), size & -size, self.target.vector_bytes)
        if pointer.type.space == "shared" and align > type.dtype.itemsize:
            op.attrs.setdefault("align", align)

    def compute(self, op: Op) -> None:
        mask = index_mask(op, self.definitions, self.known, self.fragments)
        read = mask or partial(self.fragments.compute, op)
        is_lazy = op.name in VIEWS or op in self.deferred or op.result.type.layout is None
        if not is_lazy:
            read = Registers([(piece, read(piece)) for piece in self.pieces(op.result.type)])
        self.fragments.readers[op.result] = read

    def control(self, op: Op) -> None:
        """Pass each tile across a jump as its short vectors."""
        for tile in tiles_of([op]):
            pieces = self.pieces(tile.type)
            vectors = [Var(vector_type(tile.type.dtype, 1 << len(each.values))) for each in pieces]
            self.received[tile] = vectors
            self.fragments.readers[tile] = Registers(zip(pieces, map(Value, vectors), strict=True))
        if op.receivers:
            pairs = zip(op.operands, op.receivers, strict=True)
            op.operands = [piece for var, receiver in pairs for piece in self.passed(var, receiver)]

    def passed(self, var: Var, receiver: Var) -> list[Var]:
        if not var.type.is_tile:
            return [var]
        return [self.fragments.read(var, each).var for each in self.pieces(receiver.type)]

    def deliver(self, tile: Var, read: Reader, source: LinearLayout) -> None:
        """Give a tile the contents of `read`, moving them between threads if the layouts differ."""
        wanted = LinearLayout.of(tile.type.layout)
        if wanted.threads != source.threads:
            read = relayout(read, source, wanted, tile.type.dtype)
            count_conversion(self.function, tile, self.builder.location, "through LDS")
        self.fragments.readers[tile] = read

    def expand_convert(self, op: Op) -> None:
        (tile,) = op.operands
        source = LinearLayout.of(tile.type.layout or op.result.type.layout)
        self.deliver(op.result, partial(self.fragments.read, tile), source)

    def expand_take(self, op: Op) -> None:
        take = Take(op, self.fragments)
        if take.lanes or not take.stays_in_wave:
            how = "by shuffles" if take.stays_in_wave else "through LDS"
            count_conversion(self.function, op.result, op.location, how)
        self.fragments.readers[op.result] = (
            take.by_shuffles() if take.stays_in_wave else take.through_shared_memory()
        )

    def expand_map_atom(self, op: Op) -> None:
        held, lanes = LinearLayout.of(op.result.type.layout), bits_of(op.attrs["call"].lanes[-1])
        threads = tuple(0 if bit in lanes else bit for bit in held.threads)
        source = held._replace(threads=threads).covering(op.result.type.size)
        calls = Registers((each, call_atom_at(op, each, self.fragments.read)) for each in source.split(lanes))
        self.deliver(op.result, calls, source)

    def expand_dot(self, op: Op) -> None:
        by_waves = "warpgroup" not in op.attrs
        is_deferred = all(self.definitions.get(each) in self.deferred for each in op.operands[:C])
        self.fragments.readers[op.result] = (
            expand_dot(op, self.fragments, is_deferred=is_deferred) if by_waves else self.products.expand(op)
        )

    def expand_shared_matrix(self, op: Op) -> None:
        """No thread loads it: see `Products`."""

    def expand_tensor_dot(self, op: Op) -> None:
        expand_tensor_dot(op, self.products.matrices)

    def expand_tensor_read(self, op: Op) -> None:
        self.deliver(op.result, expand_tensor_read(op, self.target), op.attrs["position"])

    def along_axis(self, op: Op, expand: Callable[[Op, Fragments], list[Registers]]) -> None:
        result = self.jointly(op, lambda op: expand(op, self.fragments))
        position, values = result.pieces[0]
        if op.result.type.is_tile:
            self.deliver(op.result, result, position.covering(op.result.type.size))
        else:
            self.replace(op, values[0])

    def expand_reduce(self, op: Op) -> None:
        source = self.definitions.get(op.operands[0])
        unordered = partial(expand_reduce, of_products=source is not None and source.name == "mul")
        self.along_axis(op, expand_ordered_reduce if depends_on_order(op) else unordered)

    def expand_scan(self, op: Op) -> None:
        self.along_axis(op, expand_scan)

    def expand_sort(self, op: Op) -> None:
        self.along_axis(op, expand_sort)

    def access(self, op: Op, position: LinearLayout) -> GlobalAccess | TileAccess:
        is_global = op.operands[0].type.space == "global" and op.attrs["swizzle"] is None
        longest = self.target.vector_bytes // op.operands[0].type.dtype.itemsize
        if op.name == "atomic_tile":
            longest = 2 if is_packed(op) else 1
        return (GlobalAccess if is_global else TileAccess)(op, position, self.fragments, self.known, longest)

    def expand_load_tile(self, op: Op) -> None:
        def load(position: LinearLayout) -> Registers:
            return self.access(op, position).load()

        if "atom" in op.attrs:
            return  # its `stage_write` copies it
        if op in self.deferred:
            self.fragments.readers[op.result] = self.at_line_of(op, lambda position: load(position)(position))
        else:
            self.fragments.readers[op.result] = load(LinearLayout.of(op.result.type.layout))

    def at_line_of(self, op: Op, read: Reader) -> Reader:
        """Let what a reader traces later belong to the source line of `op`."""

        def read_later(position: LinearLayout) -> Value:
            reader_location, self.builder.location = self.builder.location, op.location
            values: Value = read(position)
            self.builder.location = reader_location
            return values

        return read_later

    def expand_stage_write(self, op: Op) -> None:
        if "atom" in op.attrs:
            self.stages.gather(op, self.definitions[op.operands[1]])
        else:
            self.stages.write(op)

    def expand_stage_read(self, op: Op) -> None:
        self.fragments.readers[op.result] = self.at_line_of(op, self.stages.reader(op))

    def expand_store_tile(self, op: Op) -> None:
        tile = op.operands[1]
        self.access(op, LinearLayout.of(tile.type.layout)).store(partial(self.fragments.read, tile))

    def expand_atomic_tile(self, op: Op) -> None:
        access = self.access(op, LinearLayout.of(op.result.type.layout))
        self.fragments.readers[op.result] = expand_atomic_tile(op, access, is_read=op.result in self.uses)

    def expand_print(self, op: Op) -> None:
        """The first thread prints row-major copies of the tiles."""
        tiles = [var for var in op.operands if var.type.is_tile]
        sizes = [-(-tile.type.size * tile.type.dtype.itemsize // 16) * 16 for tile in tiles]
        copies = {}
        synchronize()
        for number, tile in enumerate(tiles):
            dtype = tile.type.dtype
            memory = scratch(sum(sizes) // dtype.itemsize, dtype)  # these all start at one address
            copies[tile] = moved(memory, sum(sizes[:number]) // dtype.itemsize)
            placement = Placement(copies[tile], bits_of(tile.type.size))
            placement.write(LinearLayout.of(tile.type.layout), partial(self.fragments.read, tile))
        synchronize()
        operands = [copies.get(var, Value(var)) for var in op.operands]
        branch(thread_id() == 0, lambda: perform("print", *operands, **op.attrs))
