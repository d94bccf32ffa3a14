import numpy as np
import pytest
import torch
from gemm_support import BF16, FP8, random_quantized, worst_row

import terrazzo as tz
from terrazzo.ops import linear

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((3, 140), np.float32), random_quantized(RNG, (6, 140))


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class WithNamespace(OnlyDLPack):
    def __array_namespace__(self):
        return torch


def test_the_result_is_of_the_kind_of_x():
    expected, x = linear(X, W), torch.from_numpy(X)
    assert worst_row(expected, X, W) < 1e-5
    kinds = [(x, torch.Tensor), (OnlyDLPack(x), np.ndarray), (WithNamespace(x), torch.Tensor)]
    for given, kind in kinds:
        result = linear(given, W)
        assert type(result) is kind
        assert np.array_equal(result, expected)


def test_result_dtypes():
    x = torch.from_numpy(X)
    assert linear(x.half(), W).dtype == torch.float16
    assert linear(tz.quantize(x, "fp8-group128"), W).dtype == torch.bfloat16
    for spelling in (torch.bfloat16, BF16, np.dtype(BF16), tz.bfloat16, "bfloat16"):
        assert linear(x, W, out_dtype=spelling).dtype == torch.bfloat16


def test_parameters_are_read():
    layer, x = torch.nn.Linear(140, 6), torch.from_numpy(X).requires_grad_()
    with torch.no_grad():
        torch.testing.assert_close(linear(x, layer.weight, layer.bias), layer(x))


def test_the_default_device_is_ignored():
    x = torch.from_numpy(X)
    with torch.device("meta"):
        assert np.array_equal(linear(x, W), linear(X, W))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[:, :139]}, ValueError, r"x has 139 columns; it should have 140"),
        ({"x": X[:0, :139]}, ValueError, r"x has 139 columns"),
        ({"x": np.float32(1)}, TypeError, r"x is a float32; it should be a PyTorch"),
        ({"x": np.ones((), np.float32)}, ValueError, r"x has shape \(\)"),
        ({"x": X.tolist()}, TypeError, r"x is a list"),
        ({"x": X.astype(np.float64)}, TypeError, r"dtype of x is float64"),
        ({"x": X.astype(np.int32)}, TypeError, r"dtype of x is int32"),
        ({"x": X.astype(np.complex64)}, TypeError, r"dtype of x is .*complex64"),
        ({"x": X.astype(FP8)}, TypeError, r"dtype of x is float8_e4m3fn.*QuantizedTensor"),
        ({"x": torch.ones(3, 140, device="meta")}, ValueError, r"x is on device meta"),
        ({"x": random_quantized(RNG, (2, 3, 140))}, ValueError, r"x has shape \(2, 3, 140\)"),
        ({"w": W.data}, TypeError, r"dtype of w is float8_e4m3fn.*QuantizedTensor"),
        ({"w": None}, TypeError, r"w is a NoneType"),
        ({"w": X[0]}, ValueError, r"w has shape \(140,\)"),
        ({"w": X.T}, ValueError, r"x has 140 columns; it should have 3, as w of shape \(140, 3\)"),
        ({"w": random_quantized(RNG, (2, 6, 140))}, ValueError, r"w has shape \(2, 6, 140\)"),
        ({"bias": np.ones(5, np.float32)}, ValueError, r"bias has shape \(5,\); it should be \(6,\)"),
        ({"bias": np.ones((1, 6), np.float32)}, ValueError, r"bias has shape \(1, 6\)"),
        ({"bias": np.ones(6, np.int8)}, TypeError, r"dtype of bias is int8"),
        ({"bias": 1.0}, TypeError, r"bias is a float"),
        ({"out_dtype": np.int32}, TypeError, r"out_dtype is int32"),
        ({"out_dtype": ["float32"]}, TypeError, r"out_dtype is \['float32'\]"),
        ({"precision": "quick"}, ValueError, r"precision is 'quick'"),
        ({"precision": ["fast"]}, ValueError, r"precision is \['fast'\]"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        linear(**{"x": X, "w": W} | changes)


def test_a_repeated_call_reads_its_own_operands():
    rng = np.random.default_rng(1)
    square = rng.standard_normal((140, 140), np.float32)
    stack = rng.standard_normal((2, 3, 140), np.float32)
    for _ in range(3):
        w, bias = random_quantized(rng, (6, 140)), rng.standard_normal(6, np.float32)
        quantized = random_quantized(rng, (3, 140), "fp8-group128")
        for x in (square, square.T, square + 1, stack, stack.swapaxes(0, 1), quantized, quantized.packed()):
            assert worst_row(linear(x, w, bias, np.float32), x, w, bias) < 1e-5


def test_a_repeated_call_still_refuses():
    x = torch.from_numpy(X).clone()[1:]
    for _ in range(3):
        linear(x, W)
    with pytest.raises(ValueError, match="x is a lazily negated view"):
        linear(torch._neg_view(x), W)
    with pytest.raises(ValueError, match="x is on device meta"):
        linear(x.to("meta"), W)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x has no memory"):
        linear(x, W)


@pytest.mark.filterwarnings("ignore")
def test_torch_tracers_never_record_a_constant():
    x = torch.from_numpy(X)
    for _ in range(3):
        linear(x, W)
    with pytest.raises(ValueError, match=r"x is being traced by torch\.jit"):
        torch.jit.trace(lambda x: linear(x, W) + 1, x)
    compiled = torch.compile(lambda x: linear(x, W) + 1, backend="eager")
    for tokens in (x, 2 * x, 3 * x[:2]):
        assert torch.equal(compiled(tokens), linear(tokens, W) + 1)


def test_weights_whose_memory_was_freed_are_refused():
    w = tz.quantize(torch.ones(6, 140), "fp8-block128")
    w = tz.QuantizedTensor(w.data[1:], w.scale, w.scheme)
    for _ in range(3):
        linear(X, w)
    w.data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="w has no memory"):
        linear(X, w)
