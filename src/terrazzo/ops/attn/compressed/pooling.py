"""The compressor's pooling: a group of tokens becomes one row, by a softmax over them for each feature."""

import terrazzo as tz
from terrazzo.formats.dtypes import float32
from terrazzo.host.operands import Operand
from terrazzo.ops.attn.softmax import FLOAT_MAX
from terrazzo.ops.checks import INDICES
from terrazzo.ops.rowwise.rows import THREADS, my_share, workgroups_for

_BLOCK_D = 64


@tz.function
def _pool_group(
    kv: tz.Tensor, gate: tz.Tensor, bias: tz.Tensor, pages: tz.Tensor, end: tz.Index, start: tz.Index, D: int
) -> tz.Tile:
    """An online softmax over the group that ends before token `end`, for the features from `start`."""
    ratio, parts = bias.shape[0], bias.shape[1] // D
    largest, total, weighted = (
        tz.full(_BLOCK_D, -FLOAT_MAX, tz.float32),
        tz.zeros(_BLOCK_D),
        tz.zeros(_BLOCK_D),
    )
    for index in range(max(end - parts * ratio, 0), end):
        part, member = divmod(index - (end - parts * ratio), ratio)
        entry, slot = divmod(index, kv.shape[1])
        place = pages[entry], slot, tz.span(part * D + start, _BLOCK_D)
        logits = gate[place].to(tz.float32) + bias[member, place[2]]
        new_largest = tz.maximum(largest, logits)
        rescale, weights = tz.exp(largest - new_largest), tz.exp(logits - new_largest)
        largest, total = new_largest, total * rescale + weights
        weighted = weighted * rescale + weights * kv[place]
    return weighted / total


@tz.kernel
def _pool(
    kv: tz.Tensor,
    gate: tz.Tensor,
    bias: tz.Tensor,
    table: tz.Tensor,
    sequence_ids: tz.Tensor,
    indices: tz.Tensor,
    out: tz.Tensor,
) -> None:
    tz.set_workgroup(THREADS)
    T, D = out.shape
    blocks = tz.cdiv(D, _BLOCK_D)
    first, last = my_share(T * blocks)
    for unit in range(first, last):
        token, block = divmod(unit, blocks)
        end, pooled = indices[token].to(tz.int64) + 1, tz.zeros(_BLOCK_D)
        if end % bias.shape[0] == 0:
            pooled = _pool_group(kv, gate, bias, table[sequence_ids[token]], end, block * _BLOCK_D, D)
        out[token, tz.span(block * _BLOCK_D, _BLOCK_D)] = pooled


@tz.program
def _pool_program(
    kv: tz.Tensor,
    gate: tz.Tensor,
    bias: tz.Tensor,
    table: tz.Tensor,
    sequence_ids: tz.Tensor,
    indices: tz.Tensor,
    out: tz.Tensor,
) -> None:
    T, D = out.shape
    workgroups = workgroups_for(T * tz.cdiv(D, _BLOCK_D), 2 * T * kv.shape[2])
    _pool[workgroups](kv, gate, bias, table, sequence_ids, indices, out)


@tz.operator
def pool_groups(
    kv: Operand,
    gate: Operand,
    bias: Operand,
    table: Operand,
    sequence_ids: Operand,
    indices: Operand,
    *,
    overlap: bool,
) -> Operand:
    """For each token that completes a group, sum the group's `kv`, weighed by the softmax of `gate + bias`.

    Args:
        kv: A paged cache with a row for each token, [pages, page size, D], or [pages, page size, 2 * D] with
            `overlap`.
        gate: The logits, of the same shape.
        bias: The logits' bias for each place in a group, [ratio, D] or [ratio, 2 * D].
        table: The pages of each sequence, [B, pages of a sequence].
        sequence_ids: The sequence of each token, [T].
        indices: How many tokens of its sequence precede each token, [T].
        overlap: Whether the previous group joins the softmax. It gives the first half of its rows, and the
            group itself the second.

    Returns:
        [T, D], in float32. The rows of the other tokens are zeros.
    """
    width = gate.check(*kv.check("pages", "page size", "width").shape).shape[2]
    if 0 in bias.check("ratio", width).shape or (overlap and width % 2):
        raise ValueError(
            f"bias has shape {bias.shape}; it should have rows, of an even width if they overlap"
        )
    table.check("B", "pages", dtypes=INDICES)
    (T,) = indices.check(*sequence_ids.check("T", dtypes=INDICES).shape, dtypes=INDICES).shape
    out = kv.empty((T, width // 2 if overlap else width), float32)
    _pool_program(kv, gate, bias, table, sequence_ids, indices, out)
    return out
