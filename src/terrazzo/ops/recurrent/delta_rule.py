"""`tz.ops.gated_delta_rule`, the recurrence of Gated DeltaNet.

A state's columns do not interact, so a strip of them stays in the L1 cache, or in a GPU's registers, while a
sequence's tokens pass in turn. That takes about as many multiply-adds as the chunked form, and gives the
same bits however the sequence is cut into calls.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.host.operands import Operand, surely
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH, tile_width
from terrazzo.ops.checks import finite_number, warn_of_strided_cache
from terrazzo.ops.recurrent.sequences import Sequences, check_sequences
from terrazzo.ops.rowwise.rows import MAX_GRID_Y, THREADS, my_share, prefetch_tile, workgroups_for

_NORM_EPS = 1e-6
_GATES_AT_ONCE = 16
# Below this, exp is subnormal, which some CPUs multiply slowly.
_LEAST_LOG_DECAY = -87.0
_GPU_STRIP, _DECODE_STRIP = 32, 128
_SCAN_THREADS = 128
_PREFETCH_TOKENS = 2


class _Steps(NamedTuple):
    """What the recurrence reads, in float32: unit q and k, [key heads, T, Dk], and the gates, [H, T]."""

    q: tz.Tensor
    k: tz.Tensor
    decay: tz.Tensor
    beta: tz.Tensor

    @tz.function
    def of_head(self, head: tz.Index, group: int) -> "_Steps":
        """One value head's, without bounds checks."""
        key_head = head // group
        return _Steps(
            *[each.unchecked()[at] for each, at in zip(self, (key_head, key_head, head, head), strict=True)]
        )


@tz.function
def _softplus(x: tz.Tile) -> tz.Tile:
    """`log(1 + exp(x))`. The quotient undoes the rounding of the sum, which would skew slow decays."""
    small = tz.exp(-abs(x))
    rounded = (1 + small) - 1
    return tz.maximum(x, 0.0) + tz.where(rounded == 0, small, tz.log(1 + small) * (small / rounded))


@tz.function
def _member(heads: tz.Tensor, index: tz.Index, group: int) -> tz.Tensor:
    """View the `index`-th value head of each key head, in a tensor [H] or [key heads, group]."""
    return heads[:, index] if heads.ndim == 2 else heads[index::group]


@tz.kernel
def _prepare(
    qk: tuple[tz.Tensor, ...],
    gates: tuple[tz.Tensor, ...],
    scale: float,
    steps: _Steps,
    Dk: tz.Const[int],
    group: tz.Const[int],
) -> None:
    """Normalise q and k, and compute the gates, for all tokens in parallel."""
    tz.set_workgroup(THREADS)
    (q, k), (a, b, a_log, dt_bias), features = qk, gates, tz.span(0, tile_width(Dk))
    first, last = my_share(q.shape[0])
    for token in range(first, last):
        for head in range(tz.program_id(1), q.shape[1], tz.num_programs(1)):
            for source, unit, gain in (q, steps.q, scale), (k, steps.k, 1.0):
                x = source[token, head, features].to(tz.float32)
                unit[head, token, features] = x * (tz.rsqrt(tz.sum(x * x) + _NORM_EPS) * gain)
        for index in range(tz.num_programs(1) - 1 - tz.program_id(1), group, tz.num_programs(1)):
            for top in range(0, q.shape[1], _GATES_AT_ONCE):
                heads = tz.span(top, _GATES_AT_ONCE)
                dt, logit, log_rate, offset = [
                    _member(each, index, group)[heads].to(tz.float32)
                    for each in (a[token], b[token], a_log, dt_bias)
                ]
                log_decay = -tz.exp(log_rate) * _softplus(dt + offset)
                decay = tz.where(log_decay < _LEAST_LOG_DECAY, 0.0, tz.exp(log_decay))
                _member(steps.decay[:, token], index, group)[heads] = decay
                _member(steps.beta[:, token], index, group)[heads] = tz.sigmoid(logit)


@tz.function
def _scan_in_cache(
    steps: _Steps, v: tz.Tensor, state: tz.Tensor, out: tz.Tensor, extent: tuple[tz.Index, ...], Dk: int
) -> None:
    """One head on a CPU. A single pass over a strip updates it, and multiplies it by q and by the next k."""
    (start, stop, has_past), width = extent, tz.target().vector_bytes // 4 * (tz.target().registers // 8)
    q, k = steps.q, steps.k
    # A copy, since the rows of a state, a power of two apart, would share a few of the cache's sets.
    strip, whole = tz.private((Dk, width), tz.float32).unchecked(), tz.lanes(0, width)
    zeros = tz.splat(0.0, width, tz.float32)
    for left in range(0, v.shape[1], width):
        columns, recalled = tz.lanes(left, width), zeros
        for i in range(Dk):
            row = state[i, columns] if has_past else zeros
            strip[i, whole], recalled = row, tz.fma(k[start, i], row, recalled)
        for token in range(start, stop):
            for each in v, out:
                prefetch_tile(each, token + _PREFETCH_TOKENS, left, width)
            decay, following = steps.decay[token], min(token + 1, stop - 1)
            delta = (v[token, columns] - recalled * decay) * steps.beta[token]
            result, recalled = zeros, zeros
            for i in range(Dk):
                row = tz.fma(strip[i, whole], decay, k[token, i] * delta)
                strip[i, whole] = row
                result, recalled = tz.fma(q[token, i], row, result), tz.fma(k[following, i], row, recalled)
            out[token, columns] = result
        for i in range(Dk):
            state[i, columns] = strip[i, whole]


@tz.function
def _decode_in_place(
    steps: _Steps, v: tz.Tensor, state: tz.Tensor, out: tz.Tensor, token: tz.Index, Dk: int
) -> None:
    """`_scan_in_cache` for one token, bit for bit. Memory bounds it, so it streams through whole rows."""
    q, k, decay = steps.q[token], steps.k[token], steps.decay[token]
    state, zeros = state.unchecked(), tz.splat(0.0, _DECODE_STRIP, tz.float32)
    for left in range(0, v.shape[1], _DECODE_STRIP):
        columns, recalled, result = tz.lanes(left, _DECODE_STRIP), zeros, zeros
        for i in range(Dk):
            recalled = tz.fma(k[i], state[i, columns], recalled)
        delta = (v[token, columns] - recalled * decay) * steps.beta[token]
        for i in range(Dk):
            row = tz.fma(state[i, columns], decay, k[i] * delta)
            state[i, columns], result = row, tz.fma(q[i], row, result)
        out[token, columns] = result


@tz.function
def _load_step(
    steps: _Steps, v: tz.Tensor, token: tz.Index, rows: tz.Span, columns: tz.Span
) -> tuple[Any, ...]:
    return (steps.k[token, rows], v[token, columns], steps.decay[token], steps.beta[token])


@tz.function
def _scan_in_registers(
    steps: _Steps, v: tz.Tensor, state: tz.Tensor, out: tz.Tensor, extent: tuple[tz.Index, ...], Dk: int
) -> None:
    """One strip of one head on a GPU. Each token's operands are loaded while the last one is applied."""
    start, stop, has_past = extent
    rows, columns = tz.span(0, tile_width(Dk)), tz.span(tz.program_id(1) * _GPU_STRIP, _GPU_STRIP)
    strip = tz.where(has_past, state[rows, columns], 0.0)
    following = _load_step(steps, v, start, rows, columns)
    for token in range(start, stop):
        q, (k, values, decay, beta) = steps.q[token, rows], following
        following = _load_step(steps, v, min(token + 1, stop - 1), rows, columns)
        strip *= decay
        delta = (values - tz.sum(k[:, None] * strip, axis=0)) * beta
        strip = tz.fma(k[:, None], delta[None, :], strip)
        out[token, columns] = tz.sum(q[:, None] * strip, axis=0)
    state[rows, columns] = strip


@tz.kernel
def _scan(
    steps: _Steps,
    v: tz.Tensor,
    state: tz.Tensor,
    sequences: Sequences,
    out: tz.Tensor,
    Dk: tz.Const[int],
    group: tz.Const[int],
) -> None:
    tz.set_workgroup(_SCAN_THREADS)
    # Neighbouring workgroups take different sequences, which spreads a long prefill over the cores.
    head, sequence = divmod(tz.program_id(0), sequences.slots.shape[0])
    start, stop, has_past = extent = sequences.extent(sequence)
    if start >= stop:
        return
    operands = steps.of_head(head, group), v[:, head], state[sequences.slots[sequence], head], out[:, head]
    if tz.target().is_gpu:
        _scan_in_registers(*operands, extent, Dk)
    elif stop - start == 1 and has_past and v.shape[2] % _DECODE_STRIP == 0:
        _decode_in_place(*operands, start, Dk)
    else:
        _scan_in_cache(*operands, extent, Dk)


@tz.program
def gated_delta_rule_program(
    q: tz.Tensor,
    k: tz.Tensor,
    v: tz.Tensor,
    a: tz.Tensor,
    b: tz.Tensor,
    a_log: tz.Tensor,
    dt_bias: tz.Tensor,
    state: tz.Tensor,
    slots: tz.Tensor,
    query_indptr: tz.Tensor,
    lengths: tz.Tensor,
    out: tz.Tensor,
    scale: float,
    width: tz.Const[int],
    group: tz.Const[int],
) -> None:
    """The operator has checked the shapes. `width` is Dk, and `group` the value heads of a key head."""
    (T, H, Dv), key_heads = v.shape, k.shape[1]
    sequences = Sequences(slots, query_indptr, lengths, T)
    sequences.check(state.shape[0])
    shapes = [(key_heads, T, tile_width(width))] * 2 + [(H, T)] * 2
    steps = _Steps(*[tz.workspace(shape, tz.float32) for shape in shapes])
    gates = a, b, a_log, dt_bias
    grid = (
        workgroups_for(T, 2 * T * key_heads * width),
        min(key_heads + group, MAX_GRID_Y) if tz.target().is_gpu else 1,
    )
    _prepare[grid]((q, k), gates, scale, steps, width, group)
    strips = tz.cdiv(Dv, _GPU_STRIP) if tz.target().is_gpu else 1
    _scan[slots.shape[0] * H, strips](steps, v, state, sequences, out, width, group)


@tz.operator(mutates="state")
def gated_delta_rule(
    q: Operand,
    k: Operand,
    v: Operand,
    a: Operand,
    b: Operand,
    a_log: Operand,
    dt_bias: Operand,
    state: Operand,
    slots: Operand,
    query_indptr: Operand,
    lengths: Operand,
    *,
    scale: float | None = None,
) -> Operand:
    """The gated delta rule, along each sequence of a ragged batch.

    q and k are divided by `sqrt(sum(x**2) + 1e-6)`. Then each token updates each head's state S, in float32:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = scale * q @ S

    Args:
        q: The new tokens of B sequences, end to end: [T, key heads, Dk], with Dk at most 256. It is in
            float32, bfloat16 or float16.
        k: Of q's shape.
        v: [T, H, Dv]. Each key head serves as many consecutive heads of v.
        a: The input of the decay gate: [T, H], or [T, key heads, H / key heads].
        b: The input of the beta gate, of a's shape.
        a_log: The logarithm of each head's rate of decay, [H].
        dt_bias: [H].
        state: [slots, H, Dk, Dv] in float32. It is updated in place.
        slots: Each sequence's slot in `state`, [B], in int32 or int64.
        query_indptr: Where each sequence's tokens begin, and then T: [B + 1].
        lengths: Each sequence's tokens so far, the new ones included, [B]. A sequence with no earlier
            tokens starts from zeros, whatever its slot holds.
        scale: The factor of the result; by default `Dk ** -0.5`.

    Returns:
        A new tensor of v's shape and dtype.
    """
    T, key_heads, Dk = k.check(*q.check("T", "key heads", "Dk").shape).shape
    _, H, Dv = v.check(T, "H", "Dv").shape
    if surely(Dk < 1) or surely(Dk > MAX_WIDTH):
        raise ValueError(f"q has shape {q.shape}; a head should be 1 to {MAX_WIDTH} wide")
    if surely(key_heads == 0) or surely(H == 0) or surely(H % key_heads != 0):
        raise ValueError(f"v has {H} heads; that should be a positive multiple of k's {key_heads}")
    group = H // key_heads
    b.check(*a.check(T, *((key_heads, group) if a.ndim == 3 else (H,))).shape)
    a_log.check(H)
    dt_bias.check(H)
    warn_of_strided_cache(state.check("slots", H, Dk, Dv, dtypes=(tz.float32,)))
    check_sequences(slots, query_indptr, lengths)
    out, factor = v.empty(v.shape), Dk**-0.5 if scale is None else finite_number(scale, "scale")
    batch = slots, query_indptr, lengths
    gated_delta_rule_program(q, k, v, a, b, a_log, dt_bias, state, *batch, out, factor, Dk, group)
    return out
