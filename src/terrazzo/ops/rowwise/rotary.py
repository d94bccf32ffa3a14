"""Rotary position embeddings: `tz.ops.rope`, and a form of it that also appends to a KV cache."""

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import INDICES, flag
from terrazzo.ops.rowwise.rows import THREADS, my_share, workgroups_for

_PAIRS = 32


@tz.function
def _heads_at_once() -> int:
    return 8 if tz.target().is_gpu else 1


@tz.function
def _split_pairs(heads: tz.Tensor, pairs: tz.Index, interleaved: bool = False) -> list[tz.Tensor]:
    """Split heads, [H, D], into two views [H, pairs]: the first feature of each pair, and the second."""
    return [
        heads[:, side : 2 * pairs : 2] if interleaved else heads[:, side * pairs : (side + 1) * pairs]
        for side in (0, 1)
    ]


@tz.function
def _rotate_heads(old: list[tz.Tensor], new: list[tz.Tensor], cos: tz.Tensor, sin: tz.Tensor) -> None:
    """Rotate the pairs of `old` into those of `new`, by the angles of one position."""
    (real, imaginary), (new_real, new_imaginary) = old, new
    for head in range(0, real.shape[0], _heads_at_once()):
        for start in range(0, cos.shape[0], _PAIRS):
            rows, columns = tz.span(head, _heads_at_once()), tz.span(start, _PAIRS)
            a, b = real[rows, columns], imaginary[rows, columns]
            cosines, sines = cos[columns][None, :], sin[columns][None, :]
            new_real[rows, columns] = a * cosines - b * sines
            new_imaginary[rows, columns] = b * cosines + a * sines


@tz.function
def _copy_heads(source: tz.Tensor, destination: tz.Tensor) -> None:
    """Copy each head into the first features of the destination's."""
    fitting = destination[:, : source.shape[1]]
    for head in range(0, source.shape[0], _heads_at_once()):
        for start in range(0, source.shape[1], _PAIRS):
            place = tz.span(head, _heads_at_once()), tz.span(start, _PAIRS)
            fitting[place] = source[place]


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
    known, pairs = cos.shape
    first, last = my_share(x.shape[0])
    for token in range(first, last):
        position = positions[token]
        tz.require(0 <= position < known, f"positions holds {position}; cos and sin have {known} rows")
        old, new = [_split_pairs(each[token], pairs, interleaved) for each in (x, out)]
        _rotate_heads(old, new, cos[position], sin[position])
        _copy_heads(x[token, :, 2 * pairs :], out[token, :, 2 * pairs :])


@tz.program
def rope_program(
    x: tz.Tensor,
    cos: tz.Tensor,
    sin: tz.Tensor,
    positions: tz.Tensor,
    out: tz.Tensor,
    interleaved: tz.Const[bool],
) -> None:
    (tokens, heads, width), pairs = x.shape, cos.shape[1]
    tz.require(
        2 * pairs <= width, f"cos has {pairs} columns; heads {width} wide have only {width // 2} pairs"
    )
    _rotate[workgroups_for(tokens, tokens * heads * width)](x, cos, sin, positions, out, interleaved)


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


@tz.kernel
def _rotate_and_append(
    qkv: tuple[tz.Tensor, ...],
    caches: tuple[tz.Tensor, ...],
    angles: tuple[tz.Tensor, ...],
    start: tz.Tensor,
    prefix: tz.Tensor | None,
    out: tz.Tensor,
    interleaved: tz.Const[bool],
) -> None:
    tz.set_workgroup(THREADS)
    (q, k, v), (k_cache, v_cache), (cos, sin, positions) = qkv, caches, angles
    (sequences, tokens, _, width), pairs = q.shape, cos.shape[1]
    first, last = my_share(sequences * tokens)
    for number in range(first, last):
        sequence, token = divmod(number, tokens)
        position, slot, result = positions[number], start[0] + token, out[sequence, token]
        for source, destination in (q, result[:, result.shape[1] - width :]), (k, k_cache[sequence, slot]):
            old = _split_pairs(source[sequence, token], pairs, interleaved)
            _rotate_heads(old, _split_pairs(destination, pairs), cos[position], sin[position])
        _copy_heads(v[sequence, token], v_cache[sequence, slot])
        if prefix is not None:
            _copy_heads(prefix[sequence, token], result)


@tz.program
def _rotate_and_append_program(
    qkv: tuple[tz.Tensor, ...],
    caches: tuple[tz.Tensor, ...],
    angles: tuple[tz.Tensor, ...],
    start: tz.Tensor,
    prefix: tz.Tensor | None,
    out: tz.Tensor,
    interleaved: tz.Const[bool],
) -> None:
    (q, k, v), (k_cache, v_cache), (cos, sin, _) = qkv, caches, angles
    sequences, tokens, heads, width = q.shape
    tz.require(
        width == k.shape[3] == 2 * cos.shape[1]
        and cos.shape == sin.shape
        and k.shape[2:] == k_cache.shape[2:]
        and v.shape[2:] == v_cache.shape[2:],
        f"q {q.shape}, k {k.shape} and v {v.shape} do not match cos {cos.shape} and the caches",
    )
    workgroups = workgroups_for(sequences * tokens, sequences * tokens * heads * width)
    _rotate_and_append[workgroups](qkv, caches, angles, start, prefix, out, interleaved)


@tz.operator(mutates="caches")
def rotate_and_append(
    qkv: tuple[Operand, Operand, Operand],
    caches: tuple[Operand, Operand],
    angles: tuple[Operand, Operand, Operand],
    start: Operand,
    *,
    interleaved: bool = False,
    prefix: Operand | None = None,
) -> Operand:
    """RoPE and the update of the KV cache, in one launch. Returns the rotated q.

    Args:
        qkv: q, k and v, each [B, T, heads, width]. Whole heads of q and k are rotated.
        caches: The caches of k and v, [B, S, heads, width], which take the rotated k, and v.
        angles: cos, sin and positions, as `rope` takes them, but with the positions flat.
        start: A tensor [1] that holds the first slot to write in the caches.
        interleaved: Whether q and k pair feature 2i with 2i + 1. Results always pair i with i + width / 2.
        prefix: [B, T, heads, n], features to put before each head of the result.
    """
    q = qkv[0].check("B", "T", "heads", "width")
    out = q.empty((*q.shape[:3], q.shape[3] + (0 if prefix is None else prefix.shape[3])))
    _rotate_and_append_program(qkv, caches, angles, start, prefix, out, interleaved)
    return out
