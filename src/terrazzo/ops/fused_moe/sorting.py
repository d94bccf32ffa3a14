"""A stable counting sort of the router's choices by expert, for every target.

A *pair* is `token * k + slot`, a flat index into `topk_ids`. A *position* is an index into the sorted pairs.
"""

from typing import NamedTuple

import terrazzo as tz

_LANES = 16
_SLOT_LANES = 8  # the threads that share a token's slots
_CPU_TOKENS = 256  # in a workgroup of _read_ids
_THREAD_KEYS = 16
# In AITER's format, a sorted id is (slot << TOKEN_BITS) | token.
TOKEN_BITS = 24


class TopK(NamedTuple):
    """The router's choices for the tokens from `first_token` on, and the masks that say which count."""

    ids: tz.Tensor  # [tokens, k]
    local_experts: tz.Index  # how many experts have weights here
    mask: tz.Tensor | None  # [global experts]
    live_tokens: tz.Tensor | None  # one element
    first_token: tz.Index = 0

    @tz.function
    def global_experts(self) -> tz.Index:
        return self.local_experts if self.mask is None else self.mask.shape[0]

    @tz.function
    def live_count(self) -> tz.Index:
        tokens = self.ids.shape[0]
        if self.live_tokens is None:
            return tokens
        return tz.clamp(max(self.live_tokens.unchecked()[0].to(tz.int64), 0) - self.first_token, 0, tokens)


class SortedPairs(NamedTuple):
    """The pairs that count, sorted by expert. Each expert's are cut into blocks of at most `block_m`."""

    pairs: tz.Tensor  # [position]
    positions: tz.Tensor  # [pair], or -1 for a pair that is skipped
    blocks: tz.Tensor  # [block, 3]
    totals: tz.Tensor  # how many blocks, and how many positions, are in use

    @tz.function
    def num_blocks(self) -> tz.Scalar:
        return self.totals.unchecked()[0].to(tz.int64)

    @tz.function
    def num_positions(self) -> tz.Scalar:
        return self.totals.unchecked()[1].to(tz.int64)

    @tz.function
    def block(self, index: tz.Index) -> list[tz.Scalar]:
        """A block's local expert, its first position, and its number of pairs."""
        return [self.blocks.unchecked()[index, field].to(tz.int64) for field in range(3)]


@tz.function
def _tokens_per_workgroup() -> int:
    return tz.target().threads // _SLOT_LANES if tz.target().is_gpu else _CPU_TOKENS


@tz.kernel
def _read_ids(topk: TopK, keys: tz.Tensor, positions: tz.Tensor) -> None:
    """Write each pair's sort key: its expert, or -1.

    On a GPU later kernels run even after a failed check, so the checks follow the writes.
    """
    (tokens, k), first = topk.ids.shape, tz.program_id(0) * _tokens_per_workgroup()
    lanes = min(tz.target().threads, _SLOT_LANES)
    live, experts, highest = topk.live_count(), topk.global_experts(), -1
    end = min(first + _tokens_per_workgroup(), tokens)
    for token in range(first + tz.thread_id() // lanes, end, tz.target().threads // lanes):
        for slot in range(tz.thread_id() % lanes, k, lanes):
            expert = topk.ids.unchecked()[token, slot].to(tz.int64) if token < live else -1
            keys.unchecked()[token * k + slot] = expert if 0 <= expert < experts else -1
            positions.unchecked()[token * k + slot] = -1
            highest = max(highest, expert)
    tz.require(highest < experts, f"topk_ids holds {highest}; with {experts} experts it should be less")


@tz.function
def _tile_size() -> int:
    return max(_LANES, tz.target().threads)


@tz.function
def _keys_at_once() -> int:
    return tz.target().threads * _THREAD_KEYS


@tz.function
def _sum_cdiv(values: tz.Tensor, divisor: tz.Index = 1) -> tz.Scalar:
    """The sum of `cdiv(value, divisor)` over a tensor."""
    total = tz.zeros(_tile_size(), tz.int32)
    for start in range(0, values.shape[0], _tile_size()):
        total += tz.cdiv(values[tz.span(start, _tile_size())].to(tz.int32), divisor)
    return tz.sum(total)


@tz.kernel
def _histogram(topk: TopK, keys: tz.Tensor, counts: tz.Tensor, local_ids: tz.Tensor) -> None:
    """Count one global expert's pairs, and find its local id."""
    expert, matches = tz.program_id(0), tz.zeros(_keys_at_once(), tz.int32)
    local, flag = expert, 1
    if topk.mask is not None:
        local, flag = _sum_cdiv(topk.mask[:expert]), topk.mask.unchecked()[expert].to(tz.int64)
    if flag == 1 and 0 <= local < topk.local_experts:
        for start in range(0, keys.shape[0], _keys_at_once()):
            matches += (keys.load(tz.span(start, _keys_at_once()), -1) == expert.to(tz.int32)).to(tz.int32)
    count = tz.sum(matches)
    if tz.thread_id() == 0:
        counts.unchecked()[expert], local_ids.unchecked()[expert] = count, local
        tz.require(0 <= flag <= 1, f"expert_mask holds {flag}; it should hold only 0 and 1")


@tz.function
def _scatter_pairs(keys: tz.Tensor, expert: tz.Scalar, position: tz.Scalar, result: SortedPairs) -> None:
    """Write an expert's pairs from `position` on, in order."""
    pairs, positions = result.pairs, result.positions
    for start in range(0, keys.shape[0], _keys_at_once()):
        if tz.target().is_gpu:
            places = tz.span(start, _keys_at_once())
            is_own = keys.load(places, -1) == expert
            ranks = tz.cumsum(is_own.to(tz.int32))
            pairs.store(position - 1 + ranks, places.to(tz.int32), is_own)
            positions.store(places, position - 1 + ranks, is_own)
            position += tz.max(ranks)
        elif tz.any(keys.load(tz.lanes(start, _THREAD_KEYS), -1) == expert):
            for pair in range(start, min(start + _THREAD_KEYS, keys.shape[0])):
                if keys.unchecked()[pair] == expert:
                    pairs.unchecked()[position], positions.unchecked()[pair] = pair, position
                    position += 1


@tz.kernel
def _scatter(
    keys: tz.Tensor, counts: tz.Tensor, local_ids: tz.Tensor, result: SortedPairs, block_m: tz.Scalar
) -> None:
    """Write one expert's pairs and blocks. The last expert also writes the totals."""
    expert = tz.program_id(0)
    count, is_last = counts.unchecked()[expert], expert == counts.shape[0] - 1
    if count == 0 and not is_last:
        return
    first, first_block = _sum_cdiv(counts[:expert]), _sum_cdiv(counts[:expert], block_m.to(tz.int32))
    _scatter_pairs(keys, expert.to(tz.int32), first, result)
    for block in range(tz.thread_id(), tz.cdiv(count, block_m), tz.target().threads):
        fields = local_ids.unchecked()[expert], first + block * block_m, min(block_m, count - block * block_m)
        for i, field in enumerate(fields):
            result.blocks.unchecked()[first_block + block, i] = field
    if is_last and tz.thread_id() == 0:
        result.totals[0], result.totals[1] = first_block + tz.cdiv(count, block_m), first + count


@tz.kernel
def require_mask_fits(mask: tz.Tensor, experts: int) -> None:
    total = _sum_cdiv(mask)
    tz.require(total == experts, f"expert_mask sums to {total}; it should be {experts}, as the weights have")


@tz.function
def max_blocks(pairs: tz.Index, experts: tz.Index, block_m: tz.Index) -> tz.Index:
    """The most blocks that so many pairs can need, however they are routed."""
    return min(pairs, (pairs + min(experts, pairs) * (block_m - 1)) // block_m)


class Sorter(NamedTuple):
    """The workspace of a sort, which can be reused for each chunk of tokens."""

    keys: tz.Tensor
    counts: tz.Tensor
    local_ids: tz.Tensor
    result: SortedPairs
    block_m: tz.Index

    @tz.function
    def sort(self, topk: TopK) -> SortedPairs:
        (tokens, k), (pairs, positions, blocks, totals) = topk.ids.shape, self.result
        keys, experts = self.keys[: tokens * k], self.counts.shape[0]
        _read_ids[tz.cdiv(tokens, _tokens_per_workgroup())](topk, keys, positions)
        _histogram[experts](topk, keys, self.counts, self.local_ids)
        _scatter[experts](keys, self.counts, self.local_ids, self.result, self.block_m)
        most = max_blocks(tokens * k, topk.local_experts, self.block_m)
        return SortedPairs(pairs, positions, blocks[:most], totals)


@tz.function
def allocate_sorter(topk: TopK, max_pairs: tz.Index, block_m: tz.Index) -> Sorter:
    """In a program: allocate a sorter for up to `max_pairs` at a time. There has to be an expert."""
    keys, pairs, positions = [tz.workspace(max_pairs, tz.int32) for _ in range(3)]
    counts, local_ids = [tz.workspace(topk.global_experts(), tz.int32) for _ in range(2)]
    blocks = tz.workspace((max_blocks(max_pairs, topk.local_experts, block_m), 3), tz.int32)
    result = SortedPairs(pairs, positions, blocks, tz.workspace(2, tz.int32))
    return Sorter(keys, counts, local_ids, result, block_m)


@tz.kernel
def _pad_blocks(
    topk: TopK, weights: tz.Tensor, result: SortedPairs, outputs: tuple[tz.Tensor, ...], size: int
) -> None:
    """Write one block in AITER's format, padded to `size`. Unused blocks are all padding, of expert -1."""
    (tokens, k), block = weights.shape, tz.program_id(0)
    sorted_ids, sorted_weights, block_experts, totals = outputs
    expert, first, count = result.block(block) if block < result.num_blocks() else [-1, 0, 0]
    for i in range(tz.thread_id(), min(size, sorted_ids.shape[0] - block * size), tz.target().threads):
        token, slot, weight = tokens, k, 0.0
        if i < count:
            token, slot = divmod(result.pairs[first + i], k)
            weight = weights[token, slot].to(tz.float32)
        sorted_ids[block * size + i] = slot << TOKEN_BITS | token
        sorted_weights[block * size + i] = weight
    if tz.thread_id() == 0:
        if block < block_experts.shape[0]:
            block_experts[block] = expert
        if block == 0:
            totals[0], totals[1] = result.num_blocks() * size, topk.live_count()


@tz.program
def moe_sort_program(
    weights: tz.Tensor,
    ids: tz.Tensor,
    experts: int,
    mask: tz.Tensor | None,
    live_tokens: tz.Tensor | None,
    block_size: int,
    sorted_ids: tz.Tensor,
    sorted_weights: tz.Tensor,
    block_experts: tz.Tensor,
    totals: tz.Tensor,
) -> None:
    topk = TopK(ids, experts, mask, live_tokens)
    result = allocate_sorter(topk, ids.shape[0] * ids.shape[1], block_size).sort(topk)
    outputs = sorted_ids, sorted_weights, block_experts, totals
    _pad_blocks[max(1, block_experts.shape[0])](topk, weights, result, outputs, block_size)
