"""Rotary position embeddings: `tz.ops.rope`, and a form of it that also writes a paged KV cache."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.host.operands import FLOATS, Operand
from terrazzo.ops.checks import INDICES, check_optional, finite_number, flag
from terrazzo.ops.packing import CACHE_LINE
from terrazzo.ops.rowwise.heads import (
    HeadShare,
    copy_heads,
    head_groups,
    head_tile,
    locate_slot,
    overflow_to_nan,
)
from terrazzo.ops.rowwise.rows import THREADS, my_share, workgroups_for

_SLOTS_AHEAD = 2


class _Pairs(NamedTuple):
    """The first so many pairs of features of each of a token's heads, [H, D]."""

    heads: tz.Tensor
    pairs: tz.Index
    interleaved: bool

    @tz.function
    def _side(self, side: int) -> tz.Tensor:
        """View the first feature of each pair, or the second, as [H, pairs]."""
        if self.interleaved:
            return self.heads[:, side : 2 * self.pairs : 2]
        return self.heads[:, side * self.pairs : (side + 1) * self.pairs]

    @tz.function
    def load(self, head: tz.Index, start: tz.Index) -> list[tz.Tile]:
        height, width = head_tile()
        if self.interleaved and tz.target().is_gpu:  # a thread loads both sides in one vector
            both = self.heads[:, : 2 * self.pairs][tz.span(head, height), tz.span(2 * start, 2 * width)]
            return [both.reshape(height, width, 2)[:, :, side] for side in (0, 1)]
        return [self._side(side)[tz.span(head, height), tz.span(start, width)] for side in (0, 1)]

    @tz.function
    def store(self, head: tz.Index, start: tz.Index, sides: list[tz.Tile]) -> None:
        height, width = head_tile()
        if self.interleaved and tz.target().is_gpu:
            both = tz.stack(sides, 2).reshape(height, 2 * width)
            self.heads[:, : 2 * self.pairs][tz.span(head, height), tz.span(2 * start, 2 * width)] = both
        else:
            for side, values in enumerate(sides):
                self._side(side)[tz.span(head, height), tz.span(start, width)] = values


@tz.function
def _rotate_token(
    x: tz.Tensor,
    out: tz.Tensor,
    cos: tz.Tensor,
    sin: tz.Tensor,
    interleaved: tuple[bool, bool],
    share: HeadShare,
    divisor: float | None = None,
) -> None:
    """Rotate the first features of x's heads, and copy the rest. `interleaved` is for x, and for `out`."""
    pairs, width, (top, step) = cos.shape[0], head_tile()[1], share.tops()
    old, new = _Pairs(x, pairs, interleaved[0]), _Pairs(out, pairs, interleaved[1])
    for head in range(top, x.shape[0], step):
        for start in range(0, pairs, width):
            a, b = old.load(head, start)
            cosines, sines = cos[tz.span(start, width)][None, :], sin[tz.span(start, width)][None, :]
            if divisor is not None:
                a, b = a.to(tz.float32) / divisor, b.to(tz.float32) / divisor
            rotated = a * cosines - b * sines, b * cosines + a * sines
            new.store(head, start, [overflow_to_nan(each, x, out) for each in rotated])
    copy_heads(x[:, 2 * pairs :], out[:, 2 * pairs :], divisor, is_key=True, share=share)


@tz.function
def _check_pairs(cos: tz.Tensor, width: tz.Index) -> None:
    pairs = cos.shape[1]
    tz.require(
        2 * pairs <= width, f"cos has {pairs} columns; heads {width} wide have only {width // 2} pairs"
    )


@tz.kernel
def _rotate(
    x: tz.Tensor,
    cos: tz.Tensor,
    sin: tz.Tensor,
    positions: tz.Tensor,
    out: tz.Tensor,
    interleaved: tz.Const[bool],
) -> None:
    tz.set_workgroup(THREADS)
    known, share = (
        cos.shape[0],
        HeadShare(tz.program_id(1), tz.num_programs(1)) if tz.target().is_gpu else HeadShare(),
    )
    first, last = my_share(x.shape[0])
    for token in range(first, last):
        position = positions[token]
        tz.require(0 <= position < known, f"positions holds {position}; cos and sin have {known} rows")
        _rotate_token(x[token], out[token], cos[position], sin[position], (interleaved, interleaved), share)


@tz.program
def rope_program(
    x: tz.Tensor,
    cos: tz.Tensor,
    sin: tz.Tensor,
    positions: tz.Tensor,
    out: tz.Tensor,
    interleaved: tz.Const[bool],
) -> None:
    tokens, heads, width = x.shape
    _check_pairs(cos, width)
    workgroups = workgroups_for(tokens, tokens * heads * width)
    _rotate[workgroups, head_groups(heads)](x, cos, sin, positions, out, interleaved)


@tz.operator
def rope(x: Operand, cos: Operand, sin: Operand, positions: Operand, *, interleaved: bool = False) -> Operand:
    """Rotary position embedding: rotate the first R features of each head, and copy the rest.

    Args:
        x: [..., H, D], in float32, bfloat16 or float16.
        cos: The table of cosines, [P, R / 2], with R at most D.
        sin: The table of sines, of the same shape.
        positions: For each token, [...], its row of the tables, as int32 or int64.
        interleaved: Whether feature 2i pairs with 2i + 1. By default i pairs with i + R / 2, as in Llama.

    Returns:
        A new tensor of x's shape and dtype.
    """
    x.check(..., "H", "D")
    sin.check(*cos.check("P", "R / 2").shape)
    positions.check(*x.shape[:-2], dtypes=INDICES)
    out, interleaved = x.empty(x.shape), flag(interleaved, "interleaved")
    rope_program(x.flatten(2), cos, sin, positions.flatten(0), out.flatten(2), interleaved)
    return out


@tz.function
def _prefetch_slot(pools: tuple[tz.Tensor, ...], slots: tz.Tensor, token: tz.Index) -> None:
    """A token's rows lie far apart and are in no cache. A CPU's stores would miss on them one at a time."""
    page, within = divmod(slots[token].to(tz.int64), max(pools[0].shape[1], 1))
    for pool in pools:
        for head in range(pool.shape[2]):
            for column in range(0, pool.shape[3], CACHE_LINE // pool.dtype.itemsize):
                tz.prefetch(pool, (page, within, head, column))


@tz.kernel
def _rotate_and_store(
    qkv: tuple[tz.Tensor, ...],
    pools: tuple[tz.Tensor, ...],
    angles: tuple[tz.Tensor, ...],
    slots: tz.Tensor,
    prefix: tz.Tensor | None,
    out: tz.Tensor,
    k_scale: float | None,
    v_scale: float | None,
    q_groups: int,
    interleaved: tz.Const[bool],
) -> None:
    """On a GPU, the first `q_groups` along the grid's second axis share q, and the rest k and v."""
    tz.set_workgroup(THREADS)
    takes_q, takes_kv, q_share, kv_share = True, True, HeadShare(), HeadShare()
    if tz.target().is_gpu:
        group, kv_groups = tz.program_id(1), tz.num_programs(1) - q_groups
        takes_q, takes_kv = group < q_groups, group >= q_groups
        q_share, kv_share = HeadShare(group, q_groups), HeadShare(group - q_groups, kv_groups)
    (q, k), k_pool, (cos, sin, q_cos, q_sin) = qkv[:2], pools[0], angles
    first, last = my_share(q.shape[0])
    if not tz.target().is_gpu:
        for token in range(first, min(first + _SLOTS_AHEAD, last)):
            _prefetch_slot(pools, slots, token)
    for token in range(first, last):
        if not tz.target().is_gpu and token + _SLOTS_AHEAD < last:
            _prefetch_slot(pools, slots, token + _SLOTS_AHEAD)
        if takes_q:
            rotated = out[token, :, out.shape[2] - q.shape[2] :]
            _rotate_token(q[token], rotated, q_cos[token], q_sin[token], (interleaved, False), q_share)
            if prefix is not None:
                copy_heads(prefix[token], out[token], share=q_share)
        if takes_kv:
            page, within = locate_slot(k_pool, slots, token)
            if page >= 0:
                keys = k[token], k_pool[page, within]
                _rotate_token(*keys, cos[token], sin[token], (interleaved, False), kv_share, k_scale)
                if len(pools) == 2:
                    copy_heads(qkv[2][token], pools[1][page, within], v_scale, share=kv_share)


@tz.program
def _rotate_and_store_program(
    qkv: tuple[tz.Tensor, ...],
    pools: tuple[tz.Tensor, ...],
    angles: tuple[tz.Tensor, ...],
    slots: tz.Tensor,
    prefix: tz.Tensor | None,
    out: tz.Tensor,
    k_scale: float | None,
    v_scale: float | None,
    interleaved: tz.Const[bool],
) -> None:
    tokens, heads, width = qkv[0].shape
    _check_pairs(angles[0], width)
    workgroups = workgroups_for(tokens, tokens * heads * width)
    q_groups, kv_groups = head_groups(heads), head_groups(qkv[1].shape[1]) if tz.target().is_gpu else 0
    _rotate_and_store[workgroups, q_groups + kv_groups](
        qkv, pools, angles, slots, prefix, out, k_scale, v_scale, q_groups, interleaved
    )


@tz.operator(mutates="pools")
def rotate_and_store(
    qkv: tuple[Operand, ...],
    pools: tuple[Operand, ...],
    angles: tuple[Operand, Operand],
    slots: Operand,
    *,
    interleaved: bool = False,
    prefix: Operand | None = None,
    q_angles: tuple[Operand, Operand] | None = None,
    scales: tuple[float, float] = (1.0, 1.0),
) -> Operand:
    """RoPE and the update of a paged KV cache, in one launch. Returns the rotated q.

    Args:
        qkv: q, k and perhaps v, each [T, heads, width]. The first R features of q and k are rotated.
        pools: The pools of k and any v, [pages, page size, heads, width], in floats or FP8 (saturating).
            Where a float32 key overflows a pool of float16, NaN is stored.
        angles: Each token's cosines and sines, [T, R / 2].
        slots: [T], the row that each token writes, counted through a pool, or -1 for none.
        interleaved: Whether q and k pair feature 2i with 2i + 1. Results always pair i with i + R / 2.
        prefix: [T, heads, n], features to put before each head of the result.
        q_angles: The cosines and sines of q, if they differ from k's.
        scales: What k and v are divided by: the `k_scale` and `v_scale` of `varlen_attention`.
    """
    q, tables = qkv[0], (*angles, *(q_angles or angles))
    T, H, D = q.check("T", "heads", "width").shape
    pages = pools[0].check("pages", "page size", "heads", D, dtypes=None).shape[:2]
    for new, pool in zip(qkv[1:], pools, strict=True):
        pool.check(*pages, *new.check(T, "heads", "width").shape[1:], dtypes=(*FLOATS, tz.float8_e4m3fn))
    for table in tables:
        table.check(*tables[0].check(T, "R / 2").shape)
    slots.check(T, dtypes=INDICES)
    check_optional(prefix, T, H, "n")
    out = q.empty((T, H, D + (0 if prefix is None else prefix.shape[2])))
    k_scale, v_scale = (None if scales == (1, 1) else finite_number(each, "scales", 1e-30) for each in scales)
    _rotate_and_store_program(
        qkv, pools, tables, slots, prefix, out, k_scale, v_scale, flag(interleaved, "interleaved")
    )
    return out
