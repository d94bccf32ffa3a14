"""Where to cut a model's tensors among ranks, so that every cut falls between blocks of scales."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from math import gcd, lcm
from typing import Literal, NamedTuple, TypeAlias, get_args

from terrazzo.checkpoints.names import summarize
from terrazzo.checkpoints.quantizing import scale_block
from terrazzo.checkpoints.weights import Shard, Weight
from terrazzo.diagnostics import warn_once

Parallel: TypeAlias = Literal["tensor", "expert"]
# Each rank's range of the items along an axis.
Runs: TypeAlias = list[range]

ROWS, COLUMNS = 0, 1
# Where one scale spans a whole row, 4-bit codes and regrouped scales still come in runs this long.
_NARROWEST_GROUP = 16


class Axis(NamedTuple):
    """One axis of the weight `key`. If it has `sections`, each holds all the items, at that width."""

    key: str
    number: int
    sections: tuple[int, ...] = ()


class Cuts:
    """One rank's `shards` of `weights`. A cut returns each rank's items, or None if it cannot be made."""

    def __init__(self, weights: Mapping[str, Weight], rank: int, count: int) -> None:
        self._weights, self._rank, self._count = weights, rank, count
        self.shards: dict[str, Shard] = {}
        self._slow_paths = defaultdict[str, list[str]](list)
        self._reordered: set[str] = set()

    def rows(self, *layers: str, sections: tuple[int, ...] = ()) -> list[Axis]:
        """Return the first axes of the layers' weights and biases, or of bare tensors, where they exist."""
        keys = [layer + suffix for layer in layers for suffix in ("", ".weight", ".bias")]
        return [Axis(key, ROWS, sections) for key in keys if key in self._weights]

    def cut(self, items: int, axes: Sequence[Axis], unit: int | None = None) -> Runs | None:
        """Cut axes that each consist of `items` items, such as heads."""
        unit = unit or self._unit(items, axes)
        if items % unit and any(len(axis.sections) > 1 for axis in axes):
            return None  # the next section would start inside a block
        if runs := partition(items, unit, self._count):
            self._take(runs[self._rank], items, axes)
        return runs

    def cut_heads(
        self, heads: int, axes: Sequence[Axis], kv_heads: int, kv_axes: Sequence[Axis]
    ) -> Runs | None:
        """Cut query heads, and the KV heads that serve them."""
        if runs := self.cut(kv_heads, [*axes, *kv_axes]):
            group = heads // kv_heads
            return [range(run.start * group, run.stop * group) for run in runs]
        # With more ranks than KV heads, several hold the same one and divide its queries.
        has_whole_blocks = kv_heads == 1 or self._unit(kv_heads, kv_axes) == 1
        if self._count % kv_heads or heads % (self._count * self._unit(heads, axes)) or not has_whole_blocks:
            return None
        own = self._rank * kv_heads // self._count
        self._take(range(own, own + 1), kv_heads, kv_axes)
        return self.cut(heads, axes)

    def cut_experts(self, path: str, keys: Sequence[str], *, is_required: bool = False) -> Runs | None:
        """Cut the stacks `keys` of the layer `path` into whole experts."""
        runs = self.cut(self._weights[keys[0]].shape[0], [Axis(key, ROWS) for key in keys], unit=1)
        if runs is None and is_required:
            raise ValueError(f"{path} has fewer experts than there are ranks, {self._count}")
        return runs

    def note(self, path: str, reason: str) -> None:
        """Keep a part that is not split well for `warn`."""
        self._slow_paths[reason].append(path)

    def note_too_small(self, path: str) -> None:
        reason = f"with too few heads, experts or scale blocks for {self._count}"
        if any(key.startswith(f"{path}.") for key in self._reordered):
            reason = "since g_idx reorders the columns that would be cut"
        self.note(path, f"whole on every rank, {reason}")

    def warn(self) -> None:
        for reason, paths in self._slow_paths.items():
            warn_once("%s: %s", summarize(paths), reason)

    def _block(self, axis: Axis) -> int:
        if axis.number == COLUMNS and self._weights[axis.key].order is not None:
            self._reordered.add(axis.key)  # each of its groups has columns from all over the row
            return self._weights[axis.key].shape[COLUMNS]
        block = scale_block(self._weights[axis.key])[axis.number]
        return block or (_NARROWEST_GROUP if axis.number == COLUMNS else 1)

    def _widths(self, axis: Axis, items: int) -> tuple[int, ...]:
        return axis.sections or (self._weights[axis.key].shape[axis.number] // items,)

    def _unit(self, items: int, axes: Sequence[Axis]) -> int:
        return shard_granularity(
            (width, self._block(axis)) for axis in axes for width in self._widths(axis, items)
        )

    def _take(self, own: range, items: int, axes: Sequence[Axis]) -> None:
        for axis in axes:
            widths, ndim = self._widths(axis, items), len(self._weights[axis.key].shape)
            starts = accumulate((items * width for width in widths), initial=0)
            kept = [
                range(start + own.start * width, start + own.stop * width)
                for width, start in zip(widths, starts, strict=False)
            ]
            self.shards[axis.key] = tuple(kept if number == axis.number else None for number in range(ndim))


def check_parallel(parallel: object) -> None:
    if parallel not in get_args(Parallel):
        raise ValueError(f"parallel is {parallel!r:.80}; it should be one of {get_args(Parallel)}")


def no_experts(architecture: type) -> ValueError:
    return ValueError(f"parallel is 'expert', but {architecture.__name__} has no experts that Terrazzo runs")


def shard_granularity(widths_and_blocks: Iterable[tuple[int, int]]) -> int:
    """Return the fewest items, such as heads, that fill whole scale blocks in every matrix."""
    return lcm(*(block // gcd(block, width) for width, block in widths_and_blocks))


def partition(size: int, unit: int, count: int) -> Runs | None:
    """Split `size` into `count` even ranges that begin at multiples of `unit`; None if one would be empty."""
    units = -(-size // unit)
    if units < count:
        return None
    # The last unit may be short, so the last runs are those that take one more.
    each, extra = divmod(units, count)
    starts = [unit * (rank * each + max(0, rank - (count - extra))) for rank in range(count)]
    return [range(start, stop) for start, stop in pairwise([*starts, size])]
