import gc

import pytest
import torch
from compat.support import assert_rows_close, fp8, integers, mxfp4_values, scales, values
from vectors_support import with_vectors

from terrazzo.compat import aiter, fbgemm, weights


@with_vectors
def test_block_scales_against_aiters(vectors):
    given = vectors("gemm_a8w8_blockscale")
    wanted = given.pop("expected")
    assert_rows_close(aiter.gemm_a8w8_blockscale(**given), wanted)
    given["WQ"] = aiter.shuffle_weight(given["WQ"])
    with pytest.raises(ValueError, match="WQ is shuffled"):
        aiter.gemm_a8w8_blockscale(**given)

    by_columns = given.pop("x_scale").T.contiguous()
    for x_scale in (by_columns.T, by_columns.view(37, 5)):
        out = torch.empty(wanted.shape, dtype=torch.bfloat16)
        assert aiter.gemm_a8w8_blockscale_bpreshuffle(**given, x_scale=x_scale, out=out) is out
        assert_rows_close(out, wanted)
        assert_rows_close(aiter.gemm_a8w8_blockscale(**given, x_scale=x_scale, isBpreshuffled=True), wanted)


@pytest.mark.parametrize("name", ["gemm_a8w8_int8", "gemm_a8w8_fp8"])
@with_vectors
def test_row_scales_against_aiters(name, vectors):
    given = vectors(name)
    wanted = given.pop("expected")
    assert_rows_close(aiter.gemm_a8w8(**given), wanted)


def test_shuffled_rows_may_be_padded_and_are_not_kept_for_ever():
    x, w, x_scale, w_scale = fp8(5, 96), fp8(32, 96), scales(5, 1), scales(32, 1)
    shuffled = aiter.shuffle_weight(w, pad_k_to=128)
    found = aiter.gemm_a8w8_bpreshuffle(x, shuffled, x_scale, w_scale)
    assert shuffled.shape == (32, 128)
    assert_rows_close(found, values(x, x_scale, (1, 96)) @ values(w, w_scale, (1, 96)).T)
    gc.collect()
    kept = len(weights._cache)
    del shuffled
    assert len(weights._cache) == kept - 1


@with_vectors
def test_fp4_against_aiters(vectors):
    given = vectors("gemm_a4w4")
    wanted = given.pop("expected")
    assert_rows_close(aiter.gemm_a4w4(**given, bpreshuffle=False), wanted)
    with pytest.raises(
        ValueError, match=r"B_scale, shuffled, has shape \(96, 16\); it should be \(256, 16\)"
    ):
        aiter.gemm_a4w4(**given)


@pytest.mark.parametrize(("tokens", "bpreshuffle"), [(23, True), (23, False), (256, False)])
def test_fp4_with_shuffled_scales(tokens, bpreshuffle):
    """With 256 tokens the shuffled scales have the shapes of plain ones."""
    depth = 256 if tokens == 256 else 320
    a, b = (integers(0, 256, rows, depth // 2, seed=n) for n, rows in enumerate((tokens, 256)))
    a_scale, b_scale = (integers(123, 131, rows, depth // 32, seed=n) for n, rows in enumerate((tokens, 256)))
    stored = aiter.shuffle_weight(b.view(aiter.dtypes.fp4x2)) if bpreshuffle else b
    shuffled = [aiter.shuffle_scale(each).view(aiter.dtypes.fp8_e8m0) for each in (a_scale, b_scale)]
    found = aiter.gemm_a4w4(a.view(aiter.dtypes.fp4x2), stored, *shuffled, bpreshuffle=bpreshuffle)
    assert_rows_close(found, mxfp4_values(a, a_scale) @ mxfp4_values(b, b_scale).T)


def test_a_transposed_scale_is_not_taken_for_a_reshaped_one():
    with pytest.raises(ValueError, match=r"x_scale has shape \(2, 3\); it should be \(3, 2\)"):
        aiter.gemm_a8w8_blockscale(fp8(3, 256), fp8(16, 256), scales(2, 3), scales(1, 2))


@pytest.mark.parametrize(
    "order", [{"layout": (32, 16)}, {"use_int4": True}, {"is_guinterleave": True, "gate_up": True}]
)
def test_weights_in_another_order_are_refused(order):
    x, w, x_scale, w_scale = fp8(2, 64), fp8(32, 64), scales(2, 1), scales(32, 1)
    shuffled = torch.nn.Parameter(aiter.shuffle_weight(w, **order), requires_grad=False)
    for gemm in (aiter.gemm_a8w8_bpreshuffle, fbgemm.f8f8bf16_rowwise_preshuffle):
        with pytest.raises(ValueError, match="WQ was shuffled"):
            gemm(x, shuffled, x_scale, w_scale)
    with pytest.raises(ValueError, match="WQ is shuffled"):
        fbgemm.f8f8bf16_rowwise(x, shuffled, x_scale, w_scale)
    w.is_shuffled = False
    with pytest.raises(ValueError, match="is_shuffled is False"):
        aiter.gemm_a8w8_bpreshuffle(x, w, x_scale, w_scale)


def test_scales_in_the_order_of_gfx1250_are_refused():
    codes, scale = integers(0, 256, 256, 128), aiter.shuffle_scale_f4(integers(120, 130, 256, 8))
    with pytest.raises(ValueError, match="B_scale was shuffled in an order"):
        aiter.gemm_a4w4(codes, aiter.shuffle_weight(codes), scale, scale)
