import numpy as np
import pytest
import torch
from gemm_support import BF16, exact_values, random_quantized, worst_row
from gpu_support import WAYS, running
from ml_dtypes import float8_e4m3fn
from tiers import RUNS_SLOW

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.ops import linear
from terrazzo.ops.gemm.operator import linear_transposed

EVERY_FORM = [(scheme, is_packed) for scheme in SCHEMES for is_packed in (False, True)]
# Each format of codes and each shape of block, in turn packed and not.
FORMS = EVERY_FORM if RUNS_SLOW else [(scheme, index % 2 == 0) for index, scheme in enumerate(SCHEMES)]


def check(rng, tokens, shape, scheme, is_packed, dtype=np.float32, limit=1e-5):
    w, x = random_quantized(rng, shape, scheme), rng.standard_normal((tokens, shape[0])).astype(dtype)
    result = linear_transposed(x, w.packed() if is_packed else w)
    assert result.dtype == dtype and result.shape == (tokens, shape[1])
    assert worst_row(result, x, exact_values(w).T) < limit, (tokens, shape)


@pytest.mark.parametrize(("scheme", "is_packed"), FORMS)
def test_every_scheme(scheme, is_packed):
    rng = np.random.default_rng(0)
    for tokens, rows, depth in [(250, 130, 258), (1, 1, 2), *rng.integers(1, (20, 300, 200), (8, 3))]:
        check(rng, tokens, (rows, depth + depth % 2), scheme, is_packed)


def test_groups_narrower_than_a_vector():
    rng = np.random.default_rng(2)
    codes, scale = rng.standard_normal((20, 150)).astype(float8_e4m3fn), rng.random((20, 38), np.float32)
    x, w = rng.standard_normal((3, 20), np.float32), tz.QuantizedTensor(codes, scale, "fp8-group4")
    values = codes.astype(np.float64) * scale.repeat(4, 1)[:, :150]
    assert worst_row(linear_transposed(x, w.packed()), x, values.T) < 1e-5


def test_every_path(cpu_path):
    for scheme, is_packed in EVERY_FORM if RUNS_SLOW else [("fp8-block128", True)]:
        check(np.random.default_rng(1), 13, (150, 200), scheme, is_packed)


GPU_CASES = [
    ("emulated gfx950", "fp8-block128", True, BF16),
    ("simulated sm_90", "int4-group128", False, np.float32),
]
if RUNS_SLOW:
    GPU_CASES += [(way, "fp8-block128", True, dtype) for way in WAYS for dtype in (np.float32, BF16)]
    GPU_CASES += [("emulated gfx942", *form, BF16) for form in EVERY_FORM]
    GPU_CASES += [("simulated avx512", "nvfp4", True, np.float32), ("simulated neon", "fp8-row", False, BF16)]


@pytest.mark.parametrize(("way", "scheme", "is_packed", "dtype"), GPU_CASES)
def test_gpus(way, scheme, is_packed, dtype):
    with running(way):
        check(
            np.random.default_rng(2), 5, (270, 160), scheme, is_packed, dtype, 4e-3 if dtype is BF16 else 1e-5
        )


def test_a_long_sum_is_accurate_and_repeats_on_any_threads():
    rng = np.random.default_rng(3)
    w = random_quantized(rng, (50_000, 16)).packed()
    x, before = rng.standard_normal((30, 50_000), np.float32), tz.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            tz.set_num_threads(threads)
            results.append(linear_transposed(x, w))
    finally:
        tz.set_num_threads(before)
    assert np.array_equal(*results) and worst_row(results[0], x, exact_values(w).T) < 1e-6


def test_a_nan_reaches_only_its_column():
    w = random_quantized(np.random.default_rng(4), (20, 140))
    w.data.view(np.uint8)[7, 130] = 0x7F
    result = linear_transposed(np.ones((2, 20), np.float32), w.packed())
    assert np.array_equal(np.isnan(result), np.broadcast_to(np.arange(140) == 130, (2, 140)))


@pytest.mark.parametrize("leading", [(), (0,), (2, 5)])
def test_autograd_matches_torch_on_float_operands(leading):
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in ((*leading, 140), (6, 140), (6,))]
    theirs = [each.detach().double().requires_grad_() for each in ours]
    factors = torch.randn(*leading, 6)
    (linear(*ours) * factors).sum().backward()
    (torch.nn.functional.linear(*theirs) * factors).sum().backward()
    for given, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(given.grad, expected.grad.float())


def test_a_call_without_autograd_does_not_hide_the_next_gradient():
    torch.manual_seed(0)
    w, x = tz.quantize(torch.randn(6, 140), "fp8-block128").packed(), torch.randn(3, 140, requires_grad=True)
    for _ in range(2):
        with torch.no_grad():
            assert not linear(x, w).requires_grad
        y = linear(x, w)
        assert y.grad_fn.saved_tensors == (None, None)
        torch.testing.assert_close(torch.autograd.grad(y, x, y)[0], y.detach() @ w.dequantize())
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(linear(x, w).sum(), x, create_graph=True)


def test_quantising_freezes_weights_but_does_not_hide_the_gradient_of_activations():
    layer, x = torch.nn.Linear(140, 6), torch.randn(3, 140, requires_grad=True)
    w, tokens = tz.quantize(layer.weight, "fp8-block128").packed(), tz.quantize(x, "fp8-block128")
    assert not linear(x.detach(), w).requires_grad
    with torch.no_grad():
        linear(tokens, w)
    for bias in (None, layer.bias):
        with pytest.raises(ValueError, match="x was quantised from a tensor that requires a gradient"):
            linear(tokens, w, bias)
    with pytest.raises(ValueError, match="x is a ndarray, not a PyTorch tensor"):
        linear(np.ones((3, 140), np.float32), layer.weight)
