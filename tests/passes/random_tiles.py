"""Random tile programs, and NumPy stand-ins that run the same source.

All values are small whole numbers, so every order of addition gives the same result.
"""

import random
from itertools import accumulate
from math import prod
from types import SimpleNamespace

import numpy as np
from lang.generated import load_source

SIZES = (1, 2, 4, 8, 16, 32)
UNEVEN_SIZES = (3, 12, 20, 24)
REDUCTIONS = {name: getattr(np, name) for name in ("sum", "max", "min", "any")}


def philox_words(seed, offsets):
    """Philox4x32-10, from its paper."""
    mask = 2**32 - 1
    a, b, c, d = offsets.astype(np.uint64) & mask, offsets.astype(np.uint64) >> 32, np.uint64(0), np.uint64(0)
    for number in range(10):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        low, high = (seed + number * 0x9E3779B9) & mask, ((seed >> 32) + number * 0xBB67AE85) & mask
        a, b, c, d = (q >> 32) ^ b ^ low, q & mask, (p >> 32) ^ d ^ high, p & mask
    return np.array([a, b, c, d]).astype(np.uint32)


# An associative function that does not commute: it composes maps h -> a * h + b, modulo 7.
COMPOSE = "def compose(f, g):\n    return f[0] * g[0] % 7, (f[1] * g[0] + g[1]) % 7\n"


def scan(combine, tiles, axis, reverse=False):
    order = slice(None, None, -1 if reverse else 1)
    steps = zip(*(np.moveaxis(each, axis, 0)[order] for each in np.broadcast_arrays(*tiles)), strict=True)
    return [
        np.moveaxis(np.array(each)[order], 0, axis) for each in zip(*accumulate(steps, combine), strict=True)
    ]


NUMPY = SimpleNamespace(
    **REDUCTIONS,
    function=lambda f: f,
    scan=scan,
    reduce=lambda combine, tiles, axis, keepdims: [
        each.take([-1], axis) for each in scan(combine, tiles, axis)
    ],
    cumsum=np.cumsum,
    argmax=np.argmax,
    sort=np.sort,
    argsort=lambda tile, axis: np.argsort(tile, axis, kind="stable"),
    kernel=lambda f: f,
    set_workgroup=lambda threads: None,
    span=lambda start, size: np.arange(start, start + size),
    convert=lambda tile, layout: tile,
    Layout=lambda shape, stride: None,
    dot=lambda a, b, c=0: a @ b + c,
    full=np.full,
    where=np.where,
    atomic_add=lambda matrix, index, tile, mask, order: matrix.store(index, tile, mask, np.add),
    maximum=np.maximum,
    **{name: getattr(np, name) for name in ("abs", "sin", "arctan2", "power")},
    randint=lambda seed, offsets: philox_words(int(seed), offsets)[0],
    transpose=np.transpose,
    concatenate=np.concatenate,
    stack=np.stack,
    take_along_axis=np.take_along_axis,
    float32=np.float32,
    int32=np.int32,
)


class MaskedMatrix:
    """What indexing a tensor with tiles means, element by element."""

    def __init__(self, array):
        self.array = array

    def inside(self, index, mask):
        if index[0].ndim == index[1].ndim == 1:  # one of them is a span
            index = index[0][:, None], index[1]
        rows, columns = np.broadcast_arrays(*index)
        kept = (
            mask
            & (rows >= 0)
            & (rows < self.array.shape[0])
            & (columns >= 0)
            & (columns < self.array.shape[1])
        )
        return kept, (rows[kept], columns[kept])

    def load(self, index, fill, mask=True):
        kept, elements = self.inside(index, mask)
        tile = np.full(kept.shape, fill, self.array.dtype)
        tile[kept] = self.array[elements]
        return tile

    def store(self, index, tile, mask=True, combine=None):
        kept, elements = self.inside(index, mask)
        if combine:
            combine.at(self.array, elements, tile[kept])
        else:
            self.array[elements] = tile[kept]


class TileWriter:
    def __init__(self, seed, dtype, threads=1):
        self.random = random.Random(seed)
        self.dtype, self.threads = dtype, threads
        self.variables = {}
        self.uneven = UNEVEN_SIZES if self.random.random() < 0.25 else ()

    def size(self):
        return self.random.choice(SIZES + self.uneven + SIZES[-2:] * 3 * (self.threads > 1))

    def index(self, size, may_gather):
        start = self.random.choice(["0", "n", "-n", "n - 3", "-2", "5", "30 + n"])
        if may_gather and self.random.random() < 0.3:
            return f"(tz.span({start}, {size}) * 7 % 43 - 2)"
        return f"tz.span({start}, {size})"

    def indices(self, shape):
        gathered = self.random.randrange(2)
        return ", ".join(self.index(size, axis == gathered) for axis, size in enumerate(shape))

    def mask(self, shape):
        rows, columns = (self.index(size, False) for size in shape)
        terms = [f"({rows}[:, None] < 9 * n)", f"({columns} < 20 + n)", "(n != 1)", f"({columns} % 3 > 0)"]
        terms += [f"({rows} % 5 > 0)[:, None]", f"({rows}[:, None] < {columns} + 4)"]
        return " & ".join(self.random.sample(terms, self.random.randint(1, 3)))

    def layout(self, shape):
        weights = [1 << bit for bit in range(prod(shape).bit_length() - 1)]
        self.random.shuffle(weights)
        threads = [
            weights.pop() if weights and self.random.random() < 0.8 else 0
            for _ in range(self.threads.bit_length() - 1)
        ]
        sizes = tuple((2,) * len(mode) or 1 for mode in (threads, weights))
        return f"tz.Layout({sizes}, {tuple(tuple(mode) or 0 for mode in (threads, weights))})"

    def leaf(self, shape):
        known = [name for name, each in self.variables.items() if each == shape]
        if known and self.random.random() < 0.7:
            return self.random.choice(known)
        if self.random.random() < 0.15:
            return f"tz.full({shape}, n, tz.{self.dtype})"
        return f"{self.random.choice('xy')}.load(({self.indices(shape)}), {self.random.randint(-1, 1)})"

    def tile(self, shape, depth):
        if depth == 0:
            return self.leaf(shape)
        rows, columns = shape

        def of(*shape):
            return self.tile(shape, depth - 1)

        def reduction():
            return f"tz.{self.random.choice(['sum', 'max', 'min'])}"

        def product(inner):
            a, b = of(rows, inner), of(inner, columns)
            if self.threads > 1 and self.random.random() < 0.7:  # through the matrix unit
                a, b = f"narrow({a} % 9 - 4)", f"narrow({b} % 9 - 4)"
            return f"(tz.dot({a}, {b}, {of(*shape)}) % 7)"

        def reshaped():
            height = self.random.choice(
                [
                    rows,
                    *(s for s in (*SIZES, columns) if rows * columns % s == 0 and rows * columns <= 32 * s),
                ]
            )
            return f"{of(height, rows * columns // height)}.reshape({rows}, {columns})"

        def through_three_axes():
            axis = self.random.randrange(3)
            axes = [1, 2]
            axes.insert(axis, 0)
            cube = f"({of(2, rows)}[:, :, None] * {of(rows, columns)})"
            return f"({reduction()}(tz.transpose({cube}, {tuple(axes)}), {axis}) % 5)"

        def sliced():
            size = self.random.choice([columns, 2 * columns, 4 * columns] if columns < 32 else [2 * columns])
            ways = [
                f"::-{size // columns}",
                f"{size // columns - 1}::{size // columns}",
                f"-{columns}:",
                f":{columns}",
            ]
            way = self.random.choice(ways)
            return self.random.choice([f"{of(rows, size)}[:, {way}]", f"{of(size, rows)}[{way}].T"])

        def joined():
            if rows % 2:
                return f"({of(*shape)} + {of(8, columns)}[{self.random.choice(['n', '5'])}])"
            half, axis = rows // 2, self.random.randrange(3)
            if self.uneven and rows > 3:
                return f"tz.concatenate([{of(3, columns)}, {of(rows - 3, columns)}])"
            return f"tz.stack([{of(half, columns)}, {of(half, columns)}], {axis}).reshape({rows}, {columns})"

        def gathered(size):
            if self.random.random() < 0.5:
                return f"{of(size, columns)}[integers({of(rows, 1)}[:, 0]) % {size}]"
            return f"tz.take_along_axis({of(rows, size)}, integers({of(*shape)}) * 3 % {size}, 1)"

        def batched(inner):
            if rows % 2:
                return sliced()
            a, b = f"narrow({of(rows, inner)} % 9 - 4)", f"narrow({of(2 * inner, columns)} % 9 - 4)"
            a, b = f"{a}.reshape(2, {rows // 2}, {inner})", f"{b}.reshape(2, {inner}, {columns})"
            return f"(tz.dot({a}, {b}).reshape({rows}, {columns}) % 7)"

        def named():  # transposing twice drops the name, so that the result combines with anything
            if (rows * columns).bit_count() > 1:
                return reshaped()
            layout = self.layout(shape)
            return f"(tz.convert({of(*shape)}, {layout}) + {of(*shape)}).T.T"

        def along_an_axis():
            axis, tile = self.random.randrange(2), self.random.choice([named, lambda: of(*shape)])()
            maps = f"compose, (integers({of(rows, 1)}) % 6 + 1, {tile} % 7), {axis}"
            calls = [f"scan({maps}, {reverse})[1]" for reverse in (False, True)]
            calls += [f"reduce({maps}, keepdims=True)[1]", f"argmax({tile}, {axis}, keepdims=True)"]
            calls += [f"{name}({tile}, {axis})" for name in ("cumsum", "sort", "argsort")]
            return f"({of(*shape)} + integers(tz.{self.random.choice(calls)} % 13))"

        return self.random.choice(
            [
                lambda: f"({of(*shape)} - {of(*shape)})",
                lambda: f"({of(rows, 1)} * {of(1, columns)} % 9)",
                lambda: f"tz.maximum({of(*shape)}, {of(1, columns)})",
                lambda: f"{of(columns, rows)}.T",
                lambda: f"tz.where({of(rows, 1)} > 0, {of(*shape)}, {of(*shape)})",
                lambda: f"tz.where(tz.span(n, {rows})[:, None] > tz.span(0, {columns}), {of(*shape)}, 2)",
                lambda: f"tz.where(tz.any({of(self.size(), columns)} > 2, 0), {of(*shape)}, -1)",
                lambda: f"({of(*shape)} + {reduction()}({of(rows, self.size())}, 1)[:, None] % 5)",
                lambda: f"({of(*shape)} + {reduction()}({of(self.size(), columns)}, 0) % 5)",
                lambda: f"({of(*shape)} + {reduction()}({of(self.size(), self.size())}) % 5)",
                lambda: f"({of(*shape)} if n > 1 else {of(*shape)})",
                *[lambda: product(self.size())] * (3 if self.threads > 1 else 1),
                lambda: f"x.load(({self.indices(shape)}), {of(*shape)}, {self.mask(shape)})",
                lambda: f"y.load((integers({of(*shape)}) * 5, integers({of(rows, 1)}) + 3), 1)",
                lambda: f"tz.where(tz.sin({of(*shape)} * 16384.0) > 0.3, tz.abs({of(*shape)}), 1)",
                lambda: f"({of(*shape)} + (tz.arctan2({of(rows, 1)}, tz.power(1.5, {of(*shape)})) > 1))",
                lambda: f"tz.where(tz.randint(n, integers({of(*shape)})) % 3 == 0, {of(*shape)}, 3)",
                reshaped,
                sliced,
                joined,
                lambda: gathered(self.size()),
                lambda: batched(self.size()),
                through_three_axes,
                named,
                along_an_axis,
            ]
        )()

    def block(self, depth, in_loop=False):
        return [f"    {line}" for _ in range(2) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        name = self.random.choice([*self.variables])
        kind = self.random.choice(["assign", "swap", *(("for", "if") if depth else ()), *["jump"] * in_loop])
        if kind == "assign":
            return [f"{name} = {self.tile(self.variables[name], 2)} % 11"]
        if kind == "swap":
            return [self.random.choice(["a, b = b, a", "a, c = c.T, a.T", "a, b, c = b, (a + c.T) % 9, b.T"])]
        if kind == "jump":
            return [f"if tz.sum({name}) % 2:", f"    {self.random.choice(['break', 'continue'])}"]
        if kind == "for":
            return ["for _ in range(n):", *self.block(depth - 1, True)]
        return ["if n % 2:", *self.block(depth - 1, in_loop), "else:", *self.block(depth - 1, in_loop)]

    def kernel(self):
        shape = self.size(), self.size()
        lines = ["@tz.function", COMPOSE, "@tz.kernel", "def run(x, y, out_a, out_b, out_c, n):"]
        lines.append(f"    tz.set_workgroup({self.threads})")
        for name, each in {"a": shape, "b": shape, "c": shape[::-1]}.items():
            lines.append(f"    {name} = {self.tile(each, 1)}")
            self.variables[name] = each
        lines += self.block(2)
        lines += [
            f"    out_a.store(({self.indices(shape)}), a)",
            f"    out_b.store(({self.indices(shape)}), b, {self.mask(shape)})",
            f"    out_c.store(({self.indices(shape[::-1])}), c)",
            f"    tz.atomic_add(out_a, ({self.indices(shape)}), b, mask={self.mask(shape)}, order='relaxed')",
        ]
        return "\n".join(lines) + "\n"


NARROW = {"float32": ("bfloat16", "float16", "float8_e4m3fn"), "int32": ("int8",) * 3}


def random_kernel(seed, folder, dtype, threads):
    source = TileWriter(seed, dtype, threads).kernel()
    narrow = f"@tz.function\ndef narrow(tile):\n    return tile.to(tz.{NARROW[dtype][seed % 3]})\n"
    narrow += "@tz.function\ndef integers(tile):\n    return tile.to(tz.int32)\n"
    return load_source(folder, narrow + source)["run"], source
