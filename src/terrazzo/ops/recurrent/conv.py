"""`tz.ops.short_conv`. A workgroup slides a window down the tokens, for one block of channels."""

from math import prod
from typing import NamedTuple

import terrazzo as tz
from terrazzo.host.operands import Operand, surely
from terrazzo.ops.checks import check_optional
from terrazzo.ops.recurrent.sequences import Sequences, check_sequences
from terrazzo.ops.rowwise.activations import silu
from terrazzo.ops.rowwise.rows import MAX_GRID_Y, THREADS, prefetch_tile

MAX_TAPS = 8
_BLOCK = 128
_PREFETCH_TOKENS = 4
# The tokens of a GPU's tile, and of its workgroup, which loads the taps once.
_BLOCK_TOKENS, _BULK_TOKENS = 8, 16


class _Filter(NamedTuple):
    """The taps and the bias of a block of channels."""

    taps: list[tz.Tile]
    bias: tz.Tile

    @tz.function
    def apply(self, inputs: list[tz.Tile]) -> tz.Tile:
        total = self.bias
        for tap, values in zip(self.taps, inputs, strict=True):
            total = tz.fma(tap, values.to(tz.float32), total)
        return silu(total)


@tz.function
def _load_filter(weight: tz.Tensor, bias: tz.Tensor | None, columns: tz.Span, W: int) -> _Filter:
    taps = [weight[columns, tap].to(tz.float32) for tap in range(W)]
    return _Filter(taps, tz.zeros(_BLOCK) if bias is None else bias[columns].to(tz.float32))


@tz.kernel
def _convolve(
    x: tz.Tensor,
    weight: tz.Tensor,
    bias: tz.Tensor | None,
    state: tz.Tensor,
    sequences: Sequences,
    out: tz.Tensor,
    is_bulk: bool,
    has_bulk: bool,
    W: tz.Const[int],
    kept: tz.Const[int],
) -> None:
    """Slide along each sequence; or if `is_bulk`, convolve all tokens at once, as if they were one sequence.

    If it `has_bulk` results, only those of each sequence's first W - 1 tokens are still wrong.
    """
    tz.set_workgroup(THREADS)
    D = x.shape[-1]
    head, block = divmod(tz.program_id(0), tz.cdiv(D, _BLOCK))
    inputs, outputs = [each[:, head] if each.ndim == 3 else each for each in (x, out)]
    low, high, columns = head * D, (head + 1) * D, tz.span(block * _BLOCK, _BLOCK)
    parameters = weight[low:high], None if bias is None else bias[low:high], columns, W
    if tz.target().is_gpu and is_bulk:
        taps = _load_filter(*parameters)
        for top in range(tz.program_id(1) * _BLOCK_TOKENS, x.shape[0], tz.num_programs(1) * _BLOCK_TOKENS):
            shifted = [inputs[tz.span(top - back, _BLOCK_TOKENS), columns] for back in range(W - 1, -1, -1)]
            outputs[tz.span(top, _BLOCK_TOKENS), columns] = taps.apply(shifted)
        return

    taps = _load_filter(*parameters)
    for sequence in range(tz.program_id(1), sequences.slots.shape[0], tz.num_programs(1)):
        start, stop, has_past = sequences.extent(sequence)
        if start >= stop:
            continue
        history = state[sequences.slots[sequence], :, low:high]
        window = [tz.where(has_past, history[row, columns].to(tz.float32), 0.0) for row in range(kept)]
        end = min(start + kept, stop) if tz.target().is_gpu and has_bulk else stop
        for token in range(start, end):
            prefetch_tile(inputs, token + _PREFETCH_TOKENS, block * _BLOCK, _BLOCK)
            recent = [*window, inputs[token, columns].to(tz.float32)]
            outputs[token, columns], window = taps.apply(recent[-W:]), recent[1:]
        if tz.target().is_gpu and end < stop:
            window = [inputs[stop - kept + row, columns].to(tz.float32) for row in range(kept)]
        for row, values in enumerate(window):
            history[row, columns] = values


@tz.program
def short_conv_program(
    x: tz.Tensor,
    weight: tz.Tensor,
    bias: tz.Tensor | None,
    state: tz.Tensor,
    slots: tz.Tensor,
    query_indptr: tz.Tensor,
    lengths: tz.Tensor,
    out: tz.Tensor,
    taps: tz.Const[int],
    kept: tz.Const[int],
) -> None:
    """The operator has checked the shapes. `taps` is W, and `kept` the rows of a state."""
    sequences = Sequences(slots, query_indptr, lengths, x.shape[0])
    sequences.check(state.shape[0])
    blocks = (x.shape[1] if x.ndim == 3 else 1) * tz.cdiv(x.shape[-1], _BLOCK)
    # A CPU loads a block's taps, which are strided, once for all sequences.
    side_by_side = min(slots.shape[0], MAX_GRID_Y if tz.target().is_gpu else 1)
    tensors, has_bulk = (
        (x, weight, bias, state, sequences, out),
        tz.target().is_gpu and x.shape[0] > slots.shape[0],
    )
    if has_bulk:
        token_blocks = min(tz.cdiv(x.shape[0], _BULK_TOKENS), MAX_GRID_Y)
        _convolve[blocks, token_blocks](*tensors, True, True, taps, kept)
    _convolve[blocks, side_by_side](*tensors, False, has_bulk, taps, kept)


@tz.operator(mutates="state")
def short_conv(
    x: Operand,
    weight: Operand,
    state: Operand,
    slots: Operand,
    query_indptr: Operand,
    lengths: Operand,
    *,
    bias: Operand | None = None,
) -> Operand:
    """A causal depthwise convolution along each sequence of a ragged batch, and then SiLU.

    Token t gives `silu(sum(weight[:, i] * x[t - W + 1 + i] for i in range(W)) + bias)`, in float32.

    Args:
        x: The new tokens of B sequences, end to end: [T, C]; or [T, H, D], with C = H * D. It is in float32,
            bfloat16 or float16.
        weight: The taps, [C, W], with W at most 8.
        state: The last inputs of each sequence, oldest first: [slots, W - 1 or W, C], in x's dtype. It is
            updated in place.
        slots: Each sequence's slot in `state`, [B], in int32 or int64.
        query_indptr: Where each sequence's tokens begin, and then T: [B + 1].
        lengths: Each sequence's tokens so far, the new ones included, [B]. A sequence with no earlier
            tokens starts from zeros, whatever its slot holds.
        bias: [C].

    Returns:
        A new tensor of x's shape and dtype.
    """
    C = prod(x.check("T", *(("H", "D") if x.ndim == 3 else ("C",))).shape[1:])
    W = weight.check(C, "W").shape[1]
    if surely(W < 1) or surely(W > MAX_TAPS):
        raise ValueError(f"weight has shape {weight.shape}; it should have 1 to {MAX_TAPS} taps")
    kept = state.check("slots", "W - 1 or W", C, dtypes=(x.dtype,)).shape[1]
    if surely(kept < W - 1) or surely(kept > W):
        raise ValueError(f"state has shape {state.shape}; it should keep {W - 1} or {W} rows, for {W} taps")
    check_optional(bias, C)
    check_sequences(slots, query_indptr, lengths)
    out = x.empty(x.shape)
    short_conv_program(x, weight, bias, state, slots, query_indptr, lengths, out, W, kept)
    return out
