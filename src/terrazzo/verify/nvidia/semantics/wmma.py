"""`wmma`, whose fragments are opaque. Here they are tiles of the fragments of `mma`, which sums them."""

import itertools
import re

import numpy as np

from terrazzo.verify.emulation.steps import Lanes
from terrazzo.verify.nvidia.native.state import LANES
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics.memory import load, store
from terrazzo.verify.nvidia.semantics.table import SEMANTICS, instruction
from terrazzo.verify.nvidia.syntax import BITS, Group

_FACTORS, _SUMS = "f16 bf16 tf32 s8 u8", "f16 f32 s32"


def _shape(op: Operands) -> dict[str, int]:
    op.whole_warp()
    sizes = re.findall(r"\d+", op.need("m16n16k16", "m32n8k16", "m16n16k8"))
    return dict(zip("mnk", map(int, sizes), strict=True))


def _elements(matrix: str, shape: dict[str, int], bits: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The row and the column in each lane, for each element of a fragment."""
    (quad, in_quad), run = np.divmod(np.arange(LANES), 4), 32 // bits
    tops, lefts = range(0, shape["m"], 16), range(0, shape["n"], 8)
    if matrix in "cd":
        places = itertools.product(tops, lefts, (0, 8), (0, 1))
        return [(top + half + quad, left + 2 * in_quad + at) for top, left, half, at in places]
    runs = [start + in_quad * run for start in range(0, shape["k"], 4 * run)]
    if matrix == "b":
        return [(k + at, left + quad) for left in lefts for k in runs for at in range(run)]
    return [(top + half + quad, k + at) for top in tops for k in runs for half in (0, 8) for at in range(run)]


def _registers(matrix: str, shape: dict[str, int], type: str) -> tuple[int, int]:
    """A fragment's registers: those that hold its elements, and all of them, since float16's repeat."""
    count = len(_elements(matrix, shape, BITS[type])) * BITS[type] // 32
    return count, 8 if type == "f16" and matrix in "ab" else count


@instruction("wmma.load.a wmma.load.b wmma.load.c wmma.store.d")
def _move(op: Operands) -> None:
    steps, matrix, shape, by_rows = op.steps, op.name[-1], _shape(op), op.need("row", "col") == "row"
    type, (first, second, *given) = op.type(_FACTORS if matrix in "ab" else _SUMS), op.operands(2, 3)
    fragment, place = (second, first) if matrix == "d" else (first, second)
    bits, (count, declared) = BITS[type], _registers(matrix, shape, type)
    address, registers, counts = (
        op.address(place, op.space()),
        op.vector(fragment, declared),
        op.active & bits // 8,
    )
    stride = op.read(given[0] if given else shape[{"a": "mk", "b": "kn"}.get(matrix, "mn")[by_rows]], "u32")
    words: list[Lanes] = [steps.zero] * count
    for at, (row, column) in enumerate(_elements(matrix, shape, bits)):
        outer, inner = (
            steps.per_lane(each.tolist()) for each in ((row, column) if by_rows else (column, row))
        )
        offset = ((outer * stride + inner) * (bits // 8)).to(address.value.kind)
        element, (word, shift) = address._replace(value=address.value + offset), divmod(at * bits, 32)
        if matrix == "d":
            store(element, counts, bits // 8, op.bits(registers[word], "b32") >> shift)
        else:
            words[word] |= load(element, counts, bits // 8) << shift
    for register, value in zip(registers if matrix != "d" else (), itertools.cycle(words)):
        op.write(register, "b32", value)


@instruction("wmma.mma")
def _multiply(op: Operands) -> None:
    shape, result = _shape(op), op.type(_SUMS)
    for _ in "ab":
        op.need("row", "col")  # Loading has undone the layouts.
    is_f16 = sum(each in BITS for each in op.unread) == 1
    types = [result, *("f16" if is_f16 else op.type(_FACTORS) for _ in "ab"), op.type(_SUMS)]
    opcode = f"mma.sync.aligned.m16n8k{shape['k']}.row.col.{'.'.join(types)}" + ".satfinite" * bool(
        op.take("satfinite")
    )
    down, across, tiles = shape["m"] // 16, shape["n"] // 8, []
    for matrix, type, operand in zip("dabc", types, op.operands(4), strict=True):
        count, declared = _registers(matrix, shape, type)
        registers, each = (
            op.vector(operand, declared),
            count // {"a": down, "b": across}.get(matrix, down * across),
        )
        tiles.append([Group("{", registers[at : at + each]) for at in range(0, count, each)])
    d, a, b, c = tiles
    for at in range(down * across):
        operands = d[at], a[at // across], b[at % across], c[at]
        tile = Operands(
            op.storage, op.function, op.instruction._replace(opcode=opcode, operands=operands), "mma"
        )
        SEMANTICS["mma", True](tile)
        op.writes, op.unread = op.writes + tile.writes, op.unread + tile.unread
