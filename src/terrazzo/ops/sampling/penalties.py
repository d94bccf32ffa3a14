"""`tz.ops.penalize`: what changes logits before a token is drawn from them."""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import INDICES, check_optional
from terrazzo.ops.rowwise.rows import MAX_GRID_Y, Stored, store_rows

_WORD_BITS = 32


@tz.function
def _is_allowed(words: tz.Tensor, tokens: tz.Value) -> tz.Value:
    return (words[tokens >> 5] >> (tokens & (_WORD_BITS - 1)).to(tz.int32)) & 1 != 0


class _Allowed(NamedTuple):
    """The logits, with -inf for the tokens that are not allowed, as a `RowSource`."""

    logits: Stored
    allowed: tz.Tensor | None

    @tz.function
    def row(self, at: tz.Index) -> "_Allowed":
        return _Allowed(self.logits.row(at), None if self.allowed is None else self.allowed[at])

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        tile = self.logits.values(start, width).to(tz.float32)
        if self.allowed is None:
            return tile
        return tz.where(_is_allowed(self.allowed, tz.span(start, width)), tile, -math.inf)

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        """Prefetch nothing, since a row is long, and read in order."""


@tz.kernel
def _penalize(
    logits: tz.Tensor,
    tokens: tz.Tensor,
    counts: tz.Tensor,
    factors: tuple[tz.Tensor | None, ...],
    bias: tz.Tensor | None,
    allowed: tz.Tensor | None,
    out: tz.Tensor,
) -> None:
    b, V = tz.program_id(0), logits.shape[1]
    repetition, presence, frequency = [
        neutral if each is None else each[b].to(tz.float32)
        for each, neutral in zip(factors, (1.0, 0.0, 0.0), strict=True)
    ]
    tz.require(repetition > 0, f"repetition[{b}] is {repetition}; it should be above 0")
    threads = tz.target().threads
    for i in range(
        tz.program_id(1) * threads + tz.thread_id(), tokens.shape[1], tz.num_programs(1) * threads
    ):
        token, count = tokens[b, i].to(tz.int64), counts[b, i]
        tz.require(token < V, f"tokens[{b}, {i}] is {token}; there are {V} logits")
        if 0 <= token < V and (allowed is None or _is_allowed(allowed[b], token)):
            logit = logits[b, token].to(tz.float32)
            if count >= 0:
                logit = logit / repetition if logit > 0 else logit * repetition
            if count > 0:
                logit -= presence + frequency * count.to(tz.float32)
            out[b, token] = logit if bias is None else logit + bias[b, i]


@tz.program
def penalize_program(
    logits: tz.Tensor,
    tokens: tz.Tensor,
    counts: tz.Tensor,
    repetition: tz.Tensor | None,
    presence: tz.Tensor | None,
    frequency: tz.Tensor | None,
    bias: tz.Tensor | None,
    allowed: tz.Tensor | None,
    out: tz.Tensor,
) -> None:
    store_rows(_Allowed(Stored(logits), allowed), out, is_narrow=True)
    parts = (
        tz.clamp(tz.cdiv(tokens.shape[1], tz.target().threads), 1, MAX_GRID_Y) if tz.target().is_gpu else 1
    )
    _penalize[logits.shape[0], parts](
        logits, tokens, counts, (repetition, presence, frequency), bias, allowed, out
    )


@tz.operator
def penalize(
    logits: Operand,
    tokens: Operand,
    counts: Operand,
    *,
    repetition: Operand | None = None,
    presence: Operand | None = None,
    frequency: Operand | None = None,
    bias: Operand | None = None,
    allowed: Operand | None = None,
) -> Operand:
    """Apply the repetition, presence and frequency penalties, then a bias, then a mask of allowed tokens.

    Args:
        logits: [B, V], in float32, bfloat16 or float16.
        tokens: [B, n], in int32 or int64: the distinct tokens that each row changes. Negative ones pad.
        counts: [B, n]: how often each has been generated; 0 for a token that is only in the prompt, and -1
            for one that is listed only for its bias.
        repetition: [B]. For counts from 0 up, it divides a positive logit and multiplies a negative one.
        presence: [B], subtracted where the count is positive.
        frequency: [B], subtracted once for each count.
        bias: [B, n], added to the listed tokens' logits.
        allowed: [B, ceil(V / 32)] in int32. Token t is -inf unless bit `t % 32` of word `t // 32` is set.

    Returns:
        New logits, [B, V] in float32.
    """
    B, V = logits.check("B", "V").shape
    counts.check(*tokens.check(B, "n", dtypes=INDICES).shape, dtypes=INDICES)
    for each in (repetition, presence, frequency):
        check_optional(each, B)
    check_optional(bias, *tokens.shape)
    check_optional(allowed, B, (V + _WORD_BITS - 1) // _WORD_BITS, dtypes=[tz.int32])
    out = logits.empty((B, V), tz.float32)
    penalize_program(logits, tokens, counts, repetition, presence, frequency, bias, allowed, out)
    return out
