"""Lowers accumulators in tensor memory: loads, products, the products' arrivals, and placement."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from terrazzo.formats.dtypes import int32
from terrazzo.ir.effects import WRITES
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.core.builder import Builder
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import cast
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.hardware.tensor_atoms import TENSOR_COLUMNS, TENSOR_ROWS, TensorProduct
from terrazzo.lang.hardware.warpgroups import K_BYTES
from terrazzo.lang.ops.grid import barrier, wave_id
from terrazzo.lang.ops.memory import shared
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, mode_of
from terrazzo.lang.warps.mbarriers import by_one_thread
from terrazzo.passes.gpu.fragments import Registers
from terrazzo.passes.layout import LinearLayout
from terrazzo.passes.rewriting import Rewriter

_MOST_LOADED = 32  # columns in one instruction, whose registers have to be adjacent
_FEWEST_RESERVED = 32


def loaded_layout(load: Op, target: Target, held: Sequence[int]) -> LinearLayout:
    """Lay a tile out as `tensor_load` does. Warpgroups share the columns, the bits in `held` last."""
    rows, columns = (axis_bits(load.result.type.shape, axis) for axis in range(2))
    spare = sorted(columns[3:], key=lambda bit: (bit in held, -bit)) + [0] * target.threads
    groups = spare[: len(bits_of(target.threads // TENSOR_ROWS))]
    rest = [bit for bit in columns[3:] if bit not in groups]
    return LinearLayout((*columns[1:3], *rows[:3], *rows[5:], *groups), (columns[0], rows[3], *rest, rows[4]))


def expand_tensor_read(load: Op, target: Target) -> Registers:
    whole: LinearLayout = load.attrs["position"]
    run = [
        *whole.values[:2],
        *(bit for n, bit in enumerate(whole.values[2:-1], 3) if bit == 1 << n < _MOST_LOADED),
    ]
    groups, column = whole.threads[len(bits_of(TENSOR_ROWS)) :], Value(load.operands[0])
    if any(groups):
        column += mode_of(groups)(cast(wave_id(), int32) >> len(bits_of(TENSOR_ROWS // target.wave_size)))
    type, pieces = vector_type(load.result.type.dtype, 1 << len(run)), whole.split(run)

    def piece(position: LinearLayout) -> Value:
        row, first = divmod(position.first, load.result.type.shape[1])
        return emit(
            "tensor_load",
            (column + first,),
            type,
            row=row,
            is_first=position is pieces[0],
            is_last=position is pieces[-1],
        )

    return Registers((each, piece(each)) for each in pieces)


def expand_tensor_dot(dot: Op, matrices: Mapping[Var, Op]) -> None:
    a, b = (matrices[tile] for tile in dot.operands[:2])
    (k, n), itemsize = b.result.type.shape, b.result.type.dtype.itemsize
    product = TensorProduct(
        dot.attrs["warpgroup"], n, k * itemsize // K_BYTES, a.attrs["matrix"], b.attrs["matrix"]
    )
    operands = [*map(Value, (a.operands[0], b.operands[0], *dot.operands[2:]))]
    if product.scale_columns:
        operands.append(emit("tensor_alloc", (), Type(int32), size=product.scale_columns))
    fences = bool(product.scale_columns) or not all(each.attrs.get("is_fenced") for each in (a, b))
    by_one_thread(lambda: perform("tensor_product", *operands, product=product, fences=fences))


class ProductCommitter(Rewriter):
    """Leaves the arrivals of the wave that starts products to the matrix unit, which makes them in turn."""

    def run(self) -> None:
        if not self.target.tensor_atoms:
            return
        ops = list(self.function.body.walk())
        spaces = [(op.name, op.operands[0].type.space) for op in ops if op.operands]
        self.releases = any(
            (name in WRITES and space != "private") or (name.startswith("load") and space == "shared")
            for name, space in spaces
        )
        if any(op.name == "tensor_product" for op in ops):
            super().run()

    def handle(self, op: Op) -> None:
        if op.name != "mbarrier_arrive":
            return self.keep(op)
        arrive = partial(perform, op.name, Value(op.operands[0]), scope=op.attrs["scope"])
        is_first = self.target.threads == self.target.wave_size or wave_id() == 0
        branch(is_first, partial(arrive, commits=True, releases=self.releases), arrive)
        return None


def place_tensor_memory(kernel: Function, target: Target) -> None:
    """Reserve all of a kernel's columns at its start, free them at its end, and place each allocation."""
    allocs = [op for op in kernel.body.walk() if op.name == "tensor_alloc"]
    if not allocs:
        return
    builder, total, offsets = Builder(kernel, target), 0, {}
    for op in sorted(allocs, key=lambda op: -(op.attrs["size"] & -op.attrs["size"])):
        offsets[op], total = total, total + op.attrs["size"]
        if total > TENSOR_COLUMNS:
            raise CompileError(
                f"accumulators and block scales take {total} columns of tensor memory; {target.name} has "
                f"{TENSOR_COLUMNS}; use narrower tiles or fewer stages",
                op.location,
            )
    count, builder.location = max(_FEWEST_RESERVED, 1 << (total - 1).bit_length()), allocs[0].location
    # Two clusters could each hold columns that the other awaits, unless all on an SM can have theirs.
    least = target.shared_bytes // (TENSOR_COLUMNS // count + 1) if kernel.cluster != (1, 1, 1) else 0
    with builder.active(), builder.inside(start := Block()):
        word = shared(1, int32).pointer
        branch(wave_id() == 0, lambda: perform("tensor_reserve", word, count=count, least_shared_bytes=least))
        barrier(memory="shared")
        first = emit("load", (word,), Type(int32))
        for op, offset in offsets.items():
            constant = emit("const", (), Type(int32), value=offset)
            op.name, op.operands, op.attrs = "add", [first.var, constant.var], {}
    with builder.active(), builder.inside(end := Block()):
        barrier(memory="shared")
        branch(wave_id() == 0, lambda: perform("tensor_free", first, count=count))
    kernel.body.ops[:0] = start.ops
    if kernel.body.ops[-1].name == "return":
        kernel.body.ops[-1:-1] = end.ops
