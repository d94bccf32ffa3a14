"""What is refused says why, and on which line."""

import numpy as np
import pytest
from lang.generated import kernel_of, load_source

import terrazzo as tz

PRELUDE = """
import numpy
TABLE = numpy.arange(4)
BY_ROW, BY_COLUMN = tz.Layout((1, 16), (0, 1)), tz.Layout((1, (4, 4)), (0, (4, 1)))
K_REVERSED = tz.Layout((1, (2, 2, 4)), (0, (2, 1, 4)))
def plain(n):
    return n
@tz.function
def square():
    return tz.zeros((4, 4))
@tz.function
def first(earlier, later):
    return earlier[0]
"""
# The last line of each is the one to blame.
REFUSALS = {
    "f = lambda: 0": "define a @tz.function",
    "(m := n)": "statement of its own",
    "import os": "import outside",
    "global TABLE": "pass the value as an argument",
    "del n": "Delete",
    "yield n": "Yield",
    "return\nyield n": "Yield",
    "if False:\n    global TABLE": "pass the value as an argument",
    "{1: 2}.get(n)": "keys should be compile-time constants",
    "{1: 2}[n]": "keys should be compile-time constants",
    "dict([(n, 1)])": "keys should be compile-time constants",
    "tz.print(f'{n:c}')": "print the number",
    "tz.scan(plain, square())": "takes a @tz.function",
    "tz.reduce(first, (square(), square()))": "should return a tuple of 2",
    "tz.scan(square, square())": "should take two arguments",
    "tz.reduce(first, (n, 1))": "needs a vector or a tile",
    "tz.sum(square(), (0, -2))": "no axis twice",
    "tz.cumsum(square(), 0, n > 0)": "the constant True or False",
    "tz.argmax(square(), (0, 1))": "a constant from -2 to 1",
    "tz.sort(tz.splat(n, 257))": "sort fewer elements",
    "tz.topk(square(), 5)": "a constant from 1 to 4",
    "tz.histogram(square(), 4)": "should be an integer",
    "tz.histogram(tz.span(0, 4), n)": "a positive constant",
    "x.pointer + 1": "index the tensor",
    "{n, 1}": "write a tuple",
    "any(i for i in (n,))": "list comprehension",
    "print(n)": "use tz.print",
    "plain(n)": "mark it @tz.function",
    "min(1, 2, key=plain)": "mark it @tz.function",
    "min(n, 2, key=abs)": "takes no keywords",
    "TABLE[0]": "pass it as an argument",
    "[n].append(1)": "do not change",
    "a = [n]\na += [1]": "do not change",
    "a = [n]\na[0] = 1": "does not change",
    "x.shape = 1": "cannot set an attribute",
    "a = zip((n,), (n,))": "wrap it in tuple",
    "a = (zip((n,), (n,)), 1)": "wrap it in tuple",
    "'ab'[n]": "compile-time integer",
    "(1, None)[n]": "give it one type and shape",
    "tz.unrolled(n)": "compile-time integer",
    "[i for i in range(n)]": "only in a for statement",
    "[i for i in (1, 2) if n]": "compile-time truth value",
    "math.sqrt(n)": "tz.sqrt",
    "isinstance(range(n), range)": "only compile-time constants",
    "n is n": "use ==",
    "~(n > 0)": "use `not`",
    "2 ** n": "constant integer",
    "tz.pow(2, n)": "convert the base to a float",
    "tz.rand(0.5, n)": "seed is 0.5; it should be an integer",
    "tz.randn(2**64, n)": "at most 64 bits",
    "tz.randint(n, n / 2)": "offsets is a run-time float64",
    "round(n / 2, 1)": "takes no digits",
    "'%d' % n": "f-string",
    "'{!r}'.format(n)": "f-string",
    "tz.print({'n': n})": "cannot be formatted",
    "tz.print(f'{n!s:4}')": "cannot be formatted",
    "raise KeyError": "can raise only",
    "1 // 0": "ZeroDivisionError",
    "missing": "not defined",
    "if n:\n    a = 1\na": "not assigned on every path",
    "for i in range(n):\n    pass\ni": "not assigned on every path",
    "a = None\nif n:\n    a = 1\na": "give it one type",
    "square() if n else tz.zeros((4, 1))": "give it one type and shape",
    "n.to(tz.int8) + 200": "does not fit int8",
    "n + n.to(tz.uint64)": "convert one with .to()",
    "(n / 2) & 1": "needs integers",
    "n.bitcast(tz.float32)": "another width",
    "x[0] = n / 2": "drops its fraction",
    "x[0, 0]": "too many",
    "x[n / 2]": "should be an integer",
    "x[::-1]": "positive constant step",
    "x[:] = 0": "slices only make views",
    "x + 1": "not a tensor of rank 1; to load elements, give it an index for every axis",
    "x[0] = x.reshape(2, 2)[n]": "not a tensor of rank 1; to load elements",
    "x.reshape(2, 2)[n] * n": "not a tensor of rank 1; to load elements",
    "n * x.reshape(2, 2)[n]": "not a tensor of rank 1; to load elements",
    "0 < x.reshape(2, 2)[n]": "not a tensor of rank 1; to load elements",
    "x.reshape(2, 2)[n].to(tz.int8)": "not a tensor of rank 1; to load elements",
    "x.reshape(2, 2)[n] = 1": "leaves 1 of the tensor's axes open; give as many indices as its rank",
    "x.reshape(2, 2)[tz.span(0, 2)]": "as many indices as its rank",
    "tz.atomic_add(x.reshape(2, 2), n, 1)": "one element of a tensor of rank 2",
    "tz.Tensor(x.pointer, (4,))[0]": "write tz.Layout(shape, stride)",
    "tz.Tensor(x, x.layout)[0]": "another tensor's .pointer",
    "if x: pass": "no truth value",
    "if square(): pass": "tz.where",
    "tz.zeros((2, 4, 4)) @ tz.zeros((3, 4, 4))": "axes that broadcast",
    "tz.target().matrix_atom(tz.float32)(square(), square(), square())": "use tz.dot",
    "square()[4]": "outside axis 0",
    "square()[0, 0, 0]": "too many",
    "square()[2:2]": "cannot be empty",
    "square()[n:]": "index with tz.span",
    "square()[square() > 0]": "should be an integer",
    "tz.split(square(), 3)": "divides 4",
    "tz.concatenate([square(), square()[:2]], 1)": "differ only along axis 1",
    "tz.stack([square(), square()[:2]])": "one shape",
    "tz.take_along_axis(square(), tz.span(0, 4), 0)": "as many axes",
    "square() + tz.zeros((2, 4))": "do not broadcast",
    "square() + tz.splat(0.0, 4)": "do not combine",
    "tz.convert(square(), BY_ROW) + tz.convert(square(), BY_COLUMN)": "use tz.convert",
    "tz.convert(square(), K_REVERSED) @ tz.convert(square(), BY_ROW)": "different K orders",
    "tz.convert(square(), tz.Layout((1, 16), (0, 2)))": "each element",
    "tz.convert(square(), tz.Layout((4, 4), (4, 1)))": "4 threads",
    "square() @ square().to(tz.float16)": "one dtype",
    "tz.dot(square(), square(), square().to(tz.float64))": "the accumulator is",
    "tz.private(n, tz.int8)": "compile-time sizes",
    "tz.private(4, tz.int8)[4]": "outside axis 0",
    "tz.workspace(n, tz.int8)": "belongs in a @tz.program",
    "tz.atomic_add(tz.shared(1, tz.int8), 0, 1)": "32- or 64-bit",
    "tz.atomic_add(tz.shared(1, tz.float8_e5m2), 0, 1)": "float8_e5m2; use a tensor of floats of 16 bits",
    "tz.atomic_or(tz.shared(1, tz.float32), 0, 1)": "use a 32- or 64-bit integer",
    "tz.atomic_add(x, 0, 1, order='seq_cst')": "order is 'seq_cst'; it should be 'relaxed' or",
    "tz.atomic_add(x, 0, 1, scope='gpu')": "it should be 'workgroup' or 'device' or 'system'",
    "x.load(tz.span(0, 4), mask=n)": "a mask should be boolean",
    "x.store(tz.span(0, 4), 1, mask=square() > 0)": "does not fit",
    "x.load(0, mask=tz.span(0, 4) < n)": "does not fit",
    "x.reshape(2, 2)[tz.span(0, 2) * 1, tz.span(0, 4) * 1]": "do not broadcast",
    "tz.atomic_compare_exchange(tz.shared(1, tz.float32), 0, 1, 2)": "tensor.view(tz.int32)",
    "tz.program_id(3)": "0, 1 or 2",
    # Limits
    "tz.span(0, 0)": "positive sizes",
    "tz.zeros((511, 255))": "72 pieces",
    "tz.convert(tz.zeros(3), tz.Layout((1, 2), (0, 1)))": "powers of two",
    "tz.zeros((2048, 1024))": "1,048,576 elements",
    "tz.lanes(0, 1025)": "1 to 1024 lanes",
    "tz.print(tz.zeros(1 << 17))": "65,536 elements",
    "tz.private(1 << 27, tz.int8)[0] = 1": "64 MiB",
    "tz.unrolled(10**9)": "too many to unroll",
    "list(range(10**12))": "too many to unroll",
    "[0 for i in range(1000) for j in range(1000)]": "200,000 operations",
    "(0,) * 10**11": "200,000 items",
    "1 << 10**12": "4096 bits",
    "math.factorial(10**9)": "4096 bits",
    "pow(3, 10**12)": "4096 bits",
    "(9**999) ** 999": "4096 bits",
    "pow(base=3, exp=10**12)": "4096 bits",
    "round(1, -(10**12))": "4096 bits",
    "math.prod((1 << 4000,) * 100_000)": "4096 bits",
    "math.fsum(range(10**30))": "too many to unroll",
    "0.5 in range(10**18)": "too many to unroll",
    "'a'.ljust(10**12)": "200,000 items",
    "(1).to_bytes(10**12, 'big')": "200,000 items",
    "('a' * 10**5).replace('a', 'a' * 10**5)": "200,000 items",
    "('a' * 10**5).join('a' * 10**5)": "200,000 items",
    "f'{1:{10**12}}'": "200,000 items",
    "f'{n:.2000000000f}'": "200,000 items",
    "'%999999999999d' % 1": "200,000 items",
    "'%*d' % (10**12, 1)": "200,000 items",
    "'{:{}}'.format(1, 10**12)": "200,000 items",
    "t = ()\nfor i in tz.unrolled(50_000):\n    t = t + (i,)": "4,000,000 items in all",
}
# Each step doubles the size of t.
DOUBLINGS = {
    "(1,)": ("t + t", "t * 2", "(*t, *t)", "(t, t)", "{0: t, 1: t}", "sum((t, t), ())", "slice(t, t)"),
    "[n]": ("t + t", "[t for _ in (0, 1)]"),
    "'a'": ("t + t", "f'{t}{t}'", "'%s%s' % (t, t)", "t.replace('a', 'aa')", "''.join((t, t))"),
    "f'{n}'": ("f'{t}{t}'",),
    "3": ("t * t", "t * -abs(t)", "t**2", "t << t.bit_length()", "math.prod((t, t))"),
}
REFUSALS |= {
    f"t = {first}\nfor _ in tz.unrolled(40):\n    t = {step}": "4096 bits"
    if first == "3"
    else "200,000 items"
    for first, steps in DOUBLINGS.items()
    for step in steps
}


@pytest.mark.parametrize("body", REFUSALS)
def test_refusal(body, tmp_path):
    with pytest.raises(tz.CompileError) as raised:
        kernel_of(tmp_path, "x, n", body, PRELUDE)[1](np.arange(4), 1)
    assert REFUSALS[body] in raised.value.reason
    where = raised.value.location
    assert where.line == len((tmp_path / "generated_0.py").read_text().splitlines())
    assert f"{where.file}:{where.line}\n    {body.splitlines()[-1].strip()}" in str(raised.value)


def test_constants_within_the_limits_are_computed(tmp_path):
    body = """
        t = (1,)
        for _ in tz.unrolled(12):
            t = t + t
        x[0], x[1] = sum(t), len('%d {:>5}'.format(10**12) % 10**12)
        x[2], x[3] = 10**17 in range(10**18), pow(3, 10**12, 1001)
    """
    x = np.zeros(4, np.int64)
    kernel_of(tmp_path, "x", body)[1](x)
    assert x.tolist() == [4096, 27, 1, pow(3, 10**12, 1001)]


def test_a_refusal_in_a_helper_names_its_caller(tmp_path):
    kernel = kernel_of(
        tmp_path, "n", "forever(n)", "@tz.function\ndef forever(n):\n    return forever(n - 1)"
    )
    with pytest.raises(tz.CompileError, match=r"(?s)more than 32 deep.*called from .*:8\n    forever\(n\)"):
        kernel[1](1)


def test_a_kernel_returns_nothing(tmp_path):
    with pytest.raises(tz.CompileError, match="write its results to a tensor"):
        kernel_of(tmp_path, "n", "return n")[1](1)


def test_deep_nesting_is_refused(tmp_path):
    body = "if n == 0: pass\n" + "".join(f"elif n == {case}: pass\n" for case in range(400))
    with pytest.raises(tz.CompileError, match="nests too deeply"):
        kernel_of(tmp_path, "n", body)[1](1)


def test_tiles_belong_in_kernels(tmp_path):
    with pytest.raises(tz.CompileError, match=r"belongs in a @tz\.kernel"):
        load_source(tmp_path, "@tz.program\ndef run():\n    tz.zeros(4)")["run"]()


def test_the_length_of_a_table_is_not_charged_as_a_constant(monkeypatch):
    monkeypatch.setattr("terrazzo.lang.frontend.limits.MAX_TOTAL_ITEMS", 10_000)
    table = tuple(range(2000))

    @tz.kernel
    def look_up(out):
        for i in tz.unrolled(10):
            out[i] = table[i * 700 % len(table)]

    look_up[1](out := np.zeros(10, np.int64))
    assert out.tolist() == [i * 700 % 2000 for i in range(10)]
