"""`tz.ops.gather_scale` and `tz.ops.scatter_add`."""

from typing import Any, Unpack

from terrazzo.formats import Scheme
from terrazzo.ops.fused_moe.arguments import read_live_tokens
from terrazzo.ops.inputs import INDICES, Input
from terrazzo.ops.quantization.results import Options, Result
from terrazzo.ops.rowwise.tokens.program import gather_scale_program, scatter_add_program
from terrazzo.ops.writing import prepare_writes


def gather_scale(
    x: Any,
    indices: Any,
    scores: Any = None,
    *,
    expert_ids: Any = None,
    live_tokens: Any = None,
    out_dtype: Any = None,
    scheme: str | Scheme | None = None,
    **options: Unpack[Options],
) -> Any:
    """Row i of the result is `x[indices[i]] * scores[i]`, for x of shape [T, D] and N indices.

    With `expert_ids`, [N], `scores` is [T, E] and the factor is `scores[indices[i], expert_ids[i]]`. A row
    is zeros if its index or expert is negative, or if it is not among the first `live_tokens`, a tensor of
    one integer. The result has `out_dtype`, by default x's. With a `scheme`, and any options of
    `tz.quantize`, it is a QuantizedTensor of the float32 values.
    """
    rows = Input(x, "x").with_shape("T", "D").without_gradient()
    picks = Input(indices, "indices", INDICES).with_shape("N")
    if expert_ids is not None:
        if scores is None:
            raise ValueError("expert_ids is given, but there are no scores for it to pick from")
        expert_ids = Input(expert_ids, "expert_ids", INDICES).with_shape(*picks.shape).tensor
    if scores is not None:
        shape: tuple[int | str, ...] = picks.shape if expert_ids is None else (rows.shape[0], "E")
        scores = Input(scores, "scores").with_shape(*shape).without_gradient().tensor
    result = Result(rows, (*picks.shape, rows.shape[1]), out_dtype, scheme, options)
    live = read_live_tokens(live_tokens)
    gather_scale_program(rows.tensor, picks.tensor, scores, expert_ids, live, *result.for_matrices())
    return result.finished()


def scatter_add(out: Any, x: Any, indices: Any, *, live_tokens: Any = None) -> None:
    """`out[indices[i]] += x[i]`, in place, for out of shape [T, D] and x of shape [N, D].

    Each row is summed in float32, in the order of i, and rounded once. A row of x is skipped if its index is
    negative, or if it is not among the first `live_tokens`, a tensor of one integer.
    """
    totals = Input(out, "out").with_shape("T", "D")
    rows = Input(x, "x").with_shape("N", totals.shape[1]).without_gradient()
    picks = Input(indices, "indices", INDICES).with_shape(rows.shape[0])
    live = read_live_tokens(live_tokens)
    prepare_writes({"out": out}, {"x": x, "indices": indices, "live_tokens": live})
    scatter_add_program(totals.tensor, rows.tensor, picks.tensor, live)
