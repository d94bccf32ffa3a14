"""Promotion and fixed-width arithmetic, against NumPy and Python's own integers."""

import itertools
import math

import numpy as np
import pytest
from lang.generated import kernel_of, numpy_dtype

import terrazzo as tz

INTEGERS = [tz.int8, tz.int16, tz.int32, tz.int64, tz.uint8, tz.uint16, tz.uint32, tz.uint64]
# How an operand is indexed at each level, and the loop's step.
LEVELS = {"scalar": ("i", 1), "vector": ("tz.lanes(i, 4)", 4), "tile": ("tz.span(i, 8)", 8)}


def elementwise(folder, expressions, level, a, b, dtype):
    index, step = LEVELS[level]
    lines = [f"for i in range(0, len(x), {step}):", f"    a, b = x[{index}], y[{index}]"]
    lines += [f"    out[{row}, {index}] = {each}" for row, each in enumerate(expressions)]
    out = np.zeros((len(expressions), len(a)), dtype)
    kernel_of(folder, "x, y, out", "\n".join(lines))[1](a, b, out)
    return dict(zip(expressions, out.tolist(), strict=True))


def pairs(values, dtype):
    return np.array([*itertools.product(values, repeat=2)], dtype).T.copy()


@pytest.mark.parametrize("level", ["scalar", "vector"])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_pythons_wrapped_to_their_width(dtype, level, tmp_path):
    info = np.iinfo(dtype.name)
    edges = {info.min, info.min + 1, -7, -1, 0, 1, 2, 7, info.bits, info.max - 1, info.max}
    a, b = pairs([each for each in edges if each >= info.min], dtype.name)
    expressions = [f"a {symbol} b" for symbol in ("+", "-", "*", "&", "|", "^", "<", ">=", "==")]
    expressions += ["-a", "~a", "abs(a)", "a ** 3", "a // 3", "a % 3", "a // 4", "a % 4", "a >> 99", "a << 3"]
    expressions += ["a // (b | (b == 0))", "a % (b | (b == 0))", "a << (b & 127)", "a >> (b & 127)"]
    expressions += ["tz.minimum(a, b)", "tz.maximum(a, b)", "tz.cdiv(a, 5)", "tz.cdiv(a, b | (b == 0))"]
    expressions += ["a < 1000", "a > -1000" if dtype is not tz.uint64 else "a > 2**63"]
    plain = type("tz", (), {"minimum": min, "maximum": max, "cdiv": lambda a, b: -(-a // b)})
    for expression, got in elementwise(tmp_path, expressions, level, a, b, dtype.name).items():
        exact = map(eval(f"lambda a, b: {expression}", {"tz": plain}), a.tolist(), b.tolist())
        assert got == [(each - info.min) % 2**info.bits + info.min for each in exact], expression


def test_integer_promotion_is_numpys(tmp_path, capsys):
    dtypes = [tz.bool_, *INTEGERS]
    mixed = [(a, b, np.result_type(a.name, b.name)) for a in dtypes for b in INTEGERS]
    mixed = [each for each in mixed if each[2].kind != "f"]
    body = "for a, b in dtypes:\n    tz.print((n.to(a) + n.to(b)).dtype)"
    kernel_of(tmp_path, "n, dtypes: tz.Const[tuple]", body)[1](1, tuple(each[:2] for each in mixed))
    assert capsys.readouterr().out.split() == [each[2].name for each in mixed]


def test_float_promotion_is_as_documented(tmp_path, capsys):
    cases = {
        "n / n": "float64",
        "n + 0.5": "float64",
        "(n > 0) + (n > 0)": "int64",
        "n.to(tz.int8) + 1": "int8",
        "n.to(tz.float32) * n": "float32",
        "n.to(tz.float32) * float(n)": "float32",
        "n.to(tz.float32) * n.to(tz.float64)": "float64",
        "n.to(tz.bfloat16) + n.to(tz.bfloat16)": "float32",
        "n.to(tz.float8_e5m2) * 2": "float32",
        "tz.splat(n, 4) / 2": "float32",
        "tz.span(0, 4) * 0.5": "float32",
        "tz.sum(tz.splat(n, 4, tz.int8))": "int64",
        "n.to(tz.uint8) << n": "uint8",
        "n.to(tz.int8) if n else 1000": "int64",
        "tz.where(n > 0, n.to(tz.float16), 0.0)": "float16",
    }
    kernel_of(tmp_path, "n", "\n".join(f"tz.print(({each}).dtype)" for each in cases))[1](1)
    assert dict(zip(cases, capsys.readouterr().out.split(), strict=True)) == cases


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", [tz.float32, tz.float64], ids=str)
def test_typed_floats_follow_numpy(dtype, level, tmp_path):
    values = [0.0, -0.0, 1.0, -2.5, 0.1, 7.5, -1e-40, 3e38, math.inf, -math.inf, math.nan]
    a, b = pairs(values, numpy_dtype(dtype))
    expressions = [f"a {symbol} b" for symbol in ("+", "-", "*", "/", "//", "%", "<", "!=", "==")]
    expressions += [f"tz.{name}(a)" for name in ("sqrt", "floor", "ceil", "rint", "isnan")]
    expressions += ["-a", "abs(a)", "tz.minimum(a, b) + 0.0", "tz.maximum(a, b) + 0.0"]
    for expression, got in elementwise(tmp_path, expressions, level, a, b, a.dtype).items():
        with np.errstate(all="ignore"):
            expected = eval(expression, {"tz": np, "a": a, "b": b}).astype(a.dtype).tolist()
        assert [*map(repr, got)] == [*map(repr, expected)], expression


def test_vectors_divide_integers_by_zero_as_numpy_does(tmp_path):
    got = elementwise(tmp_path, ["a // b", "a % b"], "vector", np.arange(-2, 2), np.zeros(4, int), int)
    assert got == {"a // b": [0] * 4, "a % b": [0] * 4}


@pytest.mark.parametrize("value", [np.array([2**63], np.uint64), np.array([math.nan]), np.array([1e19])])
def test_int_refuses_what_int64_cannot_hold(value, tmp_path):
    with pytest.raises(ValueError, match="cannot convert"):
        kernel_of(tmp_path, "x", "x[0] = int(x[0])")[1](value)


def test_ranges_at_the_ends_of_int64(tmp_path):
    body = """
        for i in range(start, stop, step):
            out[0], out[1] = out[0] + 1, i
            if out[0] == 5:
                break"""
    kernel = kernel_of(tmp_path, "out, start, stop, step", body)
    edges = (-(2**63), -(2**62), -1, 1, 2**63 - 2, 2**63 - 1)
    for bounds in itertools.product(edges, repeat=3):
        out, expected = np.zeros(2, int), [*itertools.islice(range(*bounds), 5)]
        kernel[1](out, *bounds)
        assert out.tolist() == [len(expected), expected[-1] if expected else 0], bounds
