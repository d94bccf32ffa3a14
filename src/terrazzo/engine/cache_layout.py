"""Divides a memory budget among the pools of a model's caches."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import lcm, prod

from terrazzo.formats.dtypes import DType, bfloat16, float8_e4m3fn, float16, float32
from terrazzo.models.batch import Cache, Need, PagedCache, StateCache
from terrazzo.ops.checks import whole_number

# The tokens of the smallest page, and the step in which the prefix cache compares prompts.
BLOCK = 16
# The budget is divided as sequences of this length would use it.
_TYPICAL_LENGTH = 4096
# Unless the user sets a budget, cached prefixes grow only to this share of the weights' size, so that
# resident memory soon levels off; but to at least a few conversations of this length.
_KEPT_SHARE, _MIN_KEPT, _KEPT_LENGTH = 1 / 4, 8, 1024
# A conversation leaves a snapshot of its states at its end, and two near the end of its prompt.
_SNAPSHOTS = 3
KV_CACHE_DTYPES = {"float32": float32, "bfloat16": bfloat16, "float16": float16, "fp8": float8_e4m3fn}
_MAXIMA = {
    "kv_cache_bytes": 1 << 46,
    "max_context": 2**31 - 1,
    "max_sequences": 4096,
    "max_step_tokens": 1 << 16,
}


@dataclass(frozen=True)
class Limits:
    """The options of `Engine` that size its cache and its steps, checked."""

    kv_cache_bytes: int | None
    max_context: int | None
    max_sequences: int
    max_step_tokens: int

    def __post_init__(self) -> None:
        for name, most in _MAXIMA.items():
            if (value := getattr(self, name)) is not None or name in ("max_sequences", "max_step_tokens"):
                object.__setattr__(self, name, whole_number(value, name, 1, most))


@dataclass(frozen=True)
class Group:
    """Caches whose pages are numbered alike: those with one window, or else all the recurrent states.

    Attributes:
        window: The key of their page table in a `Batch`.
        page_size: The tokens of a page. It is 0 for states, of which a page is one sequence's.
        reach: How many tokens, its own included, lie between a token and the oldest row that it reads.
        pages: The size of the pool.
        spare: How many unused pages may stay cached before the oldest is preferred to untouched memory.
    """

    dtypes: Mapping[Cache, DType]
    window: int | None = None
    page_size: int = 0
    reach: int | None = None
    pages: int = 0
    spare: int = 0

    def page_shape(self, cache: Cache) -> tuple[int, ...]:
        return (self.page_size // cache.ratio, *cache.shape) if isinstance(cache, PagedCache) else cache.shape

    @property
    def page_bytes(self) -> int:
        return sum(prod(self.page_shape(cache)) * dtype.itemsize for cache, dtype in self.dtypes.items())

    def first_page(self, index: int) -> int:
        """The first page of its sequence that the token at `index` reads."""
        return 0 if self.reach is None else max(index - self.reach + 1, 0) // self.page_size

    def peak(self, length: int, chunk: int) -> int:
        """The most pages that a sequence holds at once, if it grows to `length` by `chunk` tokens a step."""
        if not self.page_size:
            return 1
        if self.reach is not None:  # The window is measured from a whole block, and may start inside a page.
            length = min(length, self.reach + BLOCK + chunk + self.page_size)
        return -(-length // self.page_size)

    def kept(self, length: int) -> int:
        """The pages that a finished conversation of this length leaves in the prefix cache."""
        return min(2 * self.peak(length, 0), -(-length // self.page_size)) if self.page_size else _SNAPSHOTS


@dataclass(frozen=True)
class CacheLayout:
    """The pools of an engine. One sequence of `max_context` tokens always fits in them."""

    groups: tuple[Group, ...]
    max_context: int
    max_sequences: int
    max_step_tokens: int

    @property
    def nbytes(self) -> int:
        return sum(group.pages * group.page_bytes for group in self.groups)


def _dtype_of(cache: PagedCache, wanted: DType | None) -> DType:
    if wanted is float8_e4m3fn:
        return wanted if cache.may_be_fp8 else cache.dtype
    return wanted if wanted and cache.may_be_half and cache.dtype is float32 else cache.dtype


def cache_groups(needs: Iterable[Need], dtype: DType | None = None) -> list[Group]:
    """Sort a model's caches into groups, which have no pages yet. `dtype` goes to those that take it."""
    windows: dict[int | None, list[PagedCache]] = {}
    states: dict[Cache, DType] = {}
    for each in needs:
        if isinstance(each, PagedCache):
            windows.setdefault(each.window, []).append(each)
        elif isinstance(each, StateCache):
            states[each] = each.dtype
    groups = []
    for window, caches in windows.items():
        dtypes: dict[Cache, DType] = {each: _dtype_of(each, dtype) for each in caches}
        ratios = [each.ratio for each in caches]
        reach = None if window is None else (window + 1) * max(ratios) - 1
        groups.append(Group(dtypes, window, lcm(BLOCK, *ratios), reach))
    return [*groups, Group(states)] if states else groups


def keeps(groups: Iterable[Group], dtype: DType) -> bool:
    """Whether any paged cache has this dtype."""
    return any(dtype in group.dtypes.values() for group in groups if group.page_size)


def plan_layout(
    groups: list[Group], limits: Limits, model_context: int, free_bytes: int, weight_bytes: int
) -> CacheLayout:
    """Settle what `limits` leaves open, and size the pools. Raises ValueError if the context cannot fit."""
    budget, chunk = limits.kv_cache_bytes or free_bytes // 2, limits.max_step_tokens

    def needed(length: int) -> int:
        return sum(group.peak(length, chunk) * group.page_bytes for group in groups)

    if (limits.max_context or 0) > model_context:
        raise ValueError(f"max_context is {limits.max_context:,}; the model's limit is {model_context:,}")
    fitting = bisect_right(range(1, model_context + 1), budget, key=needed)
    if fitting < (least := limits.max_context or min(BLOCK, model_context)):
        raise ValueError(
            f"a context of {least:,} tokens needs a KV cache of {needed(least):,} bytes, "
            f"but kv_cache_bytes is {budget:,}{'' if limits.kv_cache_bytes else ', half of the free memory'}"
        )
    context, sequences = limits.max_context or fitting, min(limits.max_sequences, chunk)

    kept = [group.kept(_KEPT_LENGTH) for group in groups]
    kept_bytes = limits.kv_cache_bytes or int(weight_bytes * _KEPT_SHARE)
    conversations = max(_MIN_KEPT, kept_bytes // max(_bytes(groups, kept), 1))
    groups = [replace(group, spare=conversations * count) for group, count in zip(groups, kept, strict=True)]
    pages = _share_out(groups, budget, context, sequences, chunk)
    sized = (replace(group, pages=count) for group, count in zip(groups, pages, strict=True))
    return CacheLayout(tuple(sized), context, sequences, chunk)


def _share_out(groups: list[Group], budget: int, context: int, sequences: int, chunk: int) -> list[int]:
    """Give each pool the pages for one sequence of the whole context, and then its share of the rest."""
    pages = [group.peak(context, chunk) for group in groups]
    useful = [sequences * count + group.spare for count, group in zip(pages, groups, strict=True)]
    # A pool that has all it can use leaves its share to the others, in the next round.
    for _ in groups:
        rooms = [most - count for most, count in zip(useful, pages, strict=True)]
        shares = [group.kept(min(context, _TYPICAL_LENGTH)) for group in groups]
        shares = [share if room else 0 for share, room in zip(shares, rooms, strict=True)]
        left, total = budget - _bytes(groups, pages), max(_bytes(groups, shares), 1)
        for at, room in enumerate(rooms):
            pages[at] += min(room, left * shares[at] // total)
    return pages


def _bytes(groups: list[Group], pages: list[int]) -> int:
    return sum(count * group.page_bytes for count, group in zip(pages, groups, strict=True))
