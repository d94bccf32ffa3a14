"""Ranges, folding and narrowing on GPUs, against Python's integers."""

import itertools
import operator
import random

import numpy as np
import pytest
import tiers
from gpu_support import running
from lang.generated import load_source, seeds

import terrazzo as tz
from terrazzo.passes.integers import ranges

EDGES = sorted(
    {
        sign * (1 << bits) + off
        for bits in (0, 3, 15, 16, 30, 31, 32)
        for sign in (1, -1)
        for off in (-1, 0, 1)
    }
)
EDGES += [-(2**63), -(2**61), 2**61, 2**63 - 1]


def wrap(number):
    return (number + 2**63) % 2**64 - 2**63


MEANINGS = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "xor", "lt", "le", "gt", "ge", "eq", "ne")
    },
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "div": lambda a, b: int(a / b) if b else None,
    "rem": lambda a, b: a - b * int(a / b) if b else None,
    "shl": lambda a, b: a << b if b >= 0 else None,
    "shr": lambda a, b: a >> b if b >= 0 else None,
}
SMALL = list(itertools.combinations_with_replacement(range(-4, 5), 2))


@pytest.mark.parametrize("name", MEANINGS)
def test_each_rule_covers_every_result_of_small_ranges(name):
    for a, b in itertools.product(SMALL, repeat=2):
        low, high = ranges._BINARY[name](a, b)
        narrowed = ranges._satisfying(name, a, b) if name in ranges.COMPARISONS else None
        for x, y in itertools.product(range(a[0], a[1] + 1), range(b[0], b[1] + 1)):
            result = MEANINGS[name](x, y)
            assert result is None or low <= result <= high, (a, b, x, y)
            if narrowed and result:
                assert ranges.is_within((x, x), narrowed[0]) and ranges.is_within((y, y), narrowed[1])


class Writer:
    """Writes a kernel whose integers have ranges that end at, or just beside, the ends of 32 bits."""

    def __init__(self, seed):
        self.random, self.names, self.lines, self.outputs = random.Random(seed), [], [], 0
        for column in range(6):
            low, high = sorted(self.random.sample(EDGES[:-4], 2))
            low = 0 if column % 2 and high > 0 else low
            self.define(f"min(max(x[row, {column}], {low}), {high})")
        for _ in range(24):
            self.random.choice([self.compute] * 4 + [self.branch, self.loop])()
        self.source = "@tz.kernel\ndef run(x, out, row):\n" + "".join(f"    {line}\n" for line in self.lines)

    def pick(self):
        return self.random.choice(
            self.names if self.random.random() < 0.8 else [f"({n})" for n in EDGES[:-4]]
        )

    def comparison(self):
        symbol = self.random.choice(["<", "<=", ">", ">=", "==", "!="])
        return f"{self.random.choice(self.names)} {symbol} {self.pick()}"

    def expression(self):
        a, b, choice = self.random.choice(self.names), self.pick(), self.random.choice
        return choice(
            [
                *[f"wrap({a} {choice('+-+-*&|^')} {b})"] * 3,
                f"wrap({a} {choice(['//', '%'])} {choice([f'({b} or 1)', f'max({b}, 1)', '7', '8', '-3'])})",
                f"wrap({a} {choice(['>>', '<<'])} {choice([1, 16, 31, 32, f'({b} & 31)', f'({b} & 63)'])})",
                f"{choice(['min', 'max'])}({a}, {b})",
                f"({a} if {self.comparison()} else {b})",
                f"cdiv({a}, {choice([3, 64])})",
            ]
        )

    def show(self, expression, indent=""):
        self.lines.append(f"{indent}out[row, {self.outputs}] = {expression}")
        self.outputs += 1

    def define(self, expression):
        self.names.append(name := f"v{len(self.names)}")
        self.lines.append(f"{name} = {expression}")
        self.show(name)

    def compute(self):
        self.define(self.expression())

    def branch(self):
        joiner = self.random.choice("&|")
        for head in (f"if ({self.comparison()}) {joiner} ({self.comparison()}):", "else:"):
            self.lines += [head, f"    joined = {self.expression()}"]
            self.show(self.comparison(), "    ")
        self.define("joined")

    def loop(self):
        step = self.random.choice([1, 1, 2**30, 2**31 - 1, -1, -(2**30), f"max({self.pick()}, 1)"])
        start = self.pick()
        stop = self.random.choice([self.pick(), f"wrap({start} + 2)"])
        self.lines += [f"carried, turns = {self.pick()}, 0", f"for i in range({start}, {stop}, {step}):"]
        self.names += ["i", "carried"]
        self.show(f"wrap(i + {self.pick()})", "    ")
        update = self.random.choice(["i", "wrap(carried + 1)", "wrap(carried - 1)", self.expression()])
        self.lines += [
            f"    carried, turns = {update}, turns + 1",
            f"    if turns == 3 or {self.comparison()}:",
            "        break",
        ]
        del self.names[-2:]
        self.define("carried")


PRELUDE = "cdiv = tz.cdiv\n@tz.function\ndef wrap(number):\n    return number\n"


def assert_matches_python(seed, folder, way):
    writer = Writer(seed)
    as_kernel = writer.source.replace(
        ", row):\n", "):\n    tz.set_workgroup(64)\n    row = tz.program_id(0)\n", 1
    )
    plain = {"wrap": wrap, "cdiv": lambda a, b: -(-a // b)}
    exec(writer.source.removeprefix("@tz.kernel\n"), plain)
    x = np.random.default_rng(seed).choice(np.array(EDGES), (48, 6))
    got, expected = np.zeros((2, len(x), writer.outputs), np.int64)
    for row in range(len(x)):
        plain["run"](x.astype(object), expected, row)
    with running(way):
        load_source(folder, PRELUDE + as_kernel)["run"][len(x)](x, got)
    np.testing.assert_array_equal(got, expected, err_msg=as_kernel)


@pytest.mark.parametrize("seed", seeds(3))
def test_random_integers_at_the_ends_of_32_bits(seed, tmp_path):
    assert_matches_python(seed, tmp_path, "simulated sm_90")


@tiers.slow
@pytest.mark.parametrize("seed", seeds(4))
def test_random_integers_in_binaries(seed, tmp_path):
    assert_matches_python(seed + 1000, tmp_path, ("emulated gfx942", "emulated gfx1250")[seed % 2])


@tz.kernel
def index_masks(starts: tz.Tensor, out: tz.Tensor) -> None:
    tz.set_workgroup(64)
    case = tz.program_id(0)
    top, left = tz.clamp(starts[case, 0], -(2**40), 2**40), tz.clamp(starts[case, 1], -(2**40), 2**40)
    rows, columns = tz.span(0, 8), tz.span(0, 64)
    a, b, n = (rows + top)[:, None], (columns + (left & -8))[None, :], top & -4
    masks = a < b, a >= b - 3, a == b, b < n, b <= n, b > n, b >= n, n - b < 4, b != n
    for number, mask in enumerate(masks):
        out[case, number, rows, columns] = mask


@pytest.mark.parametrize("way", ["simulated gfx950", pytest.param("emulated gfx942", marks=tiers.slow)])
def test_masks_of_indices(way):
    ends = (0, 2**31 - 9, -(2**31) - 5, 2**32)
    starts = np.array([(a + 21, b) for a in ends for b in ends])
    with running(way):
        index_masks[len(starts)](starts, out := np.zeros((len(starts), 9, 8, 64), np.float16))
    for (top, left), got in zip(starts, out, strict=True):
        a, b, n = np.arange(8)[:, None] + top, np.arange(64) + (left & -8), top & -4
        masks = a < b, a >= b - 3, a == b, b < n, b <= n, b > n, b >= n, n - b < 4, b != n
        np.testing.assert_array_equal(got, np.broadcast_arrays(*masks))


@tz.kernel
def row_limits(limits: tz.Tensor, out: tz.Tensor) -> None:
    tz.set_workgroup(64)
    rows, columns = tz.span(0, 8), tz.span(0, 64)
    a, b = tz.clamp(limits[rows], -99, 99)[:, None], (columns - 8)[None, :]
    for number, mask in enumerate((a < b, b <= a, a == b, b > a - 3)):
        out[number, rows, columns] = mask


def test_masks_with_a_limit_for_each_row():
    limits = np.array([-(2**40), -9, -8, 0, 3, 17, 55, 2**32])
    with running("simulated sm_90"):
        row_limits[1](limits, out := np.zeros((4, 8, 64), np.float16))
    a, b = limits[:, None], np.arange(64) - 8
    np.testing.assert_array_equal(out, [a < b, b <= a, a == b, b > a - 3])


@tz.kernel
def add_rows(
    a: tz.Tensor, b: tz.Tensor, c: tz.Tensor, out: tz.Tensor, first: int, stop: int, row: int
) -> None:
    columns, total = tz.span(0, 64), tz.zeros(64)
    for i in range(first, stop):
        total += a[i, columns] + b[row, columns] + c[i, columns]
    out[columns] = total


@pytest.mark.parametrize("way", ["simulated sm_90", pytest.param("emulated gfx942", marks=tiers.slow)])
def test_hoisted_and_fused_checks_raise_what_python_would_first(way):
    a, b, c = (np.ones((rows, 64), np.float32) for rows in (5, 2, 3))
    out = np.empty(64, np.float32)
    with running(way):
        for first, stop, row in ((0, 3, 1), (7, 7, 9)):
            add_rows[1](a, b, c, out, first, stop, row)
            assert (out == 3 * (stop - first)).all()
        for arguments, index, size in (
            ((5, 6, 2), 5, 5),
            ((4, 6, 2), 2, 2),
            ((0, 6, 1), 3, 3),
            ((-1, 1, 1), -1, 5),
        ):
            with pytest.raises(IndexError, match=f"index {index} is outside axis 0, of size {size}"):
                add_rows[1](a, b, c, out, *arguments)


@tz.kernel
def shift_along(x: tz.Tensor) -> None:
    tz.require(x.shape[0] >= 2048, "x is short")
    for i in range(4):
        x[i * 3 :][tz.span(0, 1024)] += 1


def test_a_slice_whose_clamp_folds_still_gets_its_barriers():
    x = np.zeros(2048, np.int32)
    with tz.simulate("gfx950"):
        shift_along[1](x)
    np.testing.assert_array_equal(
        x, sum((3 * i <= np.arange(2048)) & (np.arange(2048) < 3 * i + 1024) for i in range(4))
    )


@tz.kernel
def clear_rows(x: tz.Tensor, width: int) -> None:
    x.reshape(x.shape[0] // width, width)[tz.span(0, 64), tz.span(0, 4)] = 0


def test_a_launch_that_computes_an_extent_survives_its_zero_divisor():
    with tz.simulate("gfx942"), pytest.raises(ZeroDivisionError):
        clear_rows[1](np.ones(64, np.int32), 0)
