"""The log-softmax of a few chosen tokens, without storing that of the whole vocabulary."""

import math

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import INDICES
from terrazzo.ops.sampling.logits import THREADS, best_logits, total_weight


@tz.kernel
def _token_logprobs(logits: tz.Tensor, tokens: tz.Tensor, out: tz.Tensor) -> None:
    tz.set_workgroup(THREADS)
    b = tz.program_id(0)
    row, best = logits[b], tz.max(best_logits(logits[b]))
    log_total = tz.log(total_weight(row, best))
    for start in range(0, tokens.shape[1], tz.target().threads):
        listed = tz.span(start, tz.target().threads)
        out[b, listed] = row.load(tokens[b, listed], math.nan).to(tz.float32) - best - log_total


@tz.operator
def token_logprobs(logits: Operand, tokens: Operand) -> Operand:
    """`log_softmax(logits[b])[tokens[b, i]]` as float32 [B, n]; NaN for a token outside the row."""
    B, _ = logits.check("B", "V").shape
    out = logits.empty(tokens.check(B, "n", dtypes=INDICES).shape, tz.float32)
    _token_logprobs[B](logits, tokens, out)
    return out
