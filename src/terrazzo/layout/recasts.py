"""The layout of the same memory, read as elements of another width."""

from math import gcd

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import as_static, is_static, multiply, same
from terrazzo.layout.nested import unflatten
from terrazzo.layout.strided import Layout, Leaf, leaves_of


def recast(layout: Layout, from_bits: int, to_bits: int) -> Layout:
    """The layout of `to_bits`-wide elements over the bits that `layout` covers with `from_bits`-wide ones.

    The nesting is kept. The leaf of stride 1 changes its size, and the other leaves their strides.
    """
    leaves = leaves_of(layout)
    from_bits, to_bits = as_static(from_bits, "from_bits"), as_static(to_bits, "to_bits")
    if from_bits < 1 or to_bits < 1:
        raise LayoutError(f"from_bits and to_bits must be positive, but are {from_bits} and {to_bits}")
    common = gcd(from_bits, to_bits)
    try:
        if from_bits > common:
            leaves = _narrow(leaves, from_bits // common, whole=to_bits // common)
        if to_bits > common:
            leaves = _widen(leaves, to_bits // common)
    except LayoutError as cause:
        raise LayoutError(f"cannot recast {layout} from {from_bits} to {to_bits} bits: {cause}") from None
    return Layout(
        unflatten((leaf.extent for leaf in leaves), layout.shape),
        unflatten((leaf.stride for leaf in leaves), layout.shape),
    )


def _narrow(leaves: list[Leaf], parts: int, whole: int) -> list[Leaf]:
    """Split each element into `parts`, of which `whole` will then be joined again."""
    contiguous = [position for position, leaf in enumerate(leaves) if same(leaf.stride, 1)]
    if not contiguous:
        raise LayoutError("no leaf is known to have stride 1")
    # In (4,1):(1,1) or (1,4):(1,1), the leaf of size 1 is the inner one, unless its parts cannot be joined.
    inner = min(contiguous, key=lambda position: same(leaves[position].extent, 1) != (whole == 1))
    return [
        Leaf(multiply(extent, parts), 1) if position == inner else Leaf(extent, multiply(stride, parts))
        for position, (extent, stride) in enumerate(leaves)
    ]


def _widen(leaves: list[Leaf], parts: int) -> list[Leaf]:
    """Join each `parts` adjacent elements, which may lie along several leaves."""
    joined: dict[int, Leaf] = {}
    run = 1
    while run < parts:
        position = _leaf_with_stride(leaves, run)
        extent, missing = leaves[position].extent, parts // run
        if not is_static(extent):
            raise LayoutError(f"whether {missing} divides {leaves[position]} depends on a run-time value")
        if extent % missing and missing % extent:
            raise LayoutError(f"{leaves[position]} does not divide into groups of {missing}")
        taken = gcd(extent, missing)
        joined[position] = Leaf(extent // taken, 1)
        run *= taken
    return [
        joined[position] if position in joined else _rescale(leaf, parts)
        for position, leaf in enumerate(leaves)
    ]


def _leaf_with_stride(leaves: list[Leaf], stride: int) -> int:
    for position, leaf in enumerate(leaves):
        if same(leaf.stride, stride) and not same(leaf.extent, 1):
            return position
    raise LayoutError(f"the elements to join are not adjacent: no leaf is known to have stride {stride}")


def _rescale(leaf: Leaf, parts: int) -> Leaf:
    if is_static(leaf.stride) and leaf.stride % parts == 0:
        return Leaf(leaf.extent, leaf.stride // parts)
    if same(leaf.extent, 1):
        return Leaf(1, 0)
    if is_static(leaf.stride):
        raise LayoutError(f"{parts} does not divide the stride of {leaf}")
    raise LayoutError(f"whether {parts} divides the stride of {leaf} depends on a run-time value")
