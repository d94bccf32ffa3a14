"""The checks of the TensorFlow device. test_tensorflow.py runs them all in one process of their own.

Soft placement is off, so an op under ON_DEVICE that has no kernel there fails.
"""

import itertools
import json
import math
import multiprocessing
import re
import resource
import runpy
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import terrazzo as tz
from terrazzo.bench.tensorflow import round_trip, stress
from terrazzo.integrations import tensorflow as tz_tf
from terrazzo.ops.gemm.reference import relative_row_error, worst_row_error
from terrazzo.runtime.streams.cpu import native_streams

ROOT = Path(__file__).parents[2]
DEVICE, CPU = "/TERRAZZO:0", "/CPU:0"
TOLERANCES = {np.float32: 1e-5, ml_dtypes.bfloat16: 4e-3}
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
    with pytest.raises(LookupError, match="TerrazzoLinear"), tf.GradientTape() as tape:
        tape.watch(x := tf.constant(x))
        tape.gradient(tz_tf.linear(x, weight), x)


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
