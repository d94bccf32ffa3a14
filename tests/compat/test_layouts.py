import gc
import weakref

import pytest
import torch
from compat.support import integers, raw
from vectors_support import with_vectors

from terrazzo.compat import aiter, fbgemm, weights


def grid(rows, columns):
    return torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")


@with_vectors
def test_shuffle_weight_against_aiters(vectors):
    tensors = vectors("shuffle_weight")
    for shuffle in (aiter.shuffle_weight, fbgemm.ck_preshuffle):
        found = shuffle(tensors["x"])
        assert found.is_shuffled and found.dtype == tensors["x"].dtype
        assert torch.equal(raw(found), tensors["expected"])


@pytest.mark.parametrize(
    ("dtype", "band", "use_int4", "piece"),
    [(torch.int8, 16, False, 16), (torch.bfloat16, 32, False, 8), (torch.int8, 16, True, 32)],
)
def test_where_each_weight_goes(dtype, band, use_int4, piece):
    x, (n, k) = integers(-99, 99, 2, 64, 96, dtype=dtype), grid(64, 96)
    places = n // band * band * 96 + k // piece * band * piece + n % band * piece + k % piece
    assert torch.equal(aiter.shuffle_weight(x, (band, 16), use_int4).view(2, -1)[:, places], x)


def test_where_each_scale_goes():
    x, (r, c) = integers(0, 255, 40, 11), grid(40, 11)
    found = aiter.shuffle_scale(x)
    places = r // 32 * 32 * 16 + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    assert found.shape == (256, 16) and torch.equal(found.view(-1)[places], x)
    assert torch.equal(aiter.e8m0_shuffle(x), found) and aiter.shuffle_scale(floats := x.float()) is floats
    x, (r, c) = integers(0, 255, 64, 12), grid(64, 12)
    assert torch.equal(
        aiter.shuffle_scale_f4(x).view(-1)[r // 32 * 384 + c // 4 * 128 + r % 32 * 4 + c % 4], x
    )


def test_gate_and_up_rows_alternate_in_sixteens():
    x, rows = integers(0, 255, 4, 64, 64), torch.arange(64)
    alternating = x[:, rows // 32 * 16 + rows // 16 % 2 * 32 + rows % 16]
    options = {"is_guinterleave": True, "gate_up": True}
    assert torch.equal(aiter.shuffle_weight(x, **options), aiter.shuffle_weight(alternating))
    assert torch.equal(
        aiter.shuffle_scale(x.view(256, 64), 4, **options), aiter.shuffle_scale(alternating.view(256, 64))
    )


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((24, 32), {}, "multiple of 16"),
        ((16, 48), {}, "K should be a multiple of 32"),
        ((32,), {}, "x has shape"),
        ((16, 32), {"is_guinterleave": True, "gate_up": True}, "interleaved"),
        ((32, 32), {"pad_k_to": -1}, "pad_k_to"),
    ],
)
def test_bad_shuffles_are_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        aiter.shuffle_weight(torch.zeros(shape, dtype=torch.int8), **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_are_converted_once_until_they_change(mode):
    def convert(codes, scale):
        return codes * scale

    with mode():
        codes, scale = integers(1, 99, 8, 300, 70, dtype=torch.int16), torch.ones(70)
        first = weights.converted(convert, codes, scale)
        assert weights.converted(convert, codes.view(codes.shape), scale.clone()) is first
        changes = [
            lambda: codes.data[5].neg_(),
            lambda: scale.data[3:4].add_(1),
            lambda: codes[0, 1, 1].neg_(),
        ]
        for number, change in enumerate(changes):
            change()
            if number == 2 and codes.is_inference():  # it has no version, and no sample falls there
                aiter.forget_weights()
            assert torch.equal(weights.converted(convert, codes, scale), codes * scale)
        kept = weakref.ref(weights.converted(convert, codes, scale))
        codes = None
        gc.collect()
        assert kept() is None


def test_gate_up_matters_only_when_interleaving():
    codes = integers(0, 256, 64, 32)
    for shuffle in (aiter.shuffle_weight, aiter.shuffle_scale):
        assert torch.equal(shuffle(codes, gate_up=True), shuffle(codes))
