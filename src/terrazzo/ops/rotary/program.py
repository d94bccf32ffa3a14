"""Rotates pairs of features by the angles of each token's position."""

import terrazzo as tz
from terrazzo.ops.rows import THREADS, is_cpu, my_share, workgroups_for

_PAIRS = 32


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
    (tokens, heads, width), (known, pairs), height = x.shape, cos.shape, 1 if is_cpu() else 8
    first, last = my_share(tokens)
    for token in range(first, last):
        position = positions[token]
        tz.require(0 <= position < known, f"positions holds {position}; cos and sin have {known} rows")
        source, result = x[token, :, : 2 * pairs], out[token, :, : 2 * pairs]
        real, imaginary, new_real, new_imaginary = [
            each[:, side::2] if interleaved else each[:, side * pairs : (side + 1) * pairs]
            for each in (source, result)
            for side in (0, 1)
        ]
        for head in range(0, heads, height):
            rows = tz.span(head, height)
            for start in range(0, pairs, _PAIRS):
                columns = tz.span(start, _PAIRS)
                a, b = real[rows, columns], imaginary[rows, columns]
                cosines, sines = cos[position, columns][None, :], sin[position, columns][None, :]
                new_real[rows, columns] = a * cosines - b * sines
                new_imaginary[rows, columns] = b * cosines + a * sines
            for start in range(2 * pairs, width, _PAIRS):
                out[token, rows, tz.span(start, _PAIRS)] = x[token, rows, tz.span(start, _PAIRS)]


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
