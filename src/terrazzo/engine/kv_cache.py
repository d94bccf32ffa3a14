"""The block manager: gives sequences their pages and state slots, and finds the prefixes that are cached.

Whole pages are shared, since no one writes them again. A page that is partly filled, and a recurrent state,
are copied for the sequence that resumes from them.
"""

from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

from terrazzo.engine.cache_layout import BLOCK, CacheLayout
from terrazzo.engine.pages import PagePool, Prefix
from terrazzo.engine.sequence import Sequence

# Fewer tokens are not worth a snapshot, or a wait for the sequence that is computing them.
MIN_REUSE = 2 * BLOCK
# The next prompt tends to part from this one in the chat template's last tokens, or in a short question.
_MARKS_BEFORE_END = (4, 48)


class Match(NamedTuple):
    """The longest prefix of a sequence that can be resumed from, and how far its tokens are known at all."""

    path: list[Prefix]  # the whole blocks of `hit`
    hit: Prefix
    known: int


class KVCache:
    """Bookkeeping for the pools of a layout. `copy_page(group, source, destination)` moves their contents."""

    def __init__(
        self, layout: CacheLayout, copy_page: Callable[[int, int, int], None], *, keeps_prefixes: bool = True
    ) -> None:
        self.layout, self._copy_page, self.keeps_prefixes = layout, copy_page, keeps_prefixes
        self.pools = [PagePool(group) for group in layout.groups]
        self.paged = [pool for pool in self.pools if pool.group.page_size]
        self.states = next((pool for pool in self.pools if not pool.group.page_size), None)
        self.root = Prefix()

    @property
    def usage(self) -> float:
        """The share of the fullest pool that running sequences hold."""
        return max((len(pool.users) / pool.group.pages for pool in self.pools), default=0.0)

    # Admission

    def match(self, sequence: Sequence) -> Match:
        """Look a sequence up, short of the first token whose logits it needs."""
        tokens, limit, path = sequence.tokens, sequence.first_output, [self.root]
        while (start := path[-1].length) + BLOCK <= limit:
            if (child := path[-1].children.get(tokens[start : start + BLOCK].tobytes())) is None:
                break
            path.append(child)
        keys = (tokens[start:end].tobytes() for end in range(start + 1, min(start + BLOCK - 1, limit) + 1))
        tails = filter(None, map(path[-1].children.get, keys)) if self.states else ()

        # For each pool, where its last missing page ends.
        hit, gaps = self.root, dict.fromkeys(self.paged, 0)
        for prefix in (*path[1:], *tails):
            is_whole = len(prefix.pages) == len(self.pools)
            for pool in self.paged:
                size = pool.group.page_size
                if pool not in prefix.pages and prefix.length % size == 0:
                    gaps[pool] = prefix.length
                is_whole = is_whole and gaps[pool] <= pool.group.first_page(prefix.length) * size
            hit = prefix if is_whole else hit
        return Match(path[: hit.length // BLOCK + 1], hit, start)

    def can_admit(self, sequence: Sequence, match: Match, running: Iterable[Sequence]) -> bool:
        """Whether there is room for all of its tokens, and for those that running sequences have to come."""
        for at, pool in enumerate(self.paged):
            shared = sum(page in pool.users for page in self._whole_pages(pool, match))
            needed = self._wanted(pool, sequence, pool.group.first_page(match.hit.length)) - shared
            for each in running:
                first = each.first_pages[at]
                needed += max(self._wanted(pool, each, first) - (len(each.tables[at]) - first), 0)
            if needed > pool.available:
                return False
        return self.states is None or self.states.available > 0

    def admit(self, sequence: Sequence, match: Match) -> None:
        """Start a sequence from its match."""
        path, hit, known = match
        sequence.path, sequence.computed, sources = path, hit.length, dict(hit.pages)
        path[-1].users += 1
        for pool in self.paged:
            first, pages = pool.group.first_page(hit.length), self._whole_pages(pool, match)
            for page in pages:
                pool.share(page)
            if hit.length % pool.group.page_size:
                pages.append(self._fork(pool, sources[pool]))
            sequence.tables.append(array("i", [-1] * first + pages))
            sequence.first_pages.append(first)
        if self.states:
            source = sources.get(self.states)
            sequence.state_slot = (
                self.states.allocate() if source is None else self._fork(self.states, source)
            )

        sequence.marks = {hit.length}
        ends = [(sequence.prompt_length - distance) // BLOCK * BLOCK for distance in _MARKS_BEFORE_END]
        # Where this prompt parts from an earlier one, a third is likely to.
        for length in (*ends, known):
            if self.keeps_prefixes and length >= hit.length + MIN_REUSE:
                sequence.marks.add(length)

    def _whole_pages(self, pool: PagePool, match: Match) -> list[int]:
        blocks = pool.group.page_size // BLOCK
        ends = match.path[(pool.group.first_page(match.hit.length) + 1) * blocks :: blocks]
        return [prefix.pages[pool] for prefix in ends]

    def _wanted(self, pool: PagePool, sequence: Sequence, first_page: int) -> int:
        """The most pages that a sequence holds until it has generated a block more."""
        length, group = min(len(sequence.tokens) + BLOCK, sequence.max_length), pool.group
        return min(
            group.peak(length, self.layout.max_step_tokens), -(-length // group.page_size) - first_page
        )

    def _fork(self, pool: PagePool, source: int) -> int:
        """Return a new page that holds what `source` does. In a full pool, that may be `source` itself."""
        pool.share(source)
        pool.release(source)  # now the last to be evicted
        if (page := pool.allocate()) != source:
            self._copy_page(self.pools.index(pool), source, page)
        return page

    # Steps

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Give a sequence the pages for `count` more tokens, and return whether there were enough."""
        length = sequence.computed + count
        for pool, table in zip(self.paged, sequence.tables, strict=True):
            while len(table) * pool.group.page_size < length:
                if not pool.available:
                    return False
                table.append(pool.allocate())
        return True

    def until_snapshot(self, sequence: Sequence, count: int) -> int:
        """Cut a chunk of `count` tokens short at the next mark: a state can be saved only between steps."""
        start = sequence.computed
        return (
            min([count, *(mark - start for mark in sequence.marks if mark > start)]) if self.states else count
        )

    def advance(self, sequence: Sequence, count: int) -> None:
        """Note that a step has computed `count` more tokens: cache their blocks, and slide the windows."""
        before, sequence.computed = sequence.computed, sequence.computed + count
        if before // BLOCK == sequence.computed // BLOCK:
            return
        if self.keeps_prefixes:
            self._cache_blocks(sequence)
        # From a whole block, so that the last one can still be resumed from when the sequence ends.
        index = sequence.computed // BLOCK * BLOCK
        for at, (pool, table) in enumerate(zip(self.paged, sequence.tables, strict=True)):
            group = pool.group
            for page in range(sequence.first_pages[at], group.first_page(index)):
                is_read = (group.first_page(mark) <= page < mark / group.page_size for mark in sequence.marks)
                pool.release(table[page], is_valued=any(is_read))
                table[page], sequence.first_pages[at] = -1, page + 1

    def _cache_blocks(self, sequence: Sequence) -> None:
        path = sequence.path
        while path[-1].length + BLOCK <= sequence.computed:
            prefix = self._extend(sequence, path[-1].length + BLOCK)
            for pool, table in zip(self.paged, sequence.tables, strict=True):
                if pool not in prefix.pages:
                    pool.attach(prefix, table[(prefix.length - 1) // pool.group.page_size])
        states = self.states
        if (
            states
            and sequence.computed in sequence.marks
            and states.available
            and states not in path[-1].pages
        ):
            snapshot = states.allocate()
            self._copy_page(self.pools.index(states), sequence.state_slot, snapshot)
            states.attach(path[-1], snapshot)
            states.release(snapshot)

    def _extend(self, sequence: Sequence, length: int) -> Prefix:
        parent = sequence.path[-1]
        prefix = parent.child(sequence.tokens[parent.length : length].tobytes(), length)
        parent.users, prefix.users = parent.users - 1, prefix.users + 1
        sequence.path.append(prefix)
        return prefix

    # Leaving

    def free(self, sequence: Sequence, *, is_between_steps: bool = True) -> None:
        """Take back a sequence's pages, which stay cached. So does its state, if no step has left it torn."""
        path, states = sequence.path, self.states
        if states and self.keeps_prefixes and is_between_steps and sequence.computed >= MIN_REUSE:
            if sequence.computed % BLOCK:
                self._extend(sequence, sequence.computed)
            states.attach(path[-1], sequence.state_slot)
        if states:
            states.release(sequence.state_slot)
        for pool, table, first in zip(self.paged, sequence.tables, sequence.first_pages, strict=True):
            size = pool.group.page_size
            # Its own pages displace any duplicates, so that a conversation ages as a whole.
            for prefix in path[first * size // BLOCK + 1 :]:
                pool.attach(prefix, table[(prefix.length - 1) // size])
            # Last first, since a page is of no use without those before it.
            for page in reversed(table[first:]):
                pool.release(page)
            pool.spare = max(pool.spare, 2 * (len(table) - first))
        self._leave(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Take back the pages of a sequence whose logits were not numbers, and uncache all its prefixes."""
        path = sequence.path
        self.free(sequence, is_between_steps=False)
        for prefix in path:
            for pool in list(prefix.pages):
                pool.detach(prefix)

    def _leave(self, sequence: Sequence) -> None:
        sequence.path[-1].users -= 1
        sequence.path[-1].prune()
        sequence.forget_cache()
