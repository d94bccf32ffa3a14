from types import SimpleNamespace

import numpy as np
import pytest
import tiers
from gpu_support import BEST_WAYS, running
from mla_support import BF16, plain

import terrazzo as tz
from terrazzo.formats.schemes import SCHEMES
from terrazzo.models.layers.headwise import HeadwiseLinear

PACKING = SimpleNamespace(place=lambda w: w.packed() if isinstance(w, tz.QuantizedTensor) else w)
HEADS, LATENT = 3, 256


def check_halves(scheme, key, value, dtype=np.float32, tokens=(1, 7), by_row=False):
    """Multiply by the key's rows of each head, transposed, and by the value's, as absorbed MLA does."""
    rng, N = np.random.default_rng(0), HEADS * (key + value)
    gains = 4.0 ** (np.arange(N)[:, None] // 128 % 3 - np.arange(LATENT) // 128)
    matrix = (plain(rng, (N, LATENT), np.float32) * gains).astype(dtype)
    matrix = tz.quantize(matrix, scheme) if scheme else matrix
    if by_row:
        own = rng.uniform(1, 9, (N, 1)).astype(np.float32)
        matrix = tz.QuantizedTensor(matrix.data, matrix.scale, scheme, tensor_scale=own)
    stack = (matrix.dequantize() if scheme else matrix).astype(np.float64).reshape(HEADS, -1, LATENT)
    for rows, transposed in (slice(key), True), (slice(key, None), False):
        layer = HeadwiseLinear(PACKING, matrix, HEADS, rows, transposed=transposed)
        w = stack[:, rows].swapaxes(1, 2) if transposed else stack[:, rows]
        for T in tokens:
            x = plain(rng, (T, HEADS, w.shape[2] + 16), dtype)[..., :-16]
            result, expected = layer(x), np.einsum("thk,hnk->thn", x.astype(np.float64), w)
            errors = np.linalg.norm(result - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            assert result.flags.c_contiguous and errors.max() < (1e-5 if dtype is np.float32 else 1e-2)


@tiers.slow
@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_every_scheme(scheme):
    check_halves(scheme, 192, 256)


@tiers.slow
@pytest.mark.parametrize(("key", "value"), [(128, 128), (128, 64), (256, 128), (96, 32), (16, 16), (12, 20)])
def test_blocks_that_fit_heads_or_straddle_them(key, value):
    check_halves("fp8-block128", key, value)


@tiers.slow
def test_a_tensor_scale_for_each_row():
    check_halves("nvfp4", 24, 8, by_row=True)


@tiers.slow
@pytest.mark.parametrize("way", BEST_WAYS)
@pytest.mark.parametrize("scheme", ["fp8-block128", "mxfp4"])
def test_on_each_gpu(way, scheme):
    with running(way):
        check_halves(scheme, 64, 32, BF16, tokens=[3])
