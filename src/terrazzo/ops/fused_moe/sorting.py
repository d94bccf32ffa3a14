"""A stable counting sort of (token, slot) pairs by expert, for every target. A pair is token * k + slot."""

from typing import Any, NamedTuple

import terrazzo as tz

_LANES = 16
_TOKENS_IN_WORKGROUP = 256
# In AITER's form, an entry is (slot << TOKEN_BITS) | token.
TOKEN_BITS = 24


class Choices(NamedTuple):
    """What the router chose for the tokens from `first_token` on, and which of that counts."""

    ids: tz.Tensor  # [tokens, k]
    experts: Any  # how many have weights here
    mask: Any  # [all experts], or None
    live_tokens: Any  # one element, or None
    first_token: Any = 0

    @tz.function
    def all_experts(self) -> Any:
        return self.experts if self.mask is None else self.mask.shape[0]

    @tz.function
    def live_count(self) -> Any:
        tokens = self.ids.shape[0]
        if self.live_tokens is None:
            return tokens
        return tz.clamp(max(self.live_tokens.unchecked()[0].to(tz.int64), 0) - self.first_token, 0, tokens)


class Runs(NamedTuple):
    """The pairs that count, by expert. Each expert's are cut into runs of a given length at most."""

    pairs: tz.Tensor  # [place]
    places: tz.Tensor  # [pair]: its place, or -1
    table: tz.Tensor  # [run, 3]: the local expert, the first place, and the length
    totals: tz.Tensor  # the runs, and the places, that are in use

    @tz.function
    def in_use(self) -> Any:
        return self.totals.unchecked()[0].to(tz.int64)

    @tz.function
    def placed(self) -> Any:
        return self.totals.unchecked()[1].to(tz.int64)

    @tz.function
    def run(self, number: Any) -> Any:
        return [self.table.unchecked()[number, field].to(tz.int64) for field in range(3)]


@tz.kernel
def _read_ids(choices: Choices, keys: tz.Tensor, places: tz.Tensor) -> None:
    """On a GPU later kernels run even after a failure, so each check comes when all is safely written."""
    (tokens, slots), first = choices.ids.shape, tz.program_id(0) * _TOKENS_IN_WORKGROUP
    live, experts, highest = choices.live_count(), choices.all_experts(), -1
    for token in range(
        first + tz.thread_id(), min(first + _TOKENS_IN_WORKGROUP, tokens), tz.target().threads
    ):
        for slot in range(slots):
            expert = choices.ids.unchecked()[token, slot].to(tz.int64) if token < live else -1
            keys.unchecked()[token * slots + slot] = expert if 0 <= expert < experts else -1
            places.unchecked()[token * slots + slot] = -1
            highest = max(highest, expert)
    tz.require(highest < experts, f"topk_ids holds {highest}; with {experts} experts it should be less")


@tz.function
def _tile_size() -> int:
    return max(_LANES, tz.target().threads)


@tz.function
def _sum_of_blocks(values: tz.Tensor, block: Any = 1) -> Any:
    """How many blocks the values fill, each on its own."""
    total = tz.zeros(_tile_size(), tz.int32)
    for start in range(0, values.shape[0], _tile_size()):
        part = values[tz.span(start, _tile_size())].to(tz.int32)
        total += tz.cdiv(part, block)
    return tz.sum(total)


@tz.kernel
def _count(choices: Choices, keys: tz.Tensor, counts: tz.Tensor, local_ids: tz.Tensor) -> None:
    expert, matches = tz.program_id(0), tz.zeros(_tile_size(), tz.int32)
    local, flag = expert, 1
    if choices.mask is not None:
        local, flag = _sum_of_blocks(choices.mask[:expert]), choices.mask.unchecked()[expert].to(tz.int64)
    if flag == 1 and 0 <= local < choices.experts:
        for start in range(0, keys.shape[0], _tile_size()):
            matches += (keys.load(tz.span(start, _tile_size()), -1) == expert.to(tz.int32)).to(tz.int32)
    count = tz.sum(matches)
    if tz.thread_id() == 0:
        counts.unchecked()[expert], local_ids.unchecked()[expert] = count, local
        tz.require(0 <= flag <= 1, f"expert_mask holds {flag}; it should hold only 0 and 1")


@tz.function
def _sum_of_earlier_threads(value: Any) -> Any:
    thread, total = tz.thread_id(), value
    for distance in [1 << bit for bit in range(tz.target().threads.bit_length() - 1)]:
        earlier = tz.shuffle(total, max(thread - distance, 0))
        total += tz.where(thread >= distance, earlier, 0)
    return total - value


@tz.function
def _place_pairs(keys: tz.Tensor, expert: Any, first: Any, runs: Runs) -> None:
    """Each thread takes a stretch of the pairs, and places its matches after those of earlier threads."""
    share = tz.cdiv(keys.shape[0], tz.target().threads * _LANES) * _LANES
    begin, place = tz.thread_id() * share, first
    end = min(begin + share, keys.shape[0])
    if tz.target().threads > 1:
        found = tz.splat(0, _LANES, tz.int32)
        for start in range(begin, end, _LANES):
            found += (keys.load(tz.lanes(start, _LANES), -1) == expert).to(tz.int32)
        place += _sum_of_earlier_threads(tz.sum(found))
    for start in range(begin, end, _LANES):
        if tz.any(keys.load(tz.lanes(start, _LANES), -1) == expert):
            for pair in range(start, min(start + _LANES, end)):
                if keys.unchecked()[pair] == expert:
                    runs.pairs.unchecked()[place], runs.places.unchecked()[pair] = pair, place
                    place += 1


@tz.kernel
def _place(keys: tz.Tensor, counts: tz.Tensor, local_ids: tz.Tensor, runs: Runs, length: Any) -> None:
    expert = tz.program_id(0)
    count, is_last = counts.unchecked()[expert], expert == counts.shape[0] - 1
    if count == 0 and not is_last:
        return
    first, first_run = _sum_of_blocks(counts[:expert]), _sum_of_blocks(counts[:expert], length.to(tz.int32))
    _place_pairs(keys, expert.to(tz.int32), first, runs)
    for run in range(tz.thread_id(), tz.cdiv(count, length), tz.target().threads):
        fields = local_ids.unchecked()[expert], first + run * length, min(length, count - run * length)
        for number, field in enumerate(fields):
            runs.table.unchecked()[first_run + run, number] = field
    if is_last and tz.thread_id() == 0:
        runs.totals[0], runs.totals[1] = first_run + tz.cdiv(count, length), first + count


@tz.kernel
def require_mask_fits(mask: tz.Tensor, experts: int) -> None:
    total = _sum_of_blocks(mask)
    tz.require(total == experts, f"expert_mask sums to {total}; it should be {experts}, as the weights have")


@tz.function
def most_runs(pairs: Any, experts: Any, length: Any) -> Any:
    return min(pairs, (pairs + min(experts, pairs) * (length - 1)) // length)


class Sorter(NamedTuple):
    """The workspace of a sort, which serves any number of them."""

    keys: tz.Tensor
    counts: tz.Tensor
    local_ids: tz.Tensor
    runs: Runs
    length: Any

    @tz.function
    def sort(self, choices: Choices) -> Runs:
        tokens, slots = choices.ids.shape
        keys, experts = self.keys[: tokens * slots], self.counts.shape[0]
        _read_ids[tz.cdiv(tokens, _TOKENS_IN_WORKGROUP)](choices, keys, self.runs.places)
        _count[experts](choices, keys, self.counts, self.local_ids)
        _place[experts](keys, self.counts, self.local_ids, self.runs, self.length)
        most = most_runs(tokens * slots, choices.experts, self.length)
        return Runs(self.runs.pairs, self.runs.places, self.runs.table[:most], self.runs.totals)


@tz.function
def allocate_sorter(choices: Choices, pairs: Any, length: Any) -> Sorter:
    """For up to `pairs` at a time. There has to be an expert."""
    keys, order, places = [tz.workspace(pairs, tz.int32) for _ in range(3)]
    counts, local_ids = [tz.workspace(choices.all_experts(), tz.int32) for _ in range(2)]
    table = tz.workspace((most_runs(pairs, choices.experts, length), 3), tz.int32)
    return Sorter(keys, counts, local_ids, Runs(order, places, table, tz.workspace(2, tz.int32)), length)


class Blocks(NamedTuple):
    """AITER's form, in which each run is padded to a block."""

    entries: tz.Tensor
    weights: tz.Tensor
    experts: tz.Tensor
    totals: tz.Tensor


@tz.kernel
def _pad_runs(choices: Choices, weights: tz.Tensor, runs: Runs, blocks: Blocks, size: int) -> None:
    """Blocks that are not in use are all padding, of expert -1."""
    (tokens, slots), block = weights.shape, tz.program_id(0)
    expert, first, count = runs.run(block) if block < runs.in_use() else [-1, 0, 0]
    for offset in range(
        tz.thread_id(), min(size, blocks.entries.shape[0] - block * size), tz.target().threads
    ):
        token, slot, weight = tokens, slots, 0.0
        if offset < count:
            token, slot = divmod(runs.pairs[first + offset], slots)
            weight = weights[token, slot].to(tz.float32)
        blocks.entries[block * size + offset] = slot << TOKEN_BITS | token
        blocks.weights[block * size + offset] = weight
    if tz.thread_id() == 0:
        if block < blocks.experts.shape[0]:
            blocks.experts[block] = expert
        if block == 0:
            blocks.totals[0], blocks.totals[1] = runs.in_use() * size, choices.live_count()


@tz.program
def sort_program(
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
    choices = Choices(ids, experts, mask, live_tokens)
    runs = allocate_sorter(choices, ids.shape[0] * ids.shape[1], block_size).sort(choices)
    blocks = Blocks(sorted_ids, sorted_weights, block_experts, totals)
    _pad_runs[max(1, block_experts.shape[0])](choices, weights, runs, blocks, block_size)
