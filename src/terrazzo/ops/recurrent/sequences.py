"""The ragged batch that recurrent operators take: each sequence's tokens, and the slot of its state."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import INDICES
from terrazzo.ops.rowwise.rows import THREADS, my_share, workgroups_for


class Sequences(NamedTuple):
    slots: tz.Tensor
    query_indptr: tz.Tensor
    lengths: tz.Tensor
    tokens: tz.Index

    @tz.function
    def extent(self, index: tz.Index) -> tuple[tz.Index, tz.Index, tz.Scalar]:
        """Return a sequence's range of tokens as (start, stop), and whether it has earlier tokens.

        The range is clamped to the batch, since a GPU goes on after `check` has failed.
        """
        start, stop = [
            tz.clamp(self.query_indptr[index + end].to(tz.int64), 0, self.tokens) for end in (0, 1)
        ]
        return start, stop, self.lengths[index] > stop - start

    @tz.function
    def check(self, states: tz.Index) -> None:
        """In a program: raise unless each sequence has tokens and a slot of its own."""
        B = self.slots.shape[0]
        tz.require(B > 0 or self.tokens == 0, f"there are {self.tokens} tokens, but no sequences")
        _check[workgroups_for(B, B * B)](self, states)


@tz.kernel
def _check(sequences: Sequences, states: int) -> None:
    tz.set_workgroup(THREADS)
    slots, query_indptr, lengths, T = sequences
    B = slots.shape[0]
    tz.require(
        query_indptr[0] == 0 and query_indptr[B] == T,
        f"query_indptr runs from {query_indptr[0]} to {query_indptr[B]}; it should run from 0 to {T}",
    )
    (first, last), width = my_share(B), 4 * max(tz.target().threads, 4)
    for b in range(first, last):
        start, stop, slot = query_indptr[b], query_indptr[b + 1], slots[b]
        tz.require(0 <= start <= stop, f"query_indptr holds {start} and then {stop}; it should ascend from 0")
        tz.require(
            lengths[b] >= stop - start,
            f"lengths[{b}] is {lengths[b]}; it should count the sequence's {stop - start} new tokens too",
        )
        if start < stop:
            tz.require(0 <= slot < states, f"slots[{b}] is {slot}; state has {states} slots")
            for first_other in range(0, b, width):
                others = tz.span(first_other, width)
                is_live = query_indptr[others] != query_indptr[1:][others]
                other = tz.min(tz.where(is_live & (slots[others] == slot), others, b))
                tz.require(
                    other >= b,
                    f"slots[{other}] and slots[{b}] are both {slot}; each sequence should have its own",
                )


def check_sequences(slots: Operand, query_indptr: Operand, lengths: Operand) -> None:
    """Check the shapes and dtypes of the tensors that describe a ragged batch."""
    (B,) = slots.check("B", dtypes=INDICES).shape
    query_indptr.check(B + 1, dtypes=INDICES)
    lengths.check(B, dtypes=INDICES)
