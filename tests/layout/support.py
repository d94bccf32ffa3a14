"""Strategies, brute-force definitions and a run-time integer for the layout tests."""

import itertools
import math
import operator

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from terrazzo.layout import Layout, LayoutError

quick = settings(
    max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def flat(tree):
    return [leaf for child in tree for leaf in flat(child)] if isinstance(tree, tuple) else [tree]


def offsets(layout):
    """Every offset in index order, from the definition alone: the first leaf varies fastest."""
    extents, strides = flat(layout.shape)[::-1], flat(layout.stride)[::-1]
    return [sum(map(operator.mul, point, strides)) for point in itertools.product(*map(range, extents))]


def attempt(operation, *arguments):
    """The result, or None if it is refused."""
    try:
        return operation(*arguments)
    except LayoutError:
        return None


def small_layouts(extents, strides, rank=2):
    """Every flat layout of this rank over the given sizes and strides."""
    shapes, steps = itertools.product(extents, repeat=rank), itertools.product(strides, repeat=rank)
    return list(itertools.starmap(Layout, itertools.product(shapes, steps)))


def _nest(leaves, cut):
    if len(leaves) == 1:
        return leaves[0]
    return (*leaves[:cut], tuple(leaves[cut:])) if cut < len(leaves) else tuple(leaves)


@st.composite
def layouts(draw, extents=(1, 2, 3, 4, 6), strides=(1, 2, 3, 4, 6, 8, 12, 24, 0, -1, -4), max_leaves=3):
    leaf = st.tuples(st.sampled_from(extents), st.sampled_from(strides))
    shape, stride = zip(*draw(st.lists(leaf, min_size=1, max_size=max_leaves)), strict=True)
    cut = draw(st.integers(0, max_leaves))
    return Layout(_nest(shape, cut), _nest(stride, cut))


@st.composite
def tileable_layouts(draw, extents=(1, 2, 3, 4), gaps=(1, 1, 2, 3), max_leaves=3):
    """Layouts that have a complement: in some order, each stride is a multiple of the span before it."""
    leaf = st.tuples(st.sampled_from(extents), st.sampled_from(gaps))
    leaves, span = [], 1
    for extent, gap in draw(st.lists(leaf, min_size=1, max_size=max_leaves)):
        leaves.append((extent, span * gap))
        span = math.prod(leaves[-1])
    shape, stride = zip(*draw(st.permutations(leaves)), strict=True)
    cut = draw(st.integers(0, max_leaves))
    return Layout(_nest(shape, cut), _nest(stride, cut))


class NotStatic(TypeError):
    pass


class Symbol:
    """Behaves as the compiler's run-time integers do, and carries its value for the tests to look at."""

    def __init__(self, value, text="n"):
        self.value, self.text = value, text

    def __bool__(self):
        raise AssertionError(f"branched on {self.text}")

    def __index__(self):
        raise NotStatic(self.text)

    __hash__ = object.__hash__


def _define(name, sign):
    def apply(left, right):
        texts = [side.text if isinstance(side, Symbol) else str(side) for side in (left, right)]
        value = getattr(operator, f"__{name}__")(substitute(left), substitute(right))
        return Symbol(value, f"({texts[0]} {sign} {texts[1]})")

    setattr(Symbol, f"__{name}__", apply)
    setattr(Symbol, f"__r{name}__", lambda self, other: apply(other, self))


_OPERATORS = "add + sub - mul * floordiv // mod % and & xor ^ lshift << rshift >> eq == ne != lt < gt >"
for _name, _sign in zip(*[iter(_OPERATORS.split())] * 2, strict=True):
    _define(_name, _sign)


def substitute(thing):
    """`thing` with each Symbol replaced by its value."""
    if isinstance(thing, Layout):
        return Layout(substitute(thing.shape), substitute(thing.stride))
    if isinstance(thing, tuple):
        return tuple(map(substitute, thing))
    return thing.value if isinstance(thing, Symbol) else thing


def hide(layout, values, symbols):
    """`layout` with each leaf that is in `values` replaced by that value's Symbol in `symbols`."""

    def convert(tree):
        if isinstance(tree, tuple):
            return tuple(map(convert, tree))
        return symbols.setdefault(tree, Symbol(tree)) if tree in values else tree

    return Layout(convert(layout.shape), convert(layout.stride))
