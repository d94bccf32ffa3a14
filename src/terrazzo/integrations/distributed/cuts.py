"""Where to cut an axis, so that ranks get about as much as each other and no block of scales is divided."""

from collections.abc import Iterable
from itertools import pairwise
from math import gcd, lcm


def least_unit(widths_and_blocks: Iterable[tuple[int, int]]) -> int:
    """The fewest items, such as heads, that fill whole blocks in each matrix where an item is that wide."""
    return lcm(*(block // gcd(block, width) for width, block in widths_and_blocks))


def cut(size: int, unit: int, count: int) -> list[range] | None:
    """`count` runs that cover `size`, and begin at multiples of `unit`. None if one would be empty."""
    units = -(-size // unit)
    if units < count:
        return None
    # The last unit may be short, so the last runs are those that take one more.
    each, extra = divmod(units, count)
    starts = [unit * (rank * each + max(0, rank - (count - extra))) for rank in range(count)]
    return [range(start, stop) for start, stop in pairwise([*starts, size])]
