"""`tz.ops.gather_scale` and `tz.ops.scatter_add`, which move the rows of tokens to experts and back."""

from typing import Any, NamedTuple, Unpack

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.host.binder import flat_signature
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import INDICES, DTypeLike, check_optional, one_element
from terrazzo.ops.quantization.kernels import FLAT_OUTPUT, Blocks, store_or_quantize
from terrazzo.ops.quantization.operator import Options, allocate_output, result_of
from terrazzo.ops.quantized_tensor import QuantizedOperand
from terrazzo.ops.rowwise.rows import THREADS, WIDTH, my_share, prefetch_tile, workgroups_for

_NONE = -1
_LINKERS_ON_GPU = 256


@tz.function
def _live(indices: tz.Tensor, live_tokens: tz.Tensor | None) -> tz.Index:
    """How many of the indices count."""
    if live_tokens is None:
        return indices.shape[0]
    tz.require(live_tokens[0] >= 0, f"live_tokens is {live_tokens[0]}; it should not be negative")
    return min(live_tokens[0], indices.shape[0])


@tz.function
def _checked(tensor: tz.Tensor, name: str, at: tz.Index, limit: tz.Index) -> tz.Index:
    index = tensor[at].to(tz.int64)
    tz.require(index < limit, f"{name}[{at}] is {index}; it should be less than {limit}")
    return index


class _GatheredRow(NamedTuple):
    x: tz.Tensor
    token: tz.Index
    next_token: tz.Index
    score: tz.Scalar | float

    @tz.function
    def values(self, start: tz.Index) -> tz.Tile:
        return self.x[tz.span(self.token, 1), tz.span(start, WIDTH)].reshape(WIDTH) * self.score

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        prefetch_tile(self.x, self.next_token, start)


class _Gathered(NamedTuple):
    """The scaled rows of x that `indices` picks, as a `RowSource`."""

    x: tz.Tensor
    indices: tz.Tensor
    scores: Any
    expert_ids: tz.Tensor | None
    live: tz.Tensor | None

    @tz.function
    def row(self, at: tz.Index) -> _GatheredRow:
        token: tz.Index = _NONE
        score = 1.0
        if at < _live(self.indices, self.live):
            token = _checked(self.indices, "indices", at, self.x.shape[0])
        if self.expert_ids is not None and token >= 0:
            expert = _checked(self.expert_ids, "expert_ids", at, self.scores.shape[1])
            if expert < 0:
                token = _NONE
            else:
                score = self.scores[token, expert].to(tz.float32)
        if self.expert_ids is None and self.scores is not None and token >= 0:
            score = self.scores[at].to(tz.float32)
        return _GatheredRow(self.x, token, self.indices[min(at + 1, self.indices.shape[0] - 1)], score)


@tz.program
@flat_signature(f"x, indices, scores, expert_ids, live_tokens, {FLAT_OUTPUT}")
def gather_scale_program(
    x: tz.Tensor,
    indices: tz.Tensor,
    scores: tz.Tensor | None,
    expert_ids: tz.Tensor | None,
    live_tokens: tz.Tensor | None,
    out: Blocks,
) -> None:
    store_or_quantize(_Gathered(x, indices, scores, expert_ids, live_tokens), out)


@tz.operator(ignores_gradient="options")
def gather_scale(
    x: Operand,
    indices: Operand,
    scores: Operand | None = None,
    *,
    expert_ids: Operand | None = None,
    live_tokens: Operand | None = None,
    out_dtype: DTypeLike | None = None,
    scheme: str | Scheme | None = None,
    **options: Unpack[Options],
) -> Operand | QuantizedOperand:
    """Gather rows and scale them: row i of the result is `x[indices[i]] * scores[i]`.

    Args:
        x: [T, D], in float32, bfloat16 or float16.
        indices: [N], in int32 or int64. A negative index gives a row of zeros.
        scores: The float factors, [N]; by default ones. With `expert_ids` they are [T, E].
        expert_ids: [N], in int32 or int64. With them the factor is `scores[indices[i], expert_ids[i]]`, and
            a negative id gives a row of zeros.
        live_tokens: A tensor of one integer. The rows from that count on are zeros.
        out_dtype: The dtype of a float result; by default that of `x`.
        scheme: A quantisation scheme. With one, the float32 values are quantised in the same pass.
        **options: With a `scheme`, the options of `tz.quantize`.

    Returns:
        A new tensor [N, D], or with a `scheme` a `QuantizedTensor`.
    """
    (T, D), (N,) = x.check("T", "D").shape, indices.check("N", dtypes=INDICES).shape
    if expert_ids is None:
        check_optional(scores, N)
    elif scores is None:
        raise ValueError("expert_ids is given, but there are no scores for it to pick from")
    else:
        expert_ids.check(N, dtypes=INDICES)
        scores.check(T, "E")
    out = allocate_output(x, (N, D), out_dtype, scheme, options)
    gather_scale_program(x, indices, scores, expert_ids, one_element(live_tokens, INDICES), out)
    return result_of(out)


@tz.kernel
def _link(indices: tz.Tensor, live_tokens: tz.Tensor | None, heads: tz.Tensor, following: tz.Tensor) -> None:
    """Build, for each row of out, a linked list of the rows of x that add to it, in ascending order.

    One thread owns each list, so it needs no atomics.
    """
    threads = tz.target().threads
    me, everyone = tz.program_id(0) * threads + tz.thread_id(), tz.num_programs(0) * threads
    for token in range(me, heads.shape[0], everyone):
        heads[token] = _NONE
    for at in range(_live(indices, live_tokens) - 1, -1, -1):
        if indices[at] >= 0 and indices[at] & (everyone - 1) == me:
            row = _checked(indices, "indices", at, heads.shape[0])
            following[at] = heads[row]
            heads[row] = at


@tz.kernel
def _add_lists(out: tz.Tensor, x: tz.Tensor, heads: tz.Tensor, following: tz.Tensor) -> None:
    tz.set_workgroup(THREADS)
    first, last = my_share(out.shape[0])
    for token in range(first, last):
        for start in range(0, 0 if heads[token] == _NONE else out.shape[1], WIDTH):
            columns, at = tz.span(start, WIDTH), heads[token]
            total = out[token, columns].to(tz.float32)
            while at != _NONE:
                prefetch_tile(x, at, start + WIDTH)
                total += x[at, columns]
                at = following[at]
            out[token, columns] = total


@tz.program
def scatter_add_program(
    out: tz.Tensor, x: tz.Tensor, indices: tz.Tensor, live_tokens: tz.Tensor | None
) -> None:
    (tokens, columns), places = out.shape, x.shape[0]
    heads, following = tz.workspace(tokens, tz.int64), tz.workspace(places, tz.int64)
    linkers = 1
    while tz.target().is_gpu and linkers < min(tokens // tz.target().threads, _LINKERS_ON_GPU):
        linkers *= 2
    _link[linkers](indices, live_tokens, heads, following)
    _add_lists[workgroups_for(tokens, places * columns)](out, x, heads, following)


@tz.operator(mutates="out")
def scatter_add(out: Operand, x: Operand, indices: Operand, *, live_tokens: Operand | None = None) -> None:
    """Add rows in place: `out[indices[i]] += x[i]`.

    Each row of `out` is summed in float32, in the order of i, and rounded once.

    Args:
        out: [T, D], in float32, bfloat16 or float16. It may share no memory with another argument.
        x: [N, D], a float tensor.
        indices: [N], in int32 or int64. A row of x whose index is negative is skipped.
        live_tokens: A tensor of one integer. The rows of x from that count on are skipped.
    """
    x.check("N", out.check("T", "D").shape[1])
    indices.check(x.shape[0], dtypes=INDICES)
    scatter_add_program(out, x, indices, one_element(live_tokens, INDICES))
