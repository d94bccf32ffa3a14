"""What lies between a layer's projections and its attention, in one launch: RoPE, and the cache's update."""

from typing import Any

import terrazzo as tz
from terrazzo.ops.inputs import Input
from terrazzo.ops.rowwise.rotary.program import copy_heads, rotate_heads, split_pairs
from terrazzo.ops.rowwise.rows import THREADS, my_share, workgroups_for


@tz.kernel
def _rotate_and_append(
    news: Any,
    caches: Any,
    prefix: tz.Tensor | None,
    out: tz.Tensor,
    angles: Any,
    start: tz.Tensor,
    interleaved: tz.Const[bool],
) -> None:
    tz.set_workgroup(THREADS)
    (q, k, v), (k_cache, v_cache), (cos, sin, rows) = news, caches, angles
    (sequences, tokens, _, width), pairs = q.shape, cos.shape[1]
    first, last = my_share(sequences * tokens)
    for number in range(first, last):
        sequence, token = divmod(number, tokens)
        row, slot, result = rows[number], start[0] + token, out[sequence, token]
        for source, destination in (q, result[:, result.shape[1] - width :]), (k, k_cache[sequence, slot]):
            old, new = (
                split_pairs(source[sequence, token], pairs, interleaved),
                split_pairs(destination, pairs),
            )
            rotate_heads(old, new, cos[row], sin[row])
        copy_heads(v[sequence, token], v_cache[sequence, slot])
        if prefix is not None:
            copy_heads(prefix[sequence, token], result)


@tz.program
def _program(
    q: tz.Tensor,
    k: tz.Tensor,
    v: tz.Tensor,
    k_cache: tz.Tensor,
    v_cache: tz.Tensor,
    prefix: tz.Tensor | None,
    out: tz.Tensor,
    cos: tz.Tensor,
    sin: tz.Tensor,
    rows: tz.Tensor,
    start: tz.Tensor,
    interleaved: tz.Const[bool],
) -> None:
    sequences, tokens, heads, width = q.shape
    tz.require(
        width == k.shape[3] == 2 * cos.shape[1]
        and cos.shape == sin.shape
        and k.shape[2:] == k_cache.shape[2:]
        and v.shape[2:] == v_cache.shape[2:],
        f"q {q.shape}, k {k.shape} and v {v.shape} do not match cos {cos.shape} and the caches",
    )
    _rotate_and_append[workgroups_for(sequences * tokens, sequences * tokens * heads * width)](
        (q, k, v), (k_cache, v_cache), prefix, out, (cos, sin, rows), start, interleaved
    )


def rotate_and_append(
    news: tuple[Any, Any, Any],
    caches: tuple[Any, Any],
    angles: tuple[Any, Any, Any],
    start: Any,
    *,
    interleaved: bool = False,
    prefix: Any = None,
) -> Any:
    """Gives the rotated q. The rotated k, and v, go into the caches from the place that `start`, [1], holds.

    `news` is q, k and v, each [B, T, heads, width]. `angles` is cos, sin and positions, as `rope` takes them,
    with the positions flat. Whole heads are rotated. `interleaved` is of q and k alone: results always have
    the first of every pair, then the second. `prefix` has features that go before each head of the result.
    """
    queries = Input(news[0], "q")
    width = queries.shape[3] + (0 if prefix is None else prefix.shape[3])
    out = queries.empty((*queries.shape[:3], width), queries.dtype)
    _program(*news, *caches, prefix, out, *angles, start, interleaved)
    return queries.result(out)
