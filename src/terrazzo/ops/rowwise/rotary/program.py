"""Rotates pairs of features by the angles of each token's position."""

from typing import Any

import terrazzo as tz
from terrazzo.ops.rowwise.rows import THREADS, is_cpu, my_share, workgroups_for

_PAIRS = 32


@tz.function
def _heads_at_once() -> int:
    return 1 if is_cpu() else 8


@tz.function
def split_pairs(heads: tz.Tensor, pairs: Any, interleaved: bool = False) -> Any:
    """Of [H, D], two views [H, pairs]: the first feature of each pair, and the second."""
    return [
        heads[:, side : 2 * pairs : 2] if interleaved else heads[:, side * pairs : (side + 1) * pairs]
        for side in (0, 1)
    ]


@tz.function
def rotate_heads(old: Any, new: Any, cos: tz.Tensor, sin: tz.Tensor) -> None:
    """`old` and `new` are from `split_pairs`, and `cos` and `sin` are one position's."""
    (real, imaginary), (new_real, new_imaginary) = old, new
    for head in range(0, real.shape[0], _heads_at_once()):
        for start in range(0, cos.shape[0], _PAIRS):
            rows, columns = tz.span(head, _heads_at_once()), tz.span(start, _PAIRS)
            a, b = real[rows, columns], imaginary[rows, columns]
            cosines, sines = cos[columns][None, :], sin[columns][None, :]
            new_real[rows, columns] = a * cosines - b * sines
            new_imaginary[rows, columns] = b * cosines + a * sines


@tz.function
def copy_heads(source: tz.Tensor, destination: tz.Tensor) -> None:
    """Into the first features of each head of the destination."""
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
        old, new = [split_pairs(each[token], pairs, interleaved) for each in (x, out)]
        rotate_heads(old, new, cos[position], sin[position])
        copy_heads(x[token, :, 2 * pairs :], out[token, :, 2 * pairs :])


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
