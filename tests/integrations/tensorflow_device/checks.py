"""The checks of the TensorFlow device. test_tensorflow.py runs them all in one process of their own.

Soft placement is off, so an op under ON_DEVICE that has no kernel there fails.
"""

import ctypes
import functools
import itertools
import json
import math
import multiprocessing
import re
import resource
import runpy
import sys
import tempfile
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

import terrazzo as tz
from terrazzo.bench.tensorflow import Sizes, Training, round_trip, stress
from terrazzo.integrations import tensorflow as tz_tf
from terrazzo.integrations.tensorflow import ordering
from terrazzo.integrations.tensorflow.kernels.formulas import FORMULAS, USES
from terrazzo.integrations.tensorflow.table import OPS
from terrazzo.ops.gemm.reference import relative_row_error, worst_row_error
from terrazzo.runtime.streams.cpu import native_streams

ROOT = Path(__file__).parents[3]
DEVICE, CPU = "/TERRAZZO:0", "/CPU:0"
TOLERANCES = {np.float32: 1e-5, ml_dtypes.bfloat16: 4e-3}
OTHER_DTYPES = (ml_dtypes.bfloat16, np.float16, np.int64, np.int32, np.uint8, np.bool_)
CASES = runpy.run_path(str(Path(__file__).with_name("cases.py")))
# The other families give the CPU's results exactly.
ROUNDING_FAMILIES = {
    *("elementwise", "same_shapes", "add_all", "update", "reduce", "mean", "softmax"),
    *("cross_entropy", "sparse_cross_entropy", "scatter", "segment_sum"),
}
ops = tf.raw_ops


def normal(shape, dtype=np.float32):
    return np.random.default_rng(np.array(shape, int).ravel().tolist()).standard_normal(shape).astype(dtype)


def on(device, function, *args, **kwargs):
    with tf.device(device):
        result = function(*args, **kwargs)
    assert result.backing_device.endswith(device[1:])
    return result.numpy()


@contextmanager
def soft_placement():
    tf.config.set_soft_device_placement(True)
    try:
        yield
    finally:
        tf.config.set_soft_device_placement(False)


@contextmanager
def queues(compute, uploads, downloads):
    """Asserts how much work the block gives to each of TensorFlow's streams."""
    streams = list(native_streams())[::-1][:3]
    before = np.array([stream.submitted for stream in streams])
    yield
    assert ([stream.submitted for stream in streams] - before).tolist() == [compute, uploads, downloads]


def assert_product(a_shape, b_shape, dtype, transpose_a, transpose_b):
    """The shapes are those after transposing."""
    a, b = normal(a_shape, dtype), -normal(b_shape, dtype)
    stored = [x.swapaxes(-1, -2).copy() if turn else x for x, turn in ((a, transpose_a), (b, transpose_b))]
    result = on(DEVICE, tf.matmul, *stored, transpose_a, transpose_b)
    a, b = a.astype(float), b.astype(float)
    expected, floor = a @ b, np.sqrt((a**2 @ b**2).sum(-1))
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    error = relative_row_error(result, expected, floor)
    assert error <= TOLERANCES[dtype], (a_shape, b_shape, dtype, transpose_a, transpose_b, error)


def assert_every_form(a_shape, b_shape):
    for form in itertools.product(TOLERANCES, (False, True), (False, True)):
        assert_product(a_shape, b_shape, *form)


def load_too_late():
    tf.constant(1)
    with pytest.raises(RuntimeError, match="already fixed its devices"):
        tz_tf.load()


def check_loading_too_late():
    """It comes first, while TensorFlow has started nothing, so that a fork saves importing it again."""
    child = multiprocessing.get_context("fork").Process(target=load_too_late)
    child.start()
    child.join()
    assert child.exitcode == 0


def check_loading():
    """The checks after this one need it."""
    tz_tf.load()
    tz_tf.load()
    tf.config.set_soft_device_placement(False)
    assert len(tf.config.list_logical_devices("TERRAZZO")) == 1


def check_a_round_trip_takes_three_streams():
    """Every time, so that the benchmark does include the copies."""
    with tf.device(CPU):
        a, b = tf.constant(normal((100, 110))), tf.constant(normal((110, 120)))
    for _ in range(2):
        with queues(compute=1, uploads=2, downloads=1):
            result = round_trip(tf, DEVICE, tf.matmul, a, b)
        assert result.backing_device.endswith(CPU[1:])


def check_matmul():
    for m, n, k in [(1, 1, 1), (1, 1100, 77), (3, 17, 130), (8, 64, 256), (9, 1, 40), (300, 140, 260)]:
        assert_every_form((m, k), (k, n))


def check_long_sums_of_one_sign():
    for m, transpose_b in itertools.product((1, 20), (False, True)):
        a, b = np.full((m, 70_000), 0.1, np.float32), np.ones((70_000, 40), np.float32)
        result = on(DEVICE, tf.matmul, a, b.T if transpose_b else b, transpose_b=transpose_b)
        np.testing.assert_allclose(result, 7000, rtol=2e-5, err_msg=f"{m=}, {transpose_b=}")


def check_broadcasting():
    leading = [(3,), (), (1,), (2, 3), (2, 1), (4, 1, 1), (4, 1, 3), (1, 2, 1, 1, 2, 1)]
    for a, b in itertools.product(leading, leading):
        for turned in (False, True):
            assert_product((*a, 5, 7), (*b, 7, 3), np.float32, turned, turned)
    assert_every_form((2, 1, 33, 140), (3, 140, 20))


def check_random_products():
    rng = np.random.default_rng(0)
    for _ in range(100):
        m, n, k = (2 ** rng.uniform(0, 8, 3)).astype(int)
        leading = rng.integers(1, 4, rng.integers(4))
        a, b = (np.where(rng.random(len(leading)) < 0.3, 1, leading)[rng.integers(2) :] for _ in "ab")
        form = list(TOLERANCES)[rng.integers(2)], *(rng.random(2) < 0.5).tolist()
        assert_product((*a, m, k), (*b, k, n), *form)


def check_products_that_take_several_launches():
    for turned in (False, True):
        assert_product((2, 33_000, 2), (2, 2, 3), np.float32, turned, turned)
        assert_product((7, 5_000, 2), (7, 2, 3), np.float32, turned, turned)


def check_softmax():
    for shape, dtype in itertools.product([(1,), (5, 10), (2, 3, 33), (70, 600), (2, 70_000)], TOLERANCES):
        logits = (normal(shape) * 10 - 200).astype(dtype)
        weights = np.exp(logits.astype(float))
        result = on(DEVICE, ops.Softmax, logits=logits)
        assert relative_row_error(result, weights / weights.sum(-1, keepdims=True)) <= TOLERANCES[dtype]


def check_relu_and_its_gradient():
    for shape, dtype in itertools.product([(), (31,), (3, 40_001)], TOLERANCES):
        x, gradients = normal(shape, dtype), normal((2, *shape), dtype)[1]
        assert np.array_equal(on(DEVICE, tf.nn.relu, x), np.maximum(x, 0))
        assert np.array_equal(on(DEVICE, ops.ReluGrad, gradients=gradients, features=x), gradients * (x > 0))


def check_bias_and_its_gradient():
    shapes = [(4, 1), (300, 130), (2, 3, 5), (2, 40, 3, 33), (2, 3, 2, 1, 2)]
    for shape, dtype, layout in itertools.product(shapes, TOLERANCES, ("NHWC", "NCHW")):
        axis = 1 if layout == "NCHW" else -1
        x, bias = normal(shape, dtype), normal(shape[axis], dtype)
        last = np.moveaxis(x, axis, -1)
        result = on(DEVICE, ops.BiasAdd, value=x, bias=bias, data_format=layout)
        assert np.array_equal(np.moveaxis(result, axis, -1), last + bias)
        sums = on(DEVICE, ops.BiasAddGrad, out_backprop=x, data_format=layout)
        expected = last.astype(float).reshape(-1, len(bias)).sum(0)
        assert relative_row_error(sums, expected) <= TOLERANCES[dtype]


def assert_as_on_the_cpu(op, **arguments):
    ours, theirs = (on(device, op, **arguments).astype(float) for device in (DEVICE, CPU))
    np.testing.assert_allclose(ours, theirs, rtol=1e-2, equal_nan=True, strict=True, err_msg=op.__name__)


def check_empty_tensors():
    for a, b in [((0, 3), (3, 4)), ((2, 0), (0, 4)), ((2, 3), (3, 0)), ((0, 0), (0, 0))]:
        assert_as_on_the_cpu(ops.MatMul, a=normal(a), b=normal(b))
    for x, y in [((0, 2, 3), (1, 3, 4)), ((1, 2, 3), (0, 3, 4)), ((5, 2, 0), (0, 4))]:
        assert_as_on_the_cpu(ops.BatchMatMulV2, x=normal(x), y=normal(y))
    for x in map(normal, [(0, 3), (3, 0), (2, 0, 3)]):
        assert_as_on_the_cpu(ops.Relu, features=x)
        assert_as_on_the_cpu(ops.ReluGrad, gradients=x, features=x)
        assert_as_on_the_cpu(ops.Softmax, logits=x)
        assert_as_on_the_cpu(ops.BiasAdd, value=x, bias=normal(x.shape[-1]))
        assert_as_on_the_cpu(ops.BiasAddGrad, out_backprop=x)


def check_nan_and_infinity():
    special = [math.nan, math.inf, -math.inf, 0.0, -1.0, 2.0]
    for dtype in TOLERANCES:
        pairs = np.array(list(itertools.product(special, special)), dtype)
        assert_as_on_the_cpu(ops.Relu, features=pairs)
        assert_as_on_the_cpu(ops.ReluGrad, gradients=pairs[:, 0].copy(), features=pairs[:, 1].copy())
        # TensorFlow's own answer depends on whether it takes oneDNN's kernels on this CPU.
        with np.errstate(invalid="ignore"):
            powers = np.exp(pairs.astype(float) - pairs.astype(float).max(1, keepdims=True))
        softmax = on(DEVICE, ops.Softmax, logits=pairs).astype(float)
        np.testing.assert_allclose(softmax, powers / powers.sum(1, keepdims=True), rtol=1e-2, equal_nan=True)
        assert_as_on_the_cpu(ops.BiasAdd, value=pairs, bias=np.array([math.inf, 1], dtype))
        assert_as_on_the_cpu(ops.BiasAddGrad, out_backprop=pairs.T.copy())
        for a in (pairs, pairs[-2:]):
            assert_as_on_the_cpu(ops.MatMul, a=a, b=pairs.T.copy())
            assert_as_on_the_cpu(ops.MatMul, a=a, b=pairs, transpose_b=True)


def check_bad_shapes():
    cases = [
        (ops.MatMul, {"a": (2, 3), "b": (4, 5)}, r"\[2, 3\] and b has \[4, 5\]"),
        (ops.MatMul, {"a": (0, 3), "b": (4, 0)}, "3 and 4, should be equal"),
        (ops.MatMul, {"a": (3,), "b": (3, 5)}, "should have 2 axes"),
        (ops.MatMul, {"a": (1, 2, 3), "b": (3, 5)}, "should have 2 axes"),
        (ops.BatchMatMulV2, {"x": (), "y": (2, 3, 5)}, "at least 2 axes"),
        (ops.BatchMatMulV2, {"x": (2, 2, 3), "y": (3, 3, 5)}, "should broadcast"),
        (ops.BatchMatMulV2, {"x": (1,) * 60 + (3,), "y": (4, 5)}, r"1, 1\.\.\.\]"),
        (ops.BiasAdd, {"value": (2, 3), "bias": (2,)}, r"should be \[3\]"),
        (ops.BiasAdd, {"value": (2, 3), "bias": (1, 3)}, r"should be \[3\]"),
        (ops.BiasAdd, {"value": (3,), "bias": (3,)}, "at least 2 axes"),
        (ops.BiasAddGrad, {"out_backprop": (3,)}, "at least 2 axes"),
        (ops.ReluGrad, {"gradients": (2, 3), "features": (3, 2)}, "should be equal"),
        (ops.Softmax, {"logits": ()}, "at least 1 axis"),
    ]
    for op, shapes, message in cases:
        arguments = {name: normal(shape) for name, shape in shapes.items()}
        with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.AbortedError)):  # the last is oneDNN's
            on(CPU, op, **arguments)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            on(DEVICE, op, **arguments)


def outcome(device, name, inputs, attributes):
    """Return an op's results and its variables' values, or the error."""
    op, arguments = getattr(ops, name), op_def_registry.get(name).input_arg
    with tf.device(device):
        held = [tf.Variable(inputs[at]) for at, each in enumerate(arguments) if each.type == tf.resource]
        try:
            # An op would cast an array to its default dtype, if it has one.
            rest = tf.nest.map_structure(tf.constant, inputs[len(held) :])
            results = op.__wrapped__(*[each.handle for each in held], *rest, **attributes)
        except tf.errors.OpError as error:
            return error
        return [each.numpy() for each in [*tf.nest.flatten(results), *held] if each is not None]


def has_kernel(name, dtype):
    ours = [
        each for each in kernels.get_registered_kernels_for_op(name).kernel if each.device_type == "TERRAZZO"
    ]
    limits = [limit for kernel in ours for limit in kernel.constraint if limit.name != "output_type"]
    taken = {each for limit in limits for each in limit.allowed_values.list.type}
    if op_def_registry.get(name).input_arg[0].type == tf.resource and dtype in (np.int32, np.uint8):
        return False  # TensorFlow keeps such variables on the CPU
    return tf.as_dtype(dtype).as_datatype_enum in (taken or {tf.bool.as_datatype_enum})


def difference(name, inputs, attributes, dtype):
    """Say how the device's answer differs from the CPU's, if it does."""
    is_rounded = OPS[name].family in ROUNDING_FAMILIES and tf.as_dtype(dtype).is_floating
    tolerance = is_rounded * {np.float32: 2e-5, np.float16: 2e-3}.get(dtype, 1e-2)
    # In 16 bits the CPU rounds after each step, and lacks some kernels, so there it is asked in float32.
    wide = tf.nest.map_structure(
        lambda x: x.astype(np.float32) if is_rounded and x.dtype == dtype else x, inputs
    )
    ours, theirs = outcome(DEVICE, name, inputs, attributes), outcome(CPU, name, wide, attributes)
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        is_refused = isinstance(ours, tf.errors.InvalidArgumentError) and isinstance(theirs, Exception)
        messages = [getattr(each, "message", "a result")[-200:] for each in (ours, theirs)]
        return None if is_refused else " against ".join(messages)
    with np.errstate(over="ignore"):
        theirs = [each.astype(dtype) if is_rounded and each.dtype == np.float32 else each for each in theirs]
    for our, their in zip(ours, theirs, strict=True):
        if (our.shape, our.dtype) != (their.shape, their.dtype):
            return f"{our.dtype} {our.shape} against {their.dtype} {their.shape}"
        if tf.as_dtype(our.dtype).is_floating:
            our, their = our.astype(float), their.astype(float)
            is_wrong = ~np.isclose(our, their, tolerance, tolerance, equal_nan=True)
        else:
            is_wrong = our != their
        if is_wrong.any():
            return (
                f"{our[is_wrong][:5]} against {their[is_wrong][:5]}, at {np.argwhere(is_wrong)[:5].tolist()}"
            )
    return None


def assert_ops_as_on_the_cpu(dtype, is_wanted=lambda name: True, step=1, alter=lambda x: x):
    """Compare one in `step` of each op's cases, and return the names of the ops."""
    compared, failures, runs_here = Counter(), {}, functools.cache(has_kernel)
    for generator in CASES["GENERATORS"]:
        for name, *inputs in generator(dtype):
            attributes = inputs.pop() if isinstance(inputs[-1], dict) else {}
            if is_wanted(name) and runs_here(name, dtype):
                compared[name] += 1
                inputs = tf.nest.map_structure(alter, inputs)
                if not (compared[name] - 1) % step and (found := difference(name, inputs, attributes, dtype)):
                    shown = tf.nest.map_structure(lambda x: x.tolist() if x.size < 7 else x.shape, inputs)
                    failures.setdefault(name, []).append(
                        f"{name} of {np.dtype(dtype)} {shown} {attributes}: {found}"
                    )
    assert not failures, "\n".join(line for lines in failures.values() for line in lines[:5])
    return set(compared)


def check_every_op_against_the_cpu():
    compared = assert_ops_as_on_the_cpu(np.float32, step=5)
    compared |= assert_ops_as_on_the_cpu(np.bool_, lambda name: name not in compared)
    checked_above = {"MatMul", "BatchMatMulV2", "TerrazzoLinear", "Softmax", "BiasAdd", "BiasAddGrad"}
    assert compared == OPS.keys() - checked_above - {"Copy", "SyncDevice"}  # see the checks of order


def check_other_dtypes_against_the_cpu():
    """Each kernel is generic, so a few ops reach all of its code for a dtype."""
    for dtype in OTHER_DTYPES:
        few = {"Cast"} if dtype is np.int32 else {"Sub", "Transpose"}
        assert assert_ops_as_on_the_cpu(dtype, few.__contains__, step=5)


def slow_check_every_op_in_every_dtype():
    for dtype in (np.float32, *OTHER_DTYPES):
        assert assert_ops_as_on_the_cpu(dtype)


def slow_check_every_op_with_special_values():
    undefined = {"Cast", "ResourceScatterDiv"}  # for the first TensorFlow has no answer, and it refuses 0
    for dtype, step in ((np.float32, 1), (ml_dtypes.bfloat16, 3), (np.float16, 3)):
        assert assert_ops_as_on_the_cpu(dtype, lambda name: name not in undefined, step, CASES["spiked"])


def slow_check_formulas_at_the_extremes():
    """TensorFlow's vector code and its scalar code overflow at different points, and both flush subnormals.

    So a result is right if either gives it, or if TensorFlow does in float64.
    """
    for name, use in USES.items():
        if use.family not in ("elementwise", "same_shapes", "equality") or name == "SelectV2":
            continue
        if not has_kernel(name, np.float32):
            continue
        count = FORMULAS[use.formula].arity - (use.attribute == "alpha")
        inputs = list(np.array(list(itertools.product(CASES["EXTREMES"], repeat=count)), np.float32).T.copy())
        (ours,), (theirs,) = (outcome(device, name, inputs, {}) for device in (DEVICE, CPU))
        agree = functools.partial(
            np.isclose, rtol=2e-5, atol=1e-7 if name == "Elu" else 2e-38, equal_nan=True
        )
        for at in np.flatnonzero(~agree(ours, theirs)):
            alone = [[x[at].astype(dtype) for x in inputs] for dtype in (np.float32, np.float64)]
            answers = [outcome(CPU, name, each, {})[0] for each in alone]
            assert agree(ours[at], answers).any(), (name, alone[0], ours[at], theirs[at], answers)


def check_signs_of_zero_and_updates_that_are_nan():
    assert not np.signbit(on(DEVICE, tf.sign, np.float32([-0.0, 0.0]))).any()
    held, updates = np.float32([[1, math.nan, 3]]), np.float32([[math.nan, 2, 2]])
    for name in ("ResourceScatterMin", "ResourceScatterMax"):
        assert not difference(name, [held, np.int32([0]), updates], {}, np.float32)


def check_functions_in_their_tails():
    x = np.linspace(-9, 9, 1001, dtype=np.float32)
    for op, exact in [(tf.math.erfc, math.erfc), (tf.math.softplus, lambda x: math.log1p(math.exp(x)))]:
        np.testing.assert_allclose(on(DEVICE, op, x), [exact(each) for each in x.tolist()], rtol=1e-5)


def check_dtypes_that_the_device_lacks():
    """They go to the CPU, or are refused without soft placement."""
    for call, expected in [
        (lambda: tf.argmax([1.0, 3.0, 2.0], output_type=tf.int16), 1),
        (lambda: tf.cast(2.5, tf.float64), 2.5),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="Could not satisfy"):
            on(DEVICE, call)
        with soft_placement(), tf.device(DEVICE):
            assert call().numpy() == expected


def check_control_flow_waits_for_its_condition():
    @tf.function(autograph=False)
    def halved(x):
        (x,) = tf.while_loop(lambda x: tf.reduce_max(x) > 1, lambda x: (x / 2,), (x,))
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.py_function(np.negative, [x], tf.float32), lambda: x)

    with soft_placement(), tf.device(DEVICE), compute_held_up(0.03):
        assert halved(tf.constant([12.0, -4.0])).numpy().tolist() == [-0.75, 0.25]


def check_bad_variables():
    with tf.device(DEVICE):
        handle = ops.VarHandleOp(dtype=tf.float32, shape=[2], shared_name="never assigned")
        for update in (
            lambda: ops.AssignAddVariableOp(resource=handle, value=[1.0, 2.0]),
            lambda: ops.ResourceGather(resource=handle, indices=[0], dtype=tf.float32),
        ):
            with pytest.raises(tf.errors.OpError, match="variable"):
                update()
        rows = tf.Variable(normal((5, 3)))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"should be \[1, 3\]"):  # the CPU reads on
            ops.ResourceScatterSub(resource=rows.handle, indices=[0], updates=normal((1, 2)))
        whole = tf.Variable(np.ones(2, np.int64))
        with pytest.raises(tf.errors.InvalidArgumentError, match="dtype"):
            ops.AssignAddVariableOp(resource=whole.handle, value=[1.0, 2.0])


def check_an_error_reaches_only_its_own_thread():
    def work(thread):
        for _ in range(20):
            if thread % 2:
                with pytest.raises(tf.errors.InvalidArgumentError, match="should be equal"):
                    on(DEVICE, tf.matmul, normal((2, 3)), normal((4, 5)))
            else:
                assert_product((40, 50), (50, 60), np.float32, False, False)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def check_results_too_large_for_memory():
    for size, error in (
        (1 << 40, tf.errors.InvalidArgumentError),
        (1 << 28, tf.errors.ResourceExhaustedError),
    ):
        with pytest.raises(error):
            on(DEVICE, tf.matmul, np.empty((size, 0), np.float32), np.empty((0, size), np.float32))


def check_a_kernel_that_fails():
    """Its workspace is twelve rows of 2**23 floats."""
    with tf.device(DEVICE):
        a = tf.constant(np.ones((9, 1 << 23), ml_dtypes.bfloat16))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (100 << 20), limits[1]))
    try:
        with pytest.raises(tf.errors.ResourceExhaustedError, match="cannot allocate"):
            on(DEVICE, tf.matmul, a, a, transpose_b=True)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert_product((4, 5), (5, 6), np.float32, False, False)


def quantized(n, k):
    return tz.quantize(normal((n, k)) * np.exp2(np.arange(k) // 128 * 5, dtype=np.float32), "fp8-block128")


def check_linear():
    w = quantized(200, 300)
    weight, values = tz_tf.upload(w), w.dequantize()
    for leading, dtype in itertools.product([(), (1,), (3,), (2, 20), (0,)], TOLERANCES):
        x = normal((*leading, 300), dtype)
        for bias in (None, normal(200, dtype) * dtype(1000)):
            result = on(DEVICE, tz_tf.linear, x, weight, bias)
            assert (result.shape, result.dtype) == ((*leading, 200), dtype)
            assert worst_row_error(result, x, values, bias) <= TOLERANCES[dtype]


def check_linear_at_its_edges():
    codes = np.arange(256, dtype=np.uint8)[:, None]
    weight = tz_tf.Weight(codes, np.ones((2, 1), np.float32))
    result = on(DEVICE, tz_tf.linear, np.ones(1, np.float32), weight)
    np.testing.assert_array_equal(result, codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32).ravel())
    hollow = tz_tf.Weight(np.empty((3, 0), np.uint8), np.empty((1, 0), np.float32))
    assert np.array_equal(on(DEVICE, tz_tf.linear, normal((1, 0)), hollow, normal(3)), [normal(3)])


def check_linear_in_a_function():
    w = quantized(5, 130)
    weight = tz_tf.Weight(*(tf.Variable(part, trainable=False) for part in tz_tf.upload(w.packed())))
    layer = tf.function(lambda x: tz_tf.linear(x, weight), autograph=False)
    concrete = layer.get_concrete_function(tf.TensorSpec([None, 2, 130]))
    assert concrete.output_shapes.as_list() == [None, 2, 5]
    assert layer.get_concrete_function(tf.TensorSpec(None)).output_shapes.rank is None
    x = normal((3, 2, 130))
    assert worst_row_error(on(DEVICE, concrete, x), x, w.dequantize()) <= 1e-5


def check_linear_refuses():
    weight, x = tz_tf.upload(quantized(5, 130)), normal((2, 130))
    for arguments, message in [
        ((normal((2, 129)), weight), r"should be \[\.\.\., 130\]"),
        ((normal(()), weight), "x has shape"),
        ((x, weight, normal(4)), r"bias has shape \[4\]"),
        ((x, weight._replace(scale=normal((2, 1)))), r"should be \[1, 2\]"),
        ((x, weight._replace(codes=np.zeros(130, np.uint8))), "should be a matrix"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            tz_tf.linear(*arguments)
    with pytest.raises(TypeError, match="upload"):
        tz_tf.linear(x, quantized(5, 130))
    with pytest.raises(TypeError, match="quantize"):
        tz_tf.upload(x)
    with pytest.raises(ValueError, match="should be an fp8-block128 matrix"):
        tz_tf.upload(tz.QuantizedTensor(np.zeros((2, 4), np.int8), normal((2, 1)), "int8-row"))


def check_the_gradient_of_linear():
    w = quantized(200, 300)
    weight, values = tz_tf.upload(w), w.dequantize()

    def gradients(x, bias, of_y):
        with tf.GradientTape() as tape:
            tape.watch([x, bias, weight.scale])
            y = tz_tf.linear(x, weight, bias)
        *wanted, of_scale = tape.gradient(y, [x, bias, weight.scale], of_y)
        assert of_scale is None
        return wanted

    for leading, dtype, function in [
        ((), np.float32, gradients),
        ((0,), np.float32, gradients),
        ((3,), ml_dtypes.bfloat16, gradients),
        ((2, 20), np.float32, tf.function(gradients, autograph=False)),
    ]:
        x, bias, of_y = (normal(shape, dtype) for shape in ((*leading, 300), 200, (*leading, 200)))
        with tf.device(DEVICE):
            of_x, of_bias = (each.numpy() for each in function(*map(tf.constant, (x, bias, of_y))))
        assert of_x.shape == x.shape and worst_row_error(of_x, of_y, values.T) <= TOLERANCES[dtype]
        sums = of_y.astype(float).reshape(-1, 200).sum(0)
        np.testing.assert_allclose(of_bias.astype(float), sums, rtol=TOLERANCES[dtype], atol=1e-5)


def check_linear_casts_no_array():
    w, x = quantized(5, 130), normal((2, 130))
    weight = tz_tf.upload(w)
    for arguments, message in [
        ((x, tz_tf.Weight(w.data, w.scale)), "w.codes is float8_e4m3fn; it should be uint8"),
        ((x, weight._replace(scale=np.ones((1, 2), np.uint8))), "w.scale is uint8; it should be float32"),
        ((x.astype(float), weight), "x is float64; it should be float32 or bfloat16"),
        ((x.astype(ml_dtypes.bfloat16), weight, normal(5)), "bias is float32; it should be bfloat16"),
    ]:
        for function in (tz_tf.linear, tf.function(tz_tf.linear, autograph=False)):
            with pytest.raises(TypeError, match=message):
                function(*arguments)
    assert np.array_equal(tz_tf.linear([0] * 130, weight, [1, 2, 3, 4, 5]), [1, 2, 3, 4, 5])


def check_linear_in_a_saved_model():
    w, x, module = quantized(5, 130), normal((3, 130)), tf.Module()
    module.weight = tz_tf.Weight(*map(tf.Variable, tz_tf.upload(w)))
    signature = [tf.TensorSpec([None, 130])]
    module.apply = tf.function(lambda x: tz_tf.linear(x, module.weight), signature, autograph=False)
    with soft_placement(), tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
        assert worst_row_error(loaded.apply(x).numpy(), x, w.dequantize()) <= 1e-5


def check_gradients_eagerly_and_in_a_function():
    def gradients(x, w, bias):
        with tf.GradientTape() as tape:
            tape.watch([x, w, bias])
            hidden = tf.nn.relu(tf.nn.bias_add(x @ w, bias))
            loss = tf.nn.softmax(tf.matmul(hidden, w, transpose_b=True) / 10)[:, 0]
        return tf.concat([tf.reshape(each, [-1]) for each in tape.gradient(loss, [x, w, bias])], 0)

    operands = [normal(shape) for shape in ((20, 7), (7, 33), (33,))]
    expected = on(CPU, gradients, *(tf.constant(each, tf.float64) for each in operands))
    with soft_placement(), tf.device(DEVICE):
        for function in (gradients, tf.function(gradients, autograph=False)):
            assert relative_row_error(function(*map(tf.constant, operands)).numpy(), expected) <= 1e-5


def check_a_function_stays_on_the_device():
    @tf.function(autograph=False)
    def layer(x, w, bias):
        return tf.nn.softmax(tf.nn.relu(tf.nn.bias_add(tf.matmul(x, w), bias)))

    for leading, dtype in itertools.product([(4000,), (2, 2000)], TOLERANCES):
        x, w, bias = (normal(shape, dtype) for shape in ((*leading, 7), (7, 5), (5,)))
        with tf.device(DEVICE):
            operands = [tf.constant(each) for each in (x, w, bias)]
            with queues(compute=4, uploads=0, downloads=0):
                result = layer(*operands)
        sums = (x.astype(float) @ w.astype(float)).astype(dtype) + bias
        weights = np.exp(np.maximum(sums.astype(float), 0))
        expected = weights / weights.sum(-1, keepdims=True)
        assert relative_row_error(result.numpy(), expected) <= TOLERANCES[dtype]


def check_tensorflows_own_kernels_see_finished_results():
    """They read and write the device's memory from the calling thread."""
    with tf.device(DEVICE):
        total, a = tf.Variable(np.zeros((400, 400), np.float32)), tf.constant(np.ones((400, 400), np.float32))
        for step in range(1, 6):
            product = tf.matmul(a, total)
            total.assign_add(a)  # while the product would still be reading it
            items = ops.TensorListFromTensor(tensor=tf.matmul(a, total), element_shape=[400])
            stacked = ops.TensorListStack(input_handle=items, element_shape=[400], element_dtype=tf.float32)
            assert (product.numpy() == 400 * (step - 1)).all() and (stacked.numpy() == 400 * step).all()


@contextmanager
def compute_held_up(seconds=None):
    """Block the compute stream until the block ends, or for some seconds."""
    gate, stream = threading.Event(), list(native_streams())[-1]

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
    def wait(context, slots):
        gate.wait(seconds or 20)
        return 0

    enqueue = ctypes.CDLL(None).tzrt_stream_enqueue
    enqueue(ctypes.byref(stream), wait, None, ctypes.c_size_t(0))
    try:
        yield stream
    finally:
        gate.set()
        tz.synchronize()


def check_ops_and_uploads_do_not_wait():
    with tf.device(DEVICE):
        a, total = tf.constant(normal((200, 200))), tf.Variable(np.zeros(200, np.float32))
        with tf.device(CPU):
            b = tf.constant(-normal((200, 200)))
        with compute_held_up() as stream:
            held = stream.submitted
            square = tf.matmul(a, a)
            total.assign_add(tf.reduce_sum(tf.gather(square + b, [1, 2]), 0))  # b is uploaded meanwhile
            assert stream.completed < held < stream.submitted
    a = a.numpy().astype(float)
    assert relative_row_error(total.numpy(), (a @ a - a)[1:3].sum(0)) <= 1e-5


def check_sync_devices_and_copy_follow_queued_work():
    with tf.device(DEVICE):
        x = tf.constant(normal((3, 5)))
        with compute_held_up(0.03) as stream:
            copied = ops.Copy(input=x + x)
            tf.test.experimental.sync_devices()
            assert stream.completed == stream.submitted
    assert np.array_equal(copied.numpy(), 2 * x.numpy())


def check_tensor_lists_wait_for_queued_work():
    """TensorFlow's own kernels that touch a float tensor's elements, behind a stream that is late."""
    shape, typed = {"element_shape": [3]}, {"element_dtype": tf.float32}

    with tf.device(CPU):  # from the device, they would be downloaded, which waits too
        ones, threes = (tf.constant([each] * 2, tf.int64) for each in (1, 3))

    def listed(x):
        items = ops.TensorListReserve(num_elements=2, **shape, **typed)
        for index in range(2):
            items = ops.TensorListSetItem(input_handle=items, index=index, item=x[index])
        return items

    def stacked(items):
        return ops.TensorListStack(input_handle=items, element_shape=-1, **typed)

    for number, copy in enumerate(
        [
            lambda x: stacked(listed(x)),
            lambda x: ops.TensorListGather(input_handle=listed(x), indices=[0, 1], **shape, **typed),
            lambda x: ops.TensorListConcat(input_handle=listed(x), **shape, **typed)[0],
            lambda x: ops.TensorListConcatV2(input_handle=listed(x), leading_dims=threes, **shape, **typed)[
                0
            ],
            lambda x: stacked(ops.TensorListScatterV2(tensor=x, indices=[0, 1], num_elements=2, **shape)),
            lambda x: stacked(
                ops.TensorListScatterIntoExistingList(input_handle=listed(x), tensor=x, indices=[0, 1])
            ),
            lambda x: stacked(ops.TensorListFromTensor(tensor=x, **shape)),
            lambda x: stacked(ops.TensorListScatter(tensor=x, indices=[0, 1], **shape)),
            lambda x: stacked(ops.TensorListSplit(tensor=x, element_shape=[1, 3], lengths=ones)),
        ]
    ):
        with tf.device(DEVICE):
            x = tf.constant(normal((2, 3)) + number)
            copy(x)  # makes the kernels
            with compute_held_up(0.05):
                result = copy(-x)
        assert np.array_equal(result.numpy().ravel(), -x.numpy().ravel()), number


def pipeline():
    """Return a function that uploads, computes and downloads, and its input on the CPU."""

    @tf.function(autograph=False)
    def run(batches):
        with tf.device(DEVICE):
            products = [tf.matmul(each, each) + 1 for each in batches]
        with tf.device(CPU):
            return tf.add_n([tf.reduce_sum(each) for each in products])

    with tf.device(CPU):
        return run, [tf.constant(normal((300, 300)) + number) for number in range(3)]


def check_the_checker_sees_the_device():
    run, batches = pipeline()
    with tz.check_streams(), tz.profile(None, summary=False) as profile, tf.device(CPU):
        run(batches), run(batches)
    lanes = {(span.name, span.lane.split()[1]) for span in profile.spans}
    assert {("MatMul", "compute"), ("copy", "upload"), ("copy", "download")} <= lanes
    steps_of = ordering.steps_of
    # Without the host's waits nothing follows an upload, and without a stream's nothing precedes a download.
    for lacks, message in [(lambda waiter: not waiter, "an upload writes"), (bool, "a download reads")]:

        def faulty(entries, site, lacks=lacks):
            return steps_of(
                [each for each in entries if each[0] != ordering.WAIT or not lacks(each[1])], site
            )

        patched, raising = (
            mock.patch.object(ordering, "steps_of", faulty),
            pytest.raises(tz.RaceError, match=message),
        )
        with patched, raising, tz.check_streams(), compute_held_up(0.1), tf.device(CPU):
            run(batches)


def slow_check_an_encoder_trains_as_on_the_cpu():
    sizes = Sizes(layers=1, width=16, heads=2, vocabulary=64, batch=5, length=7)
    with soft_placement():
        ours, theirs = (Training(tf, device, sizes) for device in (DEVICE, CPU))
        with tz.check_streams():
            for training in (ours, theirs) * 3:
                training.step()
    assert ours.float_ops("CPU") == [] and "BatchMatMulV2" in ours.float_ops("TERRAZZO")
    assert theirs.float_ops("TERRAZZO") == [] and theirs.float_ops("CPU")
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-4)


def slow_check_other_keras_models():
    """They mix our ops with the CPU's, and with loops over TensorFlow's own tensor lists."""
    keras, layers = tf.keras, tf.keras.layers
    tokens = np.random.default_rng(0).integers(0, 20, (22, 6))
    labels = np.eye(3, dtype=np.float32)[tokens[:, 0] % 3]

    def recurrent(x):
        return layers.LSTM(8)(x), keras.optimizers.SGD(0.1, 0.9, global_clipnorm=1.0)

    def convolutional(x):
        x = layers.BatchNormalization()(layers.Conv1D(8, 3, padding="causal", activation="silu")(x))
        return layers.GlobalMaxPooling1D()(x), keras.optimizers.RMSprop()

    def causal(x):
        x = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
        return layers.Concatenate()([x[:, 0], x[:, -1]]), keras.optimizers.AdamW()

    def train(device, middle, policy):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        with tf.device(device), tempfile.TemporaryDirectory() as folder:
            inputs = keras.Input((6,), dtype="int32")
            x, optimizer = middle(layers.Embedding(20, 8, mask_zero=middle is causal)(inputs))
            model = keras.Model(inputs, layers.Dense(3, "softmax", dtype="float32")(x))
            model.compile(optimizer, "categorical_crossentropy", jit_compile=False)
            history = model.fit(tokens, labels, 8, epochs=2, shuffle=False, verbose=0).history
            model.save_weights(path := f"{folder}/model.weights.h5")
            model.load_weights(path)
            return [*history["loss"], *model(tokens[:2]).numpy().ravel()]

    try:
        for middle, policy, tolerance in [
            *[(middle, "float32", 1e-4) for middle in (recurrent, convolutional, causal)],
            (causal, "mixed_bfloat16", 2e-2),
        ]:
            with soft_placement():
                with tz.check_streams():
                    ours = train(DEVICE, middle, policy)
                np.testing.assert_allclose(ours, train(CPU, middle, policy), rtol=tolerance)
    finally:
        keras.config.set_dtype_policy("float32")


def slow_check_a_decoder_with_a_lora_trains_as_on_the_cpu():
    keras, layers, w = tf.keras, tf.keras.layers, quantized(32, 32)
    tokens = np.random.default_rng(0).integers(0, 24, (28, 9), np.int32)
    x, y = tokens[:, :-1], tokens[:, 1:]

    def decoder(frozen):
        inputs = keras.Input((8,), dtype="int32")
        h = layers.Embedding(24, 32)(inputs)
        normal = layers.RMSNormalization()(h)
        h += layers.GroupQueryAttention(8, 4, 2, dropout=0.1)(normal, normal, use_causal_mask=True)
        h = layers.Lambda(frozen, (8, 32))(h) + layers.Dense(32)(layers.Dense(4)(h))
        return keras.Model(inputs, layers.Dense(24)(h))

    def train(device, frozen):
        keras.utils.set_random_seed(0)
        with tf.device(device), tempfile.TemporaryDirectory() as folder:
            model, loaded = decoder(frozen), decoder(frozen)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
            model.compile(keras.optimizers.AdamW(1e-2, global_clipnorm=0.5), loss, jit_compile=False)
            history = model.fit(x, y, 8, 3, validation_split=0.2, shuffle=False, verbose=0).history
            model.save_weights(path := f"{folder}/model.weights.h5")
            loaded.load_weights(path)
            assert np.array_equal(loaded(x), model(x))
            return [*history["loss"], *history["val_loss"]]

    with soft_placement():
        weight = tz_tf.upload(w)
        with tz.check_streams():
            ours = train(DEVICE, lambda h: tz_tf.linear(h, weight))
        theirs = train(CPU, lambda h: tf.matmul(h, w.dequantize(), transpose_b=True))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def check_updates_in_place_spare_earlier_values():
    start = normal((600, 600))
    with tf.device(DEVICE):
        first = tf.constant(start)
        variable = tf.Variable(first)
        earlier = variable.read_value()
        variable.assign_add(tf.nn.relu(variable))
    assert np.array_equal(first, start) and np.array_equal(earlier, start)
    assert np.array_equal(variable, start + np.maximum(start, 0))


def check_keras_trains_on_the_device():
    with soft_placement():
        model = runpy.run_path(str(next(ROOT.glob("examples/*_tensorflow.py"))))["model"]
    assert all(weight.value.device.endswith(DEVICE[1:]) for weight in model.weights)


def check_the_manual():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/tensorflow.md").read_text(), re.DOTALL)
    with soft_placement():
        exec("\n".join(blocks), names := {})
    assert names["y"].backing_device.endswith(DEVICE[1:])


def check_mixed_operations_from_four_threads():
    with soft_placement():
        wrong, growth, device_growth = stress(2000)
    assert wrong == 0 and device_growth <= 0
    assert growth < 4 << 20  # one tensor lost in each operation would be more


if __name__ == "__main__":
    with open(sys.argv[1], "w", buffering=1) as results:
        for name in sys.argv[2:]:
            try:
                globals()[name]()
                failure = ""
            except (Exception, pytest.fail.Exception):
                failure = traceback.format_exc()
            print(json.dumps([name, failure]), file=results)
