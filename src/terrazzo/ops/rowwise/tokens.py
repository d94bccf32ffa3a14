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
from terrazzo.ops.rowwise.rows import (
    THREADS,
    launch_on_rows,
    my_columns,
    my_share,
    prefetch_tile,
    tile_width,
    workgroups_for,
)

_NONE = -1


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
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        return self.x[tz.span(self.token, 1), tz.span(start, width)].reshape(width) * self.score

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


class _Lists(NamedTuple):
    """For each row of out, a linked list of the rows of x that add to it."""

    heads: tz.Tensor
    following: tz.Tensor


@tz.function
def _my_place() -> tz.Index:
    return tz.program_id(0) * tz.target().threads + tz.thread_id()


@tz.kernel
def _link_in_order(indices: tz.Tensor, live_tokens: tz.Tensor | None, lists: _Lists) -> None:
    """Build the lists in ascending order, on a CPU's one thread."""
    heads, following = lists
    for token in range(heads.shape[0]):
        heads[token] = _NONE
    for at in range(_live(indices, live_tokens) - 1, -1, -1):
        if indices[at] >= 0:
            row = _checked(indices, "indices", at, heads.shape[0])
            following[at] = heads[row]
            heads[row] = at


@tz.kernel
def _clear(first: tz.Tensor, second: tz.Tensor) -> None:
    if _my_place() < first.shape[0]:
        first[_my_place()], second[_my_place()] = _NONE, _NONE


@tz.kernel
def _link_in_any_order(indices: tz.Tensor, live_tokens: tz.Tensor | None, lists: _Lists) -> None:
    at = _my_place()
    if at < _live(indices, live_tokens) and indices[at] >= 0:
        row = _checked(indices, "indices", at, lists.heads.shape[0])
        lists.following[at] = tz.atomic_exchange(lists.heads, row, at, order="relaxed")


@tz.kernel
def _sort_lists(indices: tz.Tensor, live_tokens: tz.Tensor | None, given: _Lists, ordered: _Lists) -> None:
    """Each member of a list walks it, to find the next greater member, and whether any is smaller."""
    at = _my_place()
    if at < _live(indices, live_tokens) and 0 <= indices[at] < given.heads.shape[0]:
        other, least, successor = given.heads[indices[at]], at, indices.shape[0]
        while other != _NONE:
            least, successor = min(least, other), min(successor, other) if other > at else successor
            other = given.following[other]
        ordered.following[at] = successor if successor < indices.shape[0] else _NONE
        if least == at:
            ordered.heads[indices[at]] = at


@tz.kernel
def _add_lists(out: tz.Tensor, x: tz.Tensor, lists: _Lists, threads: tz.Const[int]) -> None:
    tz.set_workgroup(threads)
    (heads, following), width = lists, tile_width()
    (first, last), (left, step) = my_share(out.shape[0]), my_columns(width)
    for token in range(first, last):
        for start in range(left, 0 if heads[token] == _NONE else out.shape[1], step):
            columns, at = tz.span(start, width), heads[token]
            total = out[token, columns].to(tz.float32)
            while at != _NONE:
                prefetch_tile(x, at, start + width)
                total += x[at, columns]
                at = following[at]
            out[token, columns] = total


@tz.program
def scatter_add_program(
    out: tz.Tensor, x: tz.Tensor, indices: tz.Tensor, live_tokens: tz.Tensor | None
) -> None:
    (tokens, columns), places = out.shape, x.shape[0]
    lists = _Lists(tz.workspace(tokens, tz.int64), tz.workspace(places, tz.int64))
    if tz.target().is_gpu:
        unordered = _Lists(tz.workspace(tokens, tz.int64), tz.workspace(places, tz.int64))
        linkers = max(tz.cdiv(places, tz.target().threads), 1)
        _clear[tz.cdiv(tokens, tz.target().threads)](unordered.heads, lists.heads)
        _link_in_any_order[linkers](indices, live_tokens, unordered)
        _sort_lists[linkers](indices, live_tokens, unordered, lists)
        launch_on_rows(_add_lists, out.shape, out, x, lists)
    else:
        _link_in_order[1](indices, live_tokens, lists)
        _add_lists[workgroups_for(tokens, places * columns)](out, x, lists, THREADS)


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
