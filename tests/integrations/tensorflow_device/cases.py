"""Calls of TensorFlow's raw ops, good and bad, which the device should answer as the CPU does.

Each generator takes a dtype, and yields an op's name, its inputs in order, and then a dict of any attributes.
"""

import itertools
import math

import ml_dtypes
import numpy as np

from terrazzo.integrations.tensorflow.kernels.formulas import FORMULAS, USES

rng = np.random.default_rng(0)
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -1.0, 2.0, 0.5, -2.5, 6.0, 30.0, -30.0, 1e-3]
EXTREMES = [*SPECIAL, -0.0, 1.0, 3.0, 88.5, -88.5, 100.0, -100.0, 8388609.0]
EXTREMES += [sign * size for sign in (1, -1) for size in (2e-38, 1e-30, 1e-20, 1e-10, 1e10, 1e20, 3e38)]
SHAPES = [(), (1,), (0, 3), (7,), (3, 1, 5), (37, 1031)]
BROADCASTS = [
    ((), (5,)),
    ((70, 33), (33,)),
    ((700, 3), (700, 1)),
    ((3, 1, 2100), (1, 5, 1)),
    ((2, 1, 3, 1, 2), (4, 1, 5, 1)),
    ((0, 1), (3,)),
    ((1, 1), (1,)),
    ((2, 3), (3, 2)),
    ((0,), (2,)),
]


def signed(shape, dtype):
    if np.dtype(dtype).kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, shape, dtype))
    values = np.asarray(rng.standard_normal(shape))
    return np.asarray(values > 0) if np.dtype(dtype) == bool else np.asarray(2 * values).astype(dtype)


def spiked(x):
    """Replace some floats by special ones, whose sums and products do not depend on their order."""
    if x.dtype.kind not in "fV":
        return x
    is_replaced = rng.random(x.shape) < rng.choice([0.02, 0.3, 1])
    return np.where(is_replaced, rng.choice([*SPECIAL[:5], -0.0], x.shape), x).astype(x.dtype)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def elementwise(dtype):
    for name, use in USES.items():
        if use.family not in ("elementwise", "same_shapes", "equality") or name == "SelectV2":
            continue
        count = FORMULAS[use.formula].arity - (use.attribute == "alpha")
        for shape in SHAPES:
            yield name, *(signed(shape, dtype) for _ in range(count))
        if np.dtype(dtype).kind in "fV":
            yield name, *np.array(list(itertools.product(SPECIAL, repeat=count)), dtype).T.copy()
        if use.family == "same_shapes":
            yield name, signed(3, dtype), signed(4, dtype)
        elif count == 2:
            for shapes in BROADCASTS:
                yield name, *(signed(shape, dtype) for shape in shapes)


def mixed_operands(dtype):
    for a, b in BROADCASTS:
        yield "SelectV2", signed(a, bool), signed(b, dtype), signed(a, dtype)
        for name in ("Equal", "NotEqual"):
            yield name, signed(a, dtype), signed(b, dtype), {"incompatible_shape_error": False}
    for shapes in ([(3, 5)], [(1100,)] * 5, [(0,)] * 2, [(2,), (2,), (1,)]):
        yield "AddN", [signed(shape, dtype) for shape in shapes]


def casts(dtype):
    for to, shape in itertools.product(
        ["float32", "bfloat16", "float16", "int64", "int32", "uint8", "bool"], SHAPES
    ):
        x = signed(shape, dtype)
        yield "Cast", np.asarray(abs(x)) if to == "uint8" else x, {"DstT": to}  # else it is undefined
        if "float" in to:
            yield "Cast", x, {"DstT": to, "Truncate": True}
    for to, shape in itertools.product(("int32", "uint8", "int64"), [(), (3, 2), (3, 4), (0, 8)]):
        yield "Bitcast", signed(shape, dtype), {"type": to}


def reductions(dtype):
    for shape in [(), (5,), (0, 3), (3, 0, 2), (3, 1, 37), (2, 3, 4, 5), (130, 33)]:
        every = range(len(shape))
        subsets = [axes for count in range(len(shape) + 1) for axes in itertools.combinations(every, count)]
        for name, axes in itertools.product(
            ["Sum", "Mean", "Prod", "Max", "Min", "All", "Any"], [*subsets, (-1,), (0, 0), (len(shape),)]
        ):
            x = signed(shape, dtype)
            x = np.asarray(np.sign(x) + x / 64).astype(dtype) if name == "Prod" and dtype != np.bool_ else x
            yield name, x, ints(*axes), {"keep_dims": len(axes) == 2}
        for name, axis in itertools.product(("ArgMax", "ArgMin"), range(-1, len(shape) + 1)):
            output_type = "int32" if axis else "int64"
            yield (
                name,
                np.round(signed(shape, np.float32)).astype(dtype),
                np.int32(axis),
                {"output_type": output_type},
            )
    if np.dtype(dtype).kind in "fV":
        pairs = np.array(list(itertools.product(SPECIAL, SPECIAL)), dtype)
        for name in ("Sum", "Prod", "Max", "Min", "ArgMax", "ArgMin"):
            yield name, pairs, np.int32(1)
        top = float(ml_dtypes.finfo(dtype).max)
        ends = np.array(list(itertools.product([*SPECIAL[:3], top, -top], repeat=3)), dtype)
        for name in ("ArgMax", "ArgMin"):
            yield name, ends, np.int32(1)


def losses(dtype):
    for shape in [(), (3,), (0, 4), (3, 0), (1, 1), (5, 37), (2, 3, 4)]:
        yield "LogSoftmax", signed(shape, dtype)
        yield "SoftmaxCrossEntropyWithLogits", signed(shape, dtype), abs(signed(shape, dtype))
    for a, b in [((5, 7), (1, 7)), ((1, 7), (5, 7)), ((5, 7), (5, 6))]:
        yield "SoftmaxCrossEntropyWithLogits", signed(a, dtype), abs(signed(b, dtype))
    for shape, labels in [
        *[((3, 37), each) for each in ([0, 36, 5], [0, 37, 5], [-1, 0, 0], [0, 0], [[0, 0, 0]])],
        *[((0, 4), []), ((2, 0), [0, 0]), ((3,), [0, 0, 0])],
    ]:
        yield "SparseSoftmaxCrossEntropyWithLogits", signed(shape, dtype), np.array(labels, np.int64)


def random_numbers(dtype):
    key = ints(0x9E3779B97F4A7C15, dtype=np.uint64)
    for shape, low, algorithm in [
        *[(shape, 7 << 40, 1) for shape in [(), (0, 2), (3, 11), (40_001,), (-1,)]],
        *[((99,), 2**64 - 3, 3), ((99,), 2**32 - 3, 1), ((3,), 0, 2)],
    ]:
        counter = ints(low, 2**63 + 5, dtype=np.uint64)
        yield "StatelessRandomUniformV2", ints(*shape), key, counter, np.int32(algorithm), {"dtype": dtype}


def copies(dtype):
    for shape in [(), (5,), (67, 131), (2, 0, 3), (3, 1, 70, 2), (2, 19, 3, 17)]:
        x, rank = signed(shape, dtype), len(shape)
        for order in [*itertools.permutations(range(rank)), range(rank + 1), range(1, rank + 1)]:
            yield "Transpose", x, ints(*order)
        for _ in range(6):
            yield "Tile", x, ints(*rng.integers(0, 4, rank))
            yield "BroadcastTo", x, ints(2, *(rng.choice([size, size, size, 3]) for size in shape))
            yield "ReverseV2", x, ints(*rng.integers(-rank, rank + 1, rng.integers(3)))
            yield "Slice", x, ints(*rng.integers(0, 2, rank)), ints(*rng.choice([-1, -1, 0, 1, 2], rank))
            yield "Pad", x, rng.integers(0, 3, (rank, 2))
            yield "PadV2", x, rng.integers(-1, 9, (rank, 2)), signed((), dtype)
        yield "Fill", ints(*shape), signed((), dtype)
        yield "Fill", ints(*shape, -1), signed((), dtype)
        yield "Fill", ints(*shape), signed(2, dtype)
        yield "Tile", x, ints(*shape, 1)
        yield "Tile", x, ints(*[-1] * rank)


def joins(dtype):
    for shape in [(), (6,), (2, 0, 3), (3, 6, 37)]:
        x = signed(shape, dtype)
        for axis in range(-1, len(shape) + 2):
            other = signed([5 if at == axis else size for at, size in enumerate(shape)], dtype)
            yield "ConcatV2", [x, other, x], np.int32(axis)
            yield "ConcatV2", [x, signed((*shape, 1), dtype), x], np.int32(axis)
            yield "Pack", [x, other], {"axis": axis}
            yield "Pack", [x, signed(shape, dtype)], {"axis": axis}
            yield "Unpack", x, {"num": 3, "axis": axis}
            yield "Split", np.int32(axis), x, {"num_split": 3}
            for sizes in [(1, -1, 2), (0, 6, 0), (-1, -1, 1), (4, -2, 4), (7, -1, 0)]:
                yield "SplitV", x, ints(*sizes), np.int32(axis), {"num_split": 3}


def _strided_slices(count):
    """Yield a shape, three vectors and five masks. Few masks are drawn, since each makes a new kernel."""
    names = ["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"]
    for masks in [
        (0, 0, 0, 0, 0),
        (5, 3, 0, 0, 0),
        (0, 4, 2, 0, 1),
        (2, 0, 1, 4, 0),
        (0, 1, 0, 2, 6),
        (0, 0, 3, 0, 0),
    ]:
        for _ in range(count):
            shape, length = rng.choice([0, 1, 4, 9, 9, 19], rng.integers(1, 5)), rng.integers(1, 4)
            steps = rng.choice([1, 1, 1, 1, 2, 5, -1, -3, 0], length)
            yield shape, (*rng.integers(-10, 10, (2, length)), steps), dict(zip(names, masks, strict=True))


def strided_slices(dtype):
    for shape, vectors, masks in _strided_slices(25):
        yield "StridedSlice", signed(shape, dtype), *vectors, masks
    for gradient in [(3, 2), (2, 3), (3,)]:
        yield "StridedSliceGrad", ints(7, 5), ints(6, 1), ints(0, 4), ints(-2, 2), signed(gradient, dtype)
    yield "StridedSliceGrad", ints(0, 5), ints(0), ints(0), ints(1), signed((0, 5), dtype)


def gathers(dtype):
    for shape, index_shape in itertools.product([(), (5,), (2, 5, 37), (2, 0, 3)], [(), (0,), (2, 3)]):
        x = signed(shape, dtype)
        for axis, batch_dims, high in itertools.product(range(-1, 4), (0, 1), (2, 6)):
            yield (
                "GatherV2",
                x,
                rng.integers(0, high, index_shape),
                np.int32(axis),
                {"batch_dims": batch_dims},
            )
    yield "GatherV2", signed((50, 300), dtype), rng.integers(0, 50, 200, np.int32), np.int32(0)
    yield "GatherV2", signed(5, dtype), ints(-1), np.int32(0)
    for shape, ids, count in [
        ((40, 601), rng.integers(-1, 7, 40), 7),
        ((2, 3, 5), rng.integers(0, 2, (2, 3)), 3),
        *[((3,), ids, count) for ids, count in [((0, 1, 2), 2), ((0, 1), 2), ((0, 0, 0), -1)]],
        ((0, 4), (), 2),
    ]:
        yield "UnsortedSegmentSum", signed(shape, dtype), np.array(ids, np.int32), np.int32(count)
    for shape, depth, axis in itertools.product([(), (0,), (3, 4)], (0, 5, -1), (-1, 1, 3)):
        indices = rng.integers(-1, 6, shape)
        yield "OneHot", indices, np.int32(depth), signed((), dtype), signed((), dtype), {"axis": axis}


def variables(dtype):
    """An input that the op takes as a resource becomes a variable, and is compared afterwards."""

    def scalars(*values):
        return [np.array(value, dtype) for value in values]

    for shape, other in [((), ()), ((0,), (0,)), ((37, 61), (37, 61)), ((3,), (1,))]:
        x, m, gradient = signed(shape, dtype), signed(shape, dtype), signed(other, dtype)
        yield "AssignAddVariableOp", x, gradient
        yield "AssignSubVariableOp", x, gradient
        if np.dtype(dtype).kind not in "fV":
            continue
        v, (rate, beta1, beta2, epsilon) = np.asarray(m * m + 1, dtype), scalars(0.25, 0.875, 0.75, 0.125)
        yield "ResourceApplyGradientDescent", x, rate, gradient
        yield "ResourceApplyGradientDescent", x, signed(3, dtype), gradient
        yield "ResourceApplyRMSProp", x, v, m, rate, beta1, beta2, epsilon, gradient
        for flag in (False, True):
            nesterov = {"use_nesterov": flag}
            yield "ResourceApplyMomentum", x, m, rate, gradient, beta1, nesterov
            yield "ResourceApplyKerasMomentum", x, m, rate, gradient, beta1, nesterov
            yield "ResourceApplyAdagradV2", x, v, rate, epsilon, gradient, {"update_slots": flag}
            yield (
                "ResourceApplyAdam",
                x,
                m,
                v,
                *scalars(0.5, 0.25),
                rate,
                beta1,
                beta2,
                epsilon,
                gradient,
                nesterov,
            )
    x = signed((5, 300), dtype)
    for indices in [ints(4, 0, 4), ints(), ints(5), ints(-1), ints([1], [2])]:
        yield "ResourceGather", x, indices, {"dtype": dtype}
        for name, shape in itertools.product(
            ["Update", "Add", "Sub", "Mul", "Div", "Min", "Max"], [(), (*indices.shape, 300)]
        ):
            yield f"ResourceScatter{name}", x, indices, signed(shape, dtype)
    for shape in [(2, 100), (3, 100)]:
        yield "ResourceStridedSliceAssign", x, ints(3, 0), ints(0, 300), ints(-2, 3), signed(shape, dtype)


GENERATORS = [
    elementwise,
    mixed_operands,
    casts,
    reductions,
    losses,
    random_numbers,
    copies,
    joins,
    strided_slices,
    gathers,
    variables,
]
