"""The log-softmax of a few chosen tokens, without storing that of the whole vocabulary."""

import math

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import INDICES
from terrazzo.ops.sampling.logits import best_logit, load_logits, tile_width


@tz.kernel
def _token_logprobs(logits: tz.Tensor, tokens: tz.Tensor, out: tz.Tensor) -> None:
    b = tz.program_id(0)
    row, best, sums = logits[b], best_logit(logits[b]), tz.zeros(tile_width())
    for start in range(0, row.shape[0], tile_width()):
        sums += tz.exp(load_logits(row, start) - best)
    log_total = tz.log(tz.sum(sums))
    for i in range(tz.thread_id(), tokens.shape[1], tz.target().threads):
        token = tokens[b, i]
        out[b, i] = row[token].to(tz.float32) - best - log_total if 0 <= token < row.shape[0] else math.nan


@tz.operator
def token_logprobs(logits: Operand, tokens: Operand) -> Operand:
    """`log_softmax(logits[b])[tokens[b, i]]` as float32 [B, n]; NaN for a token outside the row."""
    B, _ = logits.check("B", "V").shape
    out = logits.empty(tokens.check(B, "n", dtypes=INDICES).shape, tz.float32)
    _token_logprobs[B](logits, tokens, out)
    return out
