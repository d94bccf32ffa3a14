"""Manifold-constrained hyper-connections (mHC), in which a token has n residual streams of D features.

A block reads a weighted sum of the streams. Its result is added to each of them, and they are mixed by a
doubly stochastic matrix. The logits of all those weights are one GEMM of the flattened streams. The RMSNorm
before that GEMM has no gains, so it is applied afterwards, as one factor for each token.
"""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float32
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import finite_number, whole_number
from terrazzo.ops.rowwise.rows import Stored, my_share, store_rows, tile_width, workgroups_for

# So many that a GPU's tile spans a stream of 4,096.
_THREADS = 256
MAX_STREAMS, MAX_ITERATIONS = 16, 1000


class _Logits(NamedTuple):
    """One token's projection: n logits for reading, and then perhaps n for writing and n * n for mixing."""

    projected: tz.Tensor
    scale: tz.Tensor
    base: tz.Tensor
    inverse_rms: tz.Scalar

    @tz.function
    def at(self, kind: int, index: tz.Index | tz.Tile) -> tz.Value:
        factor = self.inverse_rms * self.scale[kind].to(tz.float32)
        return self.projected[index] * factor + self.base[index].to(tz.float32)


@tz.function
def _mean_square(rows: tz.Tensor) -> tz.Scalar:
    squares = tz.zeros(tile_width())
    for row in range(rows.shape[0]):
        for start in range(0, rows.shape[1], tile_width()):
            values = rows[row, tz.span(start, tile_width())].to(tz.float32)
            squares += values * values
    return tz.sum(squares) / (rows.shape[0] * rows.shape[1])


@tz.function
def _sinkhorn(logits: tz.Tile, exists: tz.Tile, iterations: int, eps: float) -> tz.Tile:
    """Softmax along the rows, and then divide the columns and the rows by their sums, in turn."""
    weights = tz.where(exists, tz.exp(logits - tz.max(tz.where(exists, logits, -math.inf), 1)[:, None]), 0.0)
    weights = tz.where(exists, weights / tz.sum(weights, 1)[:, None] + eps, 0.0)
    weights /= tz.sum(weights, 0)[None, :] + eps
    for _ in range(iterations - 1):
        weights /= tz.sum(weights, 1)[:, None] + eps
        weights /= tz.sum(weights, 0)[None, :] + eps
    return weights


@tz.function
def _store_mixing(logits: _Logits, mixing: tz.Tensor, iterations: int, eps: float, padded: int) -> None:
    n, stream = mixing.shape[1], tz.span(0, padded)
    mixing[n, stream] = 2 * tz.sigmoid(logits.at(1, n + stream))
    source, destination = stream[:, None], stream[None, :]
    square = logits.at(2, ((2 + source) * n + destination).reshape(padded * padded)).reshape(padded, padded)
    mixing[:n][stream, stream] = _sinkhorn(square, (source < n) & (destination < n), iterations, eps)


@tz.kernel
def _collapse(
    streams: tz.Tensor,
    projected: tz.Tensor,
    parameters: tuple[tz.Tensor, tz.Tensor, tz.Tensor | None],
    out: tz.Tensor,
    mixing: tz.Tensor | None,
    iterations: int,
    eps: float,
    norm_eps: float,
    n: tz.Const[int],
) -> None:
    tz.set_workgroup(_THREADS)
    (scale, base, gains), (first, last) = parameters, my_share(streams.shape[0])
    for token in range(first, last):
        logits = _Logits(projected[token], scale, base, tz.rsqrt(_mean_square(streams[token]) + norm_eps))
        if mixing is not None:
            _store_mixing(logits, mixing[token], iterations, eps, 1 << (n - 1).bit_length())
        shares = [tz.sigmoid(logits.at(0, i)) + eps for i in range(n)]
        for start in range(0, out.shape[1], tile_width()):
            columns = tz.span(start, tile_width())
            out[token, columns] = sum(streams[token, i, columns] * shares[i] for i in range(n))
        if gains is None:
            continue
        factor = tz.rsqrt(_mean_square(out[token : token + 1]) + norm_eps)
        for start in range(0, out.shape[1], tile_width()):
            columns = tz.span(start, tile_width())
            out[token, columns] = out[token, columns] * factor * gains[columns]


@tz.program
def _collapse_program(
    streams: tz.Tensor,
    projected: tz.Tensor,
    parameters: tuple[tz.Tensor, tz.Tensor, tz.Tensor | None],
    out: tz.Tensor,
    mixing: tz.Tensor | None,
    iterations: int,
    eps: float,
    norm_eps: float,
    n: tz.Const[int],
) -> None:
    T, _, D = streams.shape
    workgroups = workgroups_for(T, T * n * D)
    _collapse[workgroups](streams, projected, parameters, out, mixing, iterations, eps, norm_eps, n)


@tz.operator
def collapse_streams(
    streams: Operand,
    projected: Operand,
    scale: Operand,
    base: Operand,
    gains: Operand | None,
    *,
    iterations: int | None,
    eps: float,
    norm_eps: float,
) -> Operand | tuple[Operand, Operand]:
    """Sum each token's streams into a block's input, apply RMSNorm, and find how the streams mix afterwards.

    Args:
        streams: [T, n, D].
        projected: The GEMM of the flattened streams, in float32: [T, (2 + n) * n], or [T, n] for the head.
        scale: The factors of the logits for reading, writing and mixing: [3], or [1] for the head.
        base: The bias of each logit.
        gains: The gains of the result's RMSNorm, [D]; or None to leave that out.
        iterations: The rounds of Sinkhorn's normalisation; or None for the head, which only reads.
        eps: What is added to the weights for reading and mixing, and to the sums of the latter.
        norm_eps: What both RMSNorms add to the mean square.

    Returns:
        The input, [T, D]. With `iterations`, also the float32 `mixing` that `expand_streams` takes.
    """
    T, n, D = streams.check("T", "n", "D").shape
    whole_number(n, "the number of streams", 1, MAX_STREAMS)
    rounds = 0 if iterations is None else whole_number(iterations, "iterations", 1, MAX_ITERATIONS)
    count, kinds = ((2 + n) * n, 3) if rounds else (n, 1)
    projected.check(T, count, dtypes=(float32,))
    parameters = scale.check(kinds), base.check(count), gains and gains.check(D)
    eps, norm_eps = finite_number(eps, "eps", 1e-30), finite_number(norm_eps, "norm_eps", 0)
    out, mixing = streams.empty((T, D)), streams.empty((T, n + 1, n), float32) if rounds else None
    _collapse_program(streams, projected, parameters, out, mixing, rounds, eps, norm_eps, n)
    return out if mixing is None else (out, mixing)


class _NewStream(NamedTuple):
    """One new stream of one token: the sum of its old streams and a block's result, each with its share."""

    x: Stored
    streams: tz.Tensor
    shares: tz.Tensor

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        total = self.x.values(start, width) * self.shares[-1]
        for i in range(self.streams.shape[0]):
            total += self.streams[i, tz.span(start, width)] * self.shares[i]
        return total

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        self.x.look_ahead(start)


class _Expanded(NamedTuple):
    """The new streams as a `RowSource` of T * n rows. Without old streams, each is a copy of x."""

    x: Stored
    streams: tz.Tensor | None
    mixing: tz.Tensor | None
    n: int

    @tz.function
    def row(self, at: tz.Index) -> _NewStream | Stored:
        token, stream = divmod(at, self.n)
        if self.streams is None or self.mixing is None:
            return self.x.row(token)
        return _NewStream(self.x.row(token), self.streams[token], self.mixing[token, :, stream])


@tz.program
def _expand_program(
    x: tz.Tensor, streams: tz.Tensor | None, mixing: tz.Tensor | None, out: tz.Tensor, n: int
) -> None:
    store_rows(_Expanded(Stored(x), streams, mixing, n), out)


@tz.operator
def start_streams(x: Operand, n: int) -> Operand:
    """Repeat each row of x, [T, D], as n streams: [T, n, D]."""
    (T, D), n = x.check("T", "D").shape, whole_number(n, "n", 1, MAX_STREAMS)
    out = x.empty((T, n, D))
    _expand_program(x, None, None, out.flatten(), n)
    return out


@tz.operator
def expand_streams(x: Operand, streams: Operand, mixing: Operand) -> Operand:
    """Mix the streams, and add a block's result to them.

    Args:
        x: The block's result, [T, D].
        streams: [T, n, D].
        mixing: [T, n + 1, n], in float32. Row i has the share of stream i in each new stream, and the last
            row that of x.

    Returns:
        The new streams, [T, n, D].
    """
    T, n, D = streams.check("T", "n", "D").shape
    whole_number(n, "the number of streams", 1, MAX_STREAMS)
    out = streams.empty(streams.shape)
    _expand_program(x.check(T, D), streams, mixing.check(T, n + 1, n, dtypes=(float32,)), out.flatten(), n)
    return out
