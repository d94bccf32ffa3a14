"""Programs, atoms, printing and run-time errors."""

from typing import NamedTuple

import numpy as np
import pytest
from lang.generated import kernel_of

import terrazzo as tz


@tz.kernel
def sum_blocks(x: tz.Tensor, out: tz.Tensor, block: tz.Const[int]):
    out[tz.program_id()] = tz.sum(x[tz.span(tz.program_id() * block, block)])


@tz.program
def total(x: tz.Tensor, out: tz.Tensor):
    tz.require(len(x) > 0, f"x has {len(x)} elements")
    while len(x) > 1:
        partial = tz.workspace(tz.cdiv(len(x), 8), x.dtype)
        sum_blocks[len(partial)](x, partial, 8)
        x = partial
    out[0] = x[0]


@pytest.mark.parametrize("size", [1, 8, 9, 5000])
def test_a_program_chains_launches_through_workspace(size):
    out = np.zeros(1, int)
    total(np.arange(size), out)
    assert out[0] == size * (size - 1) // 2


def test_require_raises_from_a_program():
    with pytest.raises(ValueError, match="x has 0 elements"):
        total(np.arange(0), np.zeros(1, int))


def test_a_failed_launch_ends_the_program():
    @tz.program
    def overrun(x, out):
        sum_blocks[3](x, out, 8)
        x[0] = -1

    x = np.arange(24)
    with pytest.raises(IndexError, match="index 2 is outside"):
        overrun(x, np.zeros(2, int))
    assert x[0] == 0


def test_a_workspace_whose_size_wraps_is_refused():
    @tz.program
    def take(size, stride):
        tz.workspace(tz.Layout((size, 2), (stride, 1)), tz.int64)[1, 1] = 0

    for arguments in ((2**61, 2), (5, 2**62)):
        with pytest.raises(MemoryError):
            take(*arguments)


def test_grids_have_three_axes(tmp_path):
    body = (
        "i, j, k = [tz.program_id(n) for n in range(3)]\nout[i, j, k] += (i * 3 + j) * tz.num_programs(2) + k"
    )
    kernel, out = kernel_of(tmp_path, "out", body), np.zeros((2, 3, 4), int)
    kernel[2, 3, 4](out)
    kernel[2, 0, 4](out)
    assert out.ravel().tolist() == [*range(24)]
    for grid in (-1, (2**32, 2**32)):
        with pytest.raises(ValueError, match="grid"):
            kernel[grid](out)


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("tz.require(n < 0, f'n is {n}, 100%d')", ValueError, "n is 3, 100%d"),
        ("assert n < 0, f'{(n, n / 2)}'", AssertionError, "(3, 1.5)"),
        ("assert n < 0", AssertionError, "assertion failed"),
        ("raise IndexError(f'row {n.to(tz.bfloat16)}')", IndexError, "row 3"),
        ("n // (n - 3)", ZeroDivisionError, "division by zero"),
        ("1 << -n", ValueError, "negative shift count"),
    ],
)
def test_errors_carry_their_values_and_line(line, error, message, tmp_path):
    with pytest.raises(error) as raised:
        kernel_of(tmp_path, "n", line)[4](3)
    assert str(raised.value) == f"{message}\n  at generated_0.py:6\n    {line}"


def test_print_shows_what_python_does(tmp_path, capsys):
    body = """
        tz.print("n", n, x, n > 0, (n, [x, "é"], (n,)), None, sep="|")
        tz.print(f"{n:04d} {x:.2f} {n=} {7!s:3}{'a'!r:>5} {'é'!a} {{}}", end="")"""
    kernel_of(tmp_path, "n, x", body)[1](3, 0.1)
    assert capsys.readouterr().out == (
        "n|3|0.1|True|(3, [0.1, 'é'], (3,))|None\n0003 0.10 n=3 7    'a' '\\xe9' {}"
    )


def test_print_shows_vectors_and_tiles(tmp_path, capsys):
    x = np.arange(8).reshape(2, 4)
    kernel_of(tmp_path, "x", "tz.print(x[1, tz.lanes(0, 4)], x[tz.span(0, 2), tz.span(0, 4)].T)")[1](x)
    assert capsys.readouterr().out == f"{x[1]} {x.T}\n"


def test_print_takes_none_and_run_time_text_as_separators(tmp_path, capsys):
    kernel_of(tmp_path, "n", "tz.print(1, 2, sep=None, end=None)\ntz.print(1, 2, sep=f'<{n}>')")[1](3)
    assert capsys.readouterr().out == "1 2\n1<3>2\n"


def test_a_span_acts_as_the_tile_of_its_indices(tmp_path, capsys):
    uses = "abs(s), ~s, +s, 1 - s, s.reshape((2, 2)), s.shape"
    kernel_of(tmp_path, "n", f"s = tz.span(n, 4)\ntz.print({uses})")[1](-2)
    assert capsys.readouterr().out == " ".join(map(str, eval(uses, {"s": np.arange(-2, 2)}))) + "\n"


@pytest.mark.parametrize(
    "line",
    ["n and stop()", "while stop(): pass", "[stop() for _ in (1, 2)]", "for x[stop()] in (1, 2): pass"],
)
def test_a_helper_that_always_raises(line, tmp_path):
    kernel = kernel_of(tmp_path, "x, n", line, "@tz.function\ndef stop():\n    raise ValueError('stopped')")
    with pytest.raises(ValueError, match="stopped"):
        kernel[1](np.zeros(1), 1)


class Pair(NamedTuple):
    low: int
    high: int


def test_every_holder_of_run_time_values_survives_a_branch(capsys):
    @tz.kernel
    def hold(n):
        if n > 0:
            m = n + 1
            steps, text, convert, values = range(m), f"m={m}", m.to, {"m": m}.values()
            pair, swizzled = Pair(1, m), tz.layout.SwizzledLayout(tz.layout.Swizzle(1, 0, 1), tz.Layout(4, m))
        else:
            return
        for step in steps:
            tz.print(step, text, convert(tz.int8), sum(values), pair.high, swizzled(1))

    hold[1](1)
    assert capsys.readouterr().out == "0 m=2 2 2 2 3\n1 m=2 2 2 2 3\n"


@tz.function
def doubled(x):
    return x + x


@tz.kernel
def apply_atom(x, atom: tz.Const[tz.Atom]):
    x[tz.lanes(0, 4)] = atom(x[tz.lanes(0, 4)])


FOUR = (tz.int32, 4)
# It disagrees with the body, which shows which of the two ran.
TRIPLED = "%r = mul <4 x i32> %0, splat (i32 3)\nret <4 x i32> %r"


@pytest.mark.parametrize(
    ("llvm", "features", "factor"), [(TRIPLED, (), 3), (TRIPLED, ("none",), 2), (None, (), 2)]
)
def test_an_atom_falls_back_to_its_body(llvm, features, factor):
    x = np.arange(4, dtype=np.int32)
    apply_atom[1](x, tz.Atom("scale", (FOUR,), FOUR, doubled, llvm, features))
    assert x.tolist() == [factor * n for n in range(4)]


@pytest.mark.parametrize(
    ("atom", "message"),
    [
        (
            tz.Atom("scale", ((tz.int16, 4),), FOUR, doubled),
            "takes vector<4 int16>, not a run-time vector<4 int32>",
        ),
        (tz.Atom("scale", (FOUR,), (tz.int32, 8), doubled), "the body of atom scale returns"),
        (tz.Atom("scale", (FOUR,), FOUR, doubled, "not llvm"), "LLVM could not compile"),
    ],
)
def test_a_faulty_atom_is_refused(atom, message):
    with pytest.raises(tz.CompileError, match=message):
        apply_atom[1](np.arange(4, dtype=np.int32), atom)
