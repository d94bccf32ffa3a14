"""RMSNorm and then RoPE on the trailing features of a head, in which feature 2i pairs with 2i + 1."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float8_e4m3fn
from terrazzo.host.operands import FLOATS, Operand
from terrazzo.ops.checks import INDICES, finite_number, flag
from terrazzo.ops.rowwise.heads import locate_slot
from terrazzo.ops.rowwise.rows import THREADS, my_share, workgroups_for

_BLOCK_D, _BLOCK_PAIRS = 64, 32


class _Rotation(NamedTuple):
    """`cos` and `sin` are [T, pairs]. Without `eps` there is no norm, and the leading features stay put."""

    cos: tz.Tensor
    sin: tz.Tensor
    direction: float
    eps: float | None
    gains: tz.Tensor | None

    @tz.function
    def _scaled(
        self, head: tz.Tensor, columns: tz.Span, factor: tz.Scalar | float, side: int = -1
    ) -> tz.Tile:
        values = self._part(head, side)[columns].to(tz.float32) * factor
        return values if self.gains is None else values * self._part(self.gains, side)[columns]

    @tz.function
    def _part(self, head: tz.Tensor, side: int) -> tz.Tensor:
        """The leading features for side -1, and else the first or the second feature of each pair."""
        leading = head.shape[0] - 2 * self.cos.shape[1]
        return head[:leading] if side < 0 else head[leading + side :: 2]

    @tz.function
    def apply(self, token: tz.Index, head: tz.Tensor, out: tz.Tensor) -> None:
        factor: tz.Scalar | float = 1.0
        if self.eps is not None:
            squares = tz.zeros(_BLOCK_D)
            for start in range(0, head.shape[0], _BLOCK_D):
                values = head[tz.span(start, _BLOCK_D)].to(tz.float32)
                squares += values * values
            factor, leading = tz.rsqrt(tz.sum(squares) / head.shape[0] + self.eps), self._part(out, -1)
            for start in range(0, leading.shape[0], _BLOCK_D):
                leading[tz.span(start, _BLOCK_D)] = self._scaled(head, tz.span(start, _BLOCK_D), factor)
        for start in range(0, self.cos.shape[1], _BLOCK_PAIRS):
            pairs = tz.span(start, _BLOCK_PAIRS)
            real, imaginary = [self._scaled(head, pairs, factor, side) for side in (0, 1)]
            cos, sin = self.cos[token, pairs], self.sin[token, pairs] * self.direction
            self._part(out, 0)[pairs] = real * cos - imaginary * sin
            self._part(out, 1)[pairs] = imaginary * cos + real * sin


@tz.kernel
def _rotate_in_place(x: tz.Tensor, rotation: _Rotation) -> None:
    tz.set_workgroup(THREADS)
    first, last = my_share(x.shape[0] * x.shape[1])
    for unit in range(first, last):
        token, head = divmod(unit, x.shape[1])
        rotation.apply(token, x[token, head], x[token, head])


@tz.program
def _rotate_program(
    x: tz.Tensor, cos: tz.Tensor, sin: tz.Tensor, direction: float, eps: float | None
) -> None:
    (T, H, D), rotation = x.shape, _Rotation(cos, sin, direction, eps, None)
    _rotate_in_place[workgroups_for(T * H, T * H * D)](x, rotation)


@tz.operator(mutates="x")
def rotate_trailing(
    x: Operand, angles: tuple[Operand, Operand], *, eps: float | None = None, inverse: bool = False
) -> None:
    """Rotate the last R features of each head, in place.

    Args:
        x: [T, H, D].
        angles: Each token's cosines and sines, [T, R / 2].
        eps: If given, each head first goes through an RMSNorm with no gains.
        inverse: Whether to rotate the other way.
    """
    T, _, D = x.check("T", "H", "D").shape
    eps, direction = None if eps is None else finite_number(eps, "eps", 0), 1.0 - 2 * flag(inverse, "inverse")
    _rotate_program(x, *_check_angles(angles, T, D), direction, eps)


@tz.kernel
def _rotate_into_pool(x: tz.Tensor, rotation: _Rotation, pool: tz.Tensor, slots: tz.Tensor) -> None:
    tz.set_workgroup(THREADS)
    first, last = my_share(x.shape[0])
    for token in range(first, last):
        page, within = locate_slot(pool, slots, token)
        if page >= 0:
            rotation.apply(token, x[token], pool[page, within])


@tz.program
def _store_program(
    x: tz.Tensor,
    cos: tz.Tensor,
    sin: tz.Tensor,
    eps: float,
    gains: tz.Tensor,
    pool: tz.Tensor,
    slots: tz.Tensor,
) -> None:
    (T, D), rotation = x.shape, _Rotation(cos, sin, 1.0, eps, gains)
    _rotate_into_pool[workgroups_for(T, T * D)](x, rotation, pool, slots)


@tz.operator(mutates="pool")
def store_rotated(
    pool: Operand, x: Operand, slots: Operand, gains: Operand, angles: tuple[Operand, Operand], *, eps: float
) -> None:
    """Apply RMSNorm to each row of x, rotate its last R features, and write it to a paged cache.

    Args:
        pool: [pages, page size, D], in floats or FP8, which saturates.
        x: [T, D].
        slots: [T], the row that each token writes, counted through the pool, or -1 for none.
        gains: The gains of the RMSNorm, [D].
        angles: Each token's cosines and sines, [T, R / 2].
        eps: What is added to the mean square.
    """
    T, D = x.check("T", "D").shape
    pool.check("pages", "page size", D, dtypes=(*FLOATS, float8_e4m3fn))
    norm = finite_number(eps, "eps", 0), gains.check(D)
    _store_program(x, *_check_angles(angles, T, D), *norm, pool, slots.check(T, dtypes=INDICES))


def _check_angles(angles: tuple[Operand, Operand], T: int, D: int) -> tuple[Operand, Operand]:
    cos, sin = angles
    if 2 * cos.check(T, "R / 2").shape[1] > D:
        raise ValueError(f"cos has {cos.shape[1]} columns; heads {D} wide have only {D // 2} pairs")
    return cos, sin.check(*cos.shape)
