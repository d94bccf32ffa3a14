import numpy as np
import pytest
from gemm_support import BF16
from rows_support import (
    GFX942,
    GFX1250,
    SM_90,
    assert_close,
    assert_same_bits,
    assert_same_quantized,
    run,
    signed,
)

import terrazzo as tz
from terrazzo.ops.rowwise import reference


@pytest.mark.parametrize("way", ["natively", GFX942, "emulated gfx1201"])  # which keeps a value in vcc_hi
def test_gather_by_expert(way):
    x, scores = signed((5, 600)), signed((5, 3), np.float32)
    x[0] = scores[0] = np.nan
    indices, experts = np.int32([4, -1, 2, 2, 1, 99]), np.int32([0, 7, 2, 1, -1, 99])
    with run(way):
        result = tz.ops.gather_scale(x, indices, scores, expert_ids=experts, live_tokens=np.int32([5]))
    live = np.int32([4, -1, 2, 2, -1, -1])
    assert_close(result, reference.gather_scale(x, live, scores[live, experts % 3]))


def test_gather_plain_scaled_and_quantised():
    x, indices, scores = signed((9, 300)), np.random.default_rng(0).integers(0, 9, 200), signed((200,))
    assert_same_bits(tz.ops.gather_scale(x, indices), x[indices])
    assert tz.ops.gather_scale(x[:0], indices[:0]).shape == (0, 300)
    values = reference.gather_scale(x, indices, scores).astype(np.float32)
    assert_same_quantized(
        tz.ops.gather_scale(x, indices, scores, scheme="fp8-row"), tz.quantize(values, "fp8-row")
    )


@pytest.mark.parametrize("way", ["natively", GFX1250, SM_90])
def test_scatter_adds_in_order_and_rounds_once(way):
    tokens, places = (300, 900) if way == "natively" else (4, 300)
    out, x = signed((tokens, 520)), signed((places, 520), np.float32, seed=1)
    indices = np.random.default_rng(0).integers(-1, tokens - 1, places)
    indices[1], indices[-1] = -1, 10**12
    x[indices < 0] = np.nan
    in_order, exact = out.astype(np.float32), reference.scatter_add(out, x[:-1], indices[:-1])
    for index, row in zip(indices[:-1], x, strict=False):
        if index >= 0:
            in_order[index] += row
    with run(way):
        tz.ops.scatter_add(out, x, indices, live_tokens=np.array(places - 1))
    assert_same_bits(out, in_order.astype(BF16))
    assert_close(out, exact)


def test_rows_past_two_gibibytes():
    pool, row = np.zeros((3_728_272, 576), BF16), np.array([3_728_271], np.int32)
    tz.ops.scatter_add(pool, signed((1, 576)), row)
    assert np.array_equal(pool[-1:], signed((1, 576)))
    assert np.array_equal(tz.ops.gather_scale(pool, row), pool[-1:])


def test_bad_arguments_are_named():
    out, x, indices = np.zeros((3, 4), BF16), np.ones((2, 4), BF16), np.int32([0, 3])
    with pytest.raises(ValueError, match=r"indices\[1\] is 3; it should be less than 3"):
        tz.ops.scatter_add(out, x, indices)
    assert not out.any()
    with pytest.raises(ValueError, match=r"indices\[1\] is 3; it should be less than 2"):
        tz.ops.gather_scale(x, indices)
    with pytest.raises(ValueError, match="out has strides"):
        tz.ops.scatter_add(np.broadcast_to(out[0], (3, 4)), x, indices)
    with pytest.raises(ValueError, match=r"x has shape \(2, 3\); it should be \[N, 4\]"):
        tz.ops.scatter_add(out, x[:, :3], indices)
    with pytest.raises(ValueError, match="no scores"):
        tz.ops.gather_scale(x, indices, expert_ids=indices)
    with pytest.raises(TypeError, match="dtype of indices is float32"):
        tz.ops.gather_scale(x, np.zeros(2, np.float32))
