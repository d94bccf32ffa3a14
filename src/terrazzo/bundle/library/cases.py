"""The operators that a bundle can hold. Each has a *case*: one call, checked against the float64 reference.

A case's parameters are the operator's options in build.toml, and the variants that it calls are built.
"""

import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple, TypeAlias, get_type_hints

import numpy as np

from terrazzo.bundle.library.operands import (
    check,
    check_equal,
    dtype_of,
    floats,
    fractions,
    indices,
    operand,
    stored,
    values,
)
from terrazzo.diagnostics import choose
from terrazzo.formats import SCHEMES
from terrazzo.ops.attn.gqa import reference as gqa
from terrazzo.ops.attn.indexer import reference as indexer
from terrazzo.ops.attn.mla import reference as mla
from terrazzo.ops.fused_moe import reference as experts
from terrazzo.ops.fused_moe.operands import ACTIVATIONS
from terrazzo.ops.fused_moe.routing import SCORES
from terrazzo.ops.gemm import reference as gemm
from terrazzo.ops.gemm.gpu.configs import CONFIGS, DEFAULT
from terrazzo.ops.gemm.operator import PRECISIONS
from terrazzo.ops.recurrent import reference as recurrent
from terrazzo.ops.rowwise import reference as rowwise
from terrazzo.ops.sampling import reference as sampling
from terrazzo.targets.cpu.paths import PATHS

Options = dict[str, Any]
_SHIPPED = "terrazzo.bundle.library.shipped"


class Option(NamedTuple):
    default: Any
    choices: Collection[Any] | re.Pattern[str]

    def checked(self, value: Any, key: str) -> Any:
        """Return `value` if it is among the choices. Errors blame `key`."""
        choices = self.choices
        if isinstance(choices, range) and not (type(value) is int and value in choices):
            raise ValueError(f"{key} has {value!r:.80}; it should be from {choices[0]} to {choices[-1]}")
        if not isinstance(choices, re.Pattern):
            return choose(value, choices, key)
        if not (isinstance(value, str) and choices.fullmatch(value)):
            raise ValueError(f"{key} has {value!r:.80}; it should be of the form {self.default}")
        return value


class Case(NamedTuple):
    run: Callable[..., None]
    options: dict[str, Option]
    # The default variants, each as its departures from the options' defaults.
    variants: tuple[Options, ...]
    layers: tuple[str, ...]

    def exports(self) -> dict[str, str]:
        """The names that the operator adds to a bundle, each with its module."""
        operator, names = self.run.__name__, {"QuantizedTensor": "terrazzo.ops"}
        if operator != "dequantize":  # a method
            names[operator] = _SHIPPED if operator == "linear" else "terrazzo.ops"
        if operator.endswith("mla"):
            names["PackedRows"] = "terrazzo.ops"
        return names | dict.fromkeys(self.layers, _SHIPPED)

    def title(self, options: Options) -> str:
        """The name of one run of the case, which lists the options that are not at their defaults."""
        departures = [f"{key}={each}" for key, each in options.items() if each != self.options[key].default]
        return f"{self.run.__name__}[{','.join(departures)}]" if departures else self.run.__name__


OPERATORS: dict[str, Case] = {}


def case(*variants: Options, layers: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], None]:
    """Offer the operator that has the function's name, with these default variants beyond the plain one."""

    def register(run: Callable[..., None]) -> None:
        hints = get_type_hints(run, include_extras=True).items()
        options = {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}
        OPERATORS[run.__name__] = Case(run, options, ({}, *variants), layers)

    return register


_FLOATS = ("f32", "bf16", "f16")
Float: TypeAlias = Annotated[str, Option("bf16", _FLOATS)]
Float32: TypeAlias = Annotated[str, Option("f32", _FLOATS)]
FloatOrNone: TypeAlias = Annotated[str, Option("none", ("none", *_FLOATS))]
Flag: TypeAlias = Annotated[bool, Option(False, (False, True))]
Ids: TypeAlias = Annotated[str, Option("i32", ("i32", "i64"))]
Activations: TypeAlias = Annotated[str, Option("bf16", (*_FLOATS, *SCHEMES))]
Weights: TypeAlias = Annotated[str, Option("fp8-block128", (*SCHEMES, *_FLOATS))]
SchemeName: TypeAlias = Annotated[str, Option("fp8-block128", tuple(SCHEMES))]
SchemeOrNone: TypeAlias = Annotated[str, Option("none", ("none", *SCHEMES))]
Axes: TypeAlias = Annotated[int, Option(2, (2, 3))]
MlaRows: TypeAlias = Annotated[str, Option("bf16", (*_FLOATS, "e4m3", "e4m3fnuz"))]
MlaWidth: TypeAlias = Annotated[int, Option(576, (512, 576))]
MlaHeads: TypeAlias = Annotated[int, Option(16, (16, 32, 128))]
IndexerRows: TypeAlias = Annotated[str, Option("e4m3", ("e4m3", "e4m3fnuz", "bf16"))]
IndexerWidth: TypeAlias = Annotated[int, Option(128, (32, 64, 128))]

# The error that the manual allows attention and MoE.
_LOOSE = 1e-2
# By `precision`, where it is not the result dtype's. A case's rows are short, so that int8's errors scatter.
_PRECISION_ERRORS = {"fast": _LOOSE, "int8": 5e-2}


def _weights(bundle: Any, kind: str, packed: bool, *shape: int) -> tuple[Any, Any]:
    weights, exact = operand(bundle, kind, *shape)
    return weights.packed() if packed and hasattr(weights, "packed") else weights, exact


def _scheme(name: str) -> str | None:
    return None if name == "none" else name


def _token_counts(target: str, x: str) -> tuple[int, ...]:
    """The smallest values of M that reach each of the GEMM's schedules, since simulating takes seconds."""
    if target in PATHS:
        return 1, 9
    configs = CONFIGS.get(target, DEFAULT)[: None if x in SCHEMES else 2]  # floats skip the middle ones
    return 1, *(each.max_m + 1 for each in configs if each.max_m)


@case({"x": "f32"}, {"packed": True}, layers=("FP8Linear",))
def linear(
    bundle: Any,
    x: Activations,
    weight: Weights,
    packed: Flag,
    bias: FloatOrNone,
    out_dtype: Annotated[str, Option("default", ("default", *_FLOATS))],
    precision: Annotated[str, Option("exact", PRECISIONS)],
) -> None:
    (weights, exact), offsets = _weights(bundle, weight, packed, 10, 256), floats(bias, 10)
    options = {"out_dtype": None if out_dtype == "default" else dtype_of(out_dtype), "precision": precision}
    for count in _token_counts(bundle.target(), x):
        inputs, given = operand(bundle, x, count, 256)
        result = bundle.linear(inputs, weights, None, offsets, **options)
        check(result, gemm.linear(given, exact, values(offsets)), _PRECISION_ERRORS.get(precision))


@case()
def batched_linear(bundle: Any, x: Activations, weight: Weights, packed: Flag, bias: FloatOrNone) -> None:
    inputs, given = operand(bundle, x, 2, 3, 256)
    weights, exact = _weights(bundle, weight, packed, 2, 24, 256)
    offsets = floats(bias, 2, 24)
    check(bundle.batched_linear(inputs, weights, offsets), gemm.batched_linear(given, exact, values(offsets)))


@case()
def grouped_linear(
    bundle: Any, x: Activations, weight: Weights, packed: Flag, bias: FloatOrNone, ids: Ids
) -> None:
    inputs, given = operand(bundle, x, 3, 256)
    weights, exact = _weights(bundle, weight, packed, 2, 24, 256)
    offsets, sizes = floats(bias, 2, 24), indices(ids, 1, 2)
    expected = gemm.grouped_linear(given, exact, sizes.numpy(), values(offsets))
    check(bundle.grouped_linear(inputs, weights, sizes, offsets), expected)


@case(layers=("FP8Experts",))
def moe(
    bundle: Any,
    x: Float,
    weight: Weights,
    packed: Flag,
    activation: Annotated[str, Option("silu", tuple(ACTIVATIONS))],
    scores: Float32,
    ids: Ids,
    precision: Annotated[str, Option("exact", PRECISIONS)],
) -> None:
    (w1, first), (w2, second) = (_weights(bundle, weight, packed, 2, rows, 128) for rows in (256, 128))
    inputs, weights, chosen = floats(x, 2, 128), floats(scores, 2, 2), indices(ids, [0, 1], [1, -1])
    expected = experts.moe(
        values(inputs), first, second, values(weights), chosen.numpy(), activation=activation
    )
    result = bundle.moe(inputs, w1, w2, weights, chosen, activation=activation, precision=precision)
    check(result, expected, _PRECISION_ERRORS.get(precision, _LOOSE))


@case()
def moe_route(
    bundle: Any,
    logits: Float32,
    score: Annotated[str, Option("softmax", tuple(SCORES))],
    bias: FloatOrNone,
    shape: Annotated[str, Option("128x1x8", re.compile(r"[1-9]\d{0,3}x[1-9]\d?x[1-9]\d{0,2}"))],
) -> None:
    count, groups, k = map(int, shape.split("x"))
    given, offsets = floats(logits, 2, count), floats(bias, count)
    options: Any = {"score": score, "groups": groups, "top_groups": -(-groups // 2)}
    weights, ids = bundle.moe_route(given, k, bias=offsets, **options)
    expected = experts.route(values(given), k, bias=values(offsets), **options)
    check(weights, expected[0])
    check_equal(ids, expected[1])


@case()
def moe_sort(bundle: Any, scores: Float32, ids: Ids) -> None:
    weights, chosen = floats(scores, 3, 2), indices(ids, [0, 3], [3, 1], [-1, 0])
    results = bundle.moe_sort(weights, chosen, 4, block_size=4)
    references: Any = experts.sort(values(weights), chosen.numpy(), 4)
    for result, expected in zip(results, references, strict=False):
        check_equal(result[: len(expected)], expected)


@case()
def sparse_mla(bundle: Any, q: MlaRows, kv: MlaRows, width: MlaWidth, heads: MlaHeads, ids: Ids) -> None:
    queries, pool, listed = floats(q, 1, heads, width), floats(kv, 9, width), indices(ids, [7, 2, -1, 4, 8])
    expected, _ = mla.attention(values(queries), mla.listed_rows(values(pool), listed.numpy()))
    check(bundle.sparse_mla(queries, pool, listed), expected, _LOOSE)


@case()
def paged_mla(bundle: Any, q: MlaRows, kv: MlaRows, width: MlaWidth, heads: MlaHeads, ids: Ids) -> None:
    queries, pool = floats(q, 1, heads, width), floats(kv, 3, 4, width)
    pages, offsets, last = indices(ids, 2, 0), indices(ids, 0, 2), indices(ids, 3)
    rows = mla.paged_rows(values(pool), pages.numpy(), offsets.numpy(), np.arange(2), last.numpy(), True)
    result = bundle.paged_mla(queries, pool, pages, offsets, last_page_lens=last)
    check(result, mla.attention(values(queries), rows)[0], _LOOSE)


@case()
def attention(
    bundle: Any,
    q: Float,
    width: Annotated[int, Option(128, range(1, 257))],
    group: Annotated[int, Option(4, range(1, 129))],
    page_size: Annotated[int, Option(0, range(1025))],
    ids: Ids,
) -> None:
    count = page_size or 5
    queries, (k, v) = floats(q, 1, 2, group, width), floats(q, 2, 1, count, 1, width)
    lengths = indices(ids, count)
    result = bundle.attention(
        queries, k, v, lengths=lengths, page_table=indices(ids, [0]) if page_size else None
    )
    check(result, gqa.attention(values(queries), values(k), values(v), lengths.numpy()), _LOOSE)


@case()
def varlen_attention(
    bundle: Any,
    q: Float,
    fp8: Flag,
    width: Annotated[int, Option(128, range(1, 257))],
    group: Annotated[int, Option(4, range(1, 129))],
    page_size: Annotated[int, Option(16, range(1, 1025))],
    sinks: FloatOrNone,
    softcap: Flag,
    ids: Ids,
) -> None:
    given = floats(q, 3, group, width), *floats("e4m3" if fp8 else q, 2, 3, page_size, 1, width)
    batch = indices(ids, 0, 2, 3), indices(ids, page_size + 1, 1), indices(ids, [2, 0], [1, -1])
    logits, cap = floats(sinks, group), 5.0 if softcap else None
    exact = *map(values, given), *map(stored, batch)
    expected = gqa.varlen_attention(*exact, window=7, sinks=values(logits), softcap=cap)
    check(bundle.varlen_attention(*given, *batch, window=7, sinks=logits, softcap=cap), expected, _LOOSE)


@case()
def store_kv(
    bundle: Any,
    x: Float,
    fp8: Flag,
    scaled: Flag,
    axes: Annotated[int, Option(4, (2, 3, 4))],
    ids: Ids,
) -> None:
    row, scale = (2, 16)[4 - axes :], 0.5 if scaled else 1.0
    pool, rows = floats("e4m3" if fp8 else x, 2, 4, *row), floats(x, 2, *row)
    expected = values(pool)
    expected[1, 2] = values((rows[0] / scale).to(pool.dtype))
    bundle.store_kv(pool, rows, indices(ids, 6, -1), scale=scale)
    check_equal(pool.double(), expected)


@case()
def append_kv(bundle: Any, x: Float, paged: Flag, ids: Ids) -> None:
    caches, new = floats(x, 2, 1, 4, 2, 16), floats(x, 2, 1, 2, 2, 16)
    expected = values(caches)
    expected[:, :, 1:3] = values(new)
    bundle.append_kv(*caches, *new, indices(ids, 1), page_table=indices(ids, [0]) if paged else None)
    check(caches, expected)


def _ragged_batch(ids: str) -> list[Any]:
    """The slots, query_indptr and lengths of a new sequence of two tokens, and of one in decode."""
    return [indices(ids, 1, 0), indices(ids, 0, 2, 3), indices(ids, 2, 9)]


@case()
def short_conv(
    bundle: Any, x: Float, taps: Annotated[int, Option(4, range(2, 9))], bias: FloatOrNone, ids: Ids
) -> None:
    given = [floats(x, 3, 32), floats(x, 32, taps), floats(x, 2, taps - 1, 32), *_ragged_batch(ids)]
    offsets = floats(bias, 32)
    expected, state = recurrent.short_conv(*map(stored, given), bias=values(offsets))
    check(bundle.short_conv(*given, bias=offsets), expected)
    check(given[2], state)


@case()
def gated_delta_rule(
    bundle: Any,
    q: Float,
    rates: Float32,
    width: Annotated[int, Option(128, range(1, 257))],
    group: Annotated[int, Option(2, range(1, 129))],
    ids: Ids,
) -> None:
    given = [*floats(q, 2, 3, 1, width), floats(q, 3, group, 16), *floats(q, 2, 3, group)]
    given += [*floats(rates, 2, group), state := floats("f32", 2, group, width, 16), *_ragged_batch(ids)]
    expected, new_state = recurrent.gated_delta_rule(*map(stored, given))
    check(bundle.gated_delta_rule(*given), expected)
    check(state, new_state)


@case()
def indexer_logits(bundle: Any, q: IndexerRows, width: IndexerWidth, ids: Ids) -> None:
    given = floats(q, 2, 4, width), floats(q, 9, width), fractions(9) + 0.5, floats("f32", 2, 4)
    starts, ends = indices(ids, 0, 0), indices(ids, 9, 9)
    expected = indexer.logits(*map(values, given), starts.numpy(), ends.numpy())  # type: ignore[call-arg]
    check(bundle.indexer_logits(*given, starts=starts, ends=ends), expected, _LOOSE)


@case()
def paged_indexer_logits(bundle: Any, q: IndexerRows, width: IndexerWidth, ids: Ids) -> None:
    given = floats(q, 1, 1, 4, width), floats(q, 3, 4, width), fractions(3, 4) + 0.5, floats("f32", 1, 4)
    table, lengths = indices(ids, [2, 0]), indices(ids, 8)
    expected = indexer.paged_logits(*map(values, given), table.numpy(), lengths.numpy())  # type: ignore[call-arg]
    check(bundle.paged_indexer_logits(*given, table, lengths), expected, _LOOSE)


@case()
def top_k_indices(bundle: Any, logits: Float32, ids: Ids) -> None:
    given, starts, ends = floats(logits, 1, 40), indices(ids, 3), indices(ids, 37)
    expected = indexer.top_k_indices(values(given), 5, starts.numpy(), ends.numpy())
    check_equal(bundle.top_k_indices(given, 5, starts=starts, ends=ends), expected)


@case()
def quantize(bundle: Any, x: Float, scheme: SchemeName, axes: Axes) -> None:
    given = floats(x, *(1,) * (axes - 2), 3, 256)
    check(bundle.quantize(given, scheme), values(given))


@case()
def dequantize(bundle: Any, scheme: SchemeName, axes: Axes) -> None:
    given, exact = operand(bundle, scheme, *(1,) * (axes - 2), 3, 256)
    check(given.dequantize(), exact)
    np.testing.assert_array_equal(*(stored(each.data).view(np.uint8) for each in (given.packed(), given)))


@case(layers=("RMSNorm",))
def rms_norm(bundle: Any, x: Float, residual: Flag, scheme: SchemeOrNone) -> None:
    given, weight, addend = floats(x, 2, 256), floats(x, 256), floats(x if residual else "none", 2, 256)
    result = bundle.rms_norm(given, weight, residual=addend, scheme=_scheme(scheme))
    total = rowwise.residual_sum(stored(given), stored(addend)) if residual else stored(given)
    check(result[0] if residual else result, rowwise.rms_norm(total, values(weight)))
    if residual:
        check(result[1], total.astype(np.float64))


@case(layers=("SiluAndMul",))
def silu_mul(bundle: Any, x: Float, scheme: SchemeOrNone) -> None:
    gate, up = floats(x, 2, 2, 256)
    check(bundle.silu_mul(gate, up, scheme=_scheme(scheme)), rowwise.silu_mul(values(gate), values(up)))


@case()
def rope(
    bundle: Any,
    x: Float,
    tables: Float32,
    interleaved: Flag,
    ids: Annotated[str, Option("i64", ("i32", "i64"))],
) -> None:
    given, positions = (floats(x, 2, 3, 48), *floats(tables, 2, 5, 16)), indices(ids, 4, 1)
    rows, cos, sin = map(values, given)
    expected = rowwise.rope(rows, cos, sin, positions.numpy(), interleaved=interleaved)
    check(bundle.rope(*given, positions, interleaved=interleaved), expected)


@case()
def sample(bundle: Any, logits: Float32, greedy: Flag) -> None:
    given, (uniforms, temperature, top_p, min_p) = floats(logits, 2, 300), fractions(4, 2)
    options = {"temperature": temperature, "top_k": indices("i32", 0, 9), "top_p": top_p, "min_p": min_p / 4}
    tokens = bundle.sample(given) if greedy else bundle.sample(given, uniforms, **options)
    for row, token in enumerate(tokens.tolist()):
        own = {"temperature": 0} if greedy else {name: each[row].item() for name, each in options.items()}
        wanted = sampling.probabilities(values(given)[row], **own)
        np.testing.assert_array_less(sampling.draw_error(wanted, uniforms[row].item(), token), 1e-5)


@case()
def penalize(bundle: Any, logits: Float32, ids: Ids) -> None:
    given, tokens, counts = floats(logits, 1, 40), indices(ids, [3, -1, 39]), indices(ids, [2, 0, 0])
    factors = dict(zip(("repetition", "presence", "frequency"), fractions(3, 1) + 1, strict=True))
    expected = sampling.penalize(
        values(given), tokens.numpy(), counts.numpy(), *map(values, factors.values())
    )
    check(bundle.penalize(given, tokens, counts, **factors), expected)


@case()
def gather_scale(bundle: Any, x: Float, scores: Float32, scheme: SchemeOrNone, ids: Ids) -> None:
    given, picks, factors = floats(x, 3, 256), indices(ids, 2, 0), floats(scores, 2)
    expected = rowwise.gather_scale(values(given), picks.numpy(), values(factors))
    check(bundle.gather_scale(given, picks, factors, scheme=_scheme(scheme)), expected)


@case()
def scatter_add(bundle: Any, x: Float, ids: Ids) -> None:
    out, given, picks = floats(x, 2, 64), floats(x, 3, 64), indices(ids, 1, -1, 1)
    expected = rowwise.scatter_add(values(out), values(given), picks.numpy())
    bundle.scatter_add(out, given, picks)
    check(out, expected)
