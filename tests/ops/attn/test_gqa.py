import numpy as np
import pytest
import torch
from gemm_support import BF16
from gpu_support import running, watched, with_workers
from rows_support import GFX942, GFX950, GFX1250, SM_90, assert_close, assert_same_bits, run
from tiers import slow

import terrazzo as tz
from terrazzo.ops.attn.gqa import reference

HEADS, KV_HEADS, PAGE = 6, 2, 24


def problem(tokens, lengths, widths=(80, 48), dtype=BF16):
    """Peaked scores, and NaN wherever no key is."""
    rng, capacity = np.random.default_rng(0), -(-max(lengths) // PAGE) * PAGE
    q = (3 * rng.standard_normal((len(lengths), tokens, HEADS, widths[0]))).astype(dtype)
    k, v = (rng.standard_normal((len(lengths), capacity, KV_HEADS, each)).astype(dtype) for each in widths)
    for sequence, length in enumerate(lengths):
        k[sequence, length:] = v[sequence, length:] = np.nan
    return q, k, v, np.int32(lengths)


def paged(k, v, lengths):
    """Shuffled pages, and a table that has garbage where it is not used."""
    order = np.random.default_rng(0).permutation(k.shape[0] * k.shape[1] // PAGE)
    table = np.argsort(order).reshape(len(k), -1).astype(np.int32)
    table[np.arange(table.shape[1]) * PAGE >= lengths[:, None]] = 1 << 30
    return *(each.reshape(-1, PAGE, *each.shape[2:])[order] for each in (k, v)), table


CASES = [(1, [1, 0, 64, 1100]), (3, [2, 65, 513]), (11, [11, 63, 5]), (70, [70, 200])]


@pytest.mark.parametrize(("dtype", "limit"), [(BF16, 4e-3), (np.float32, 1e-5)])
def test_prefill_and_decode(dtype, limit):
    for tokens, lengths in CASES:
        q, k, v, lengths = problem(tokens, lengths, dtype=dtype)
        for causal in (True, False):
            result = tz.ops.attention(q, k, v, lengths=lengths, causal=causal)
            assert_close(result, reference.attention(q, k, v, lengths, causal=causal), limit)


@pytest.mark.parametrize("tokens", [1, 70])
def test_padding_is_never_read(tokens):
    q, k, v, lengths = problem(tokens, [70, 700, 90], dtype=np.float32)
    starts = np.int32([30, 333, 90])
    for sequence, start in enumerate(starts):
        k[sequence, :start] = v[sequence, :start] = np.nan
    unpadded = [np.stack([np.roll(*pair, 0) for pair in zip(each, -starts, strict=True)]) for each in (k, v)]
    result = tz.ops.attention(q, k, v, lengths=lengths, starts=starts)
    assert_close(result, reference.attention(q, *unpadded, lengths - starts), 1e-5)
    v[:, 69] = np.inf  # the last key of the first sequence, and padding in the others
    spoilt = tz.ops.attention(q, k, v, lengths=lengths, starts=starts)
    assert_close(spoilt[:, :-1], result[:, :-1].astype(np.float64), 1e-5)
    with pytest.raises(ValueError, match=r"starts\[2\] is 91; it should be from 0 to 90"):
        tz.ops.attention(q, k, v, lengths=lengths, starts=starts + 1)


@pytest.mark.parametrize("way", ["natively", GFX942, pytest.param(SM_90, marks=slow)])
@pytest.mark.parametrize(("tokens", "length"), [(3, 520), (23, 40)])
def test_what_the_causal_mask_hides_may_be_anything(way, tokens, length):
    q, k, v, lengths = problem(tokens, [length], (128, 128))
    expected = reference.attention(q, k, v, lengths)
    v[0, length - 2, 0, :3], v[0, length - 1, 1], k[0, length - 1] = (np.inf, -np.inf, np.nan), np.inf, np.inf
    with run(way):
        result = tz.ops.attention(q, k, v, lengths=lengths)
    assert_close(result[:, :-2], expected[:, :-2], 1e-2)
    assert_close(result[:, -2, 3:], expected[:, -2, 3:], 1e-2)
    assert_close(result[:, -2, :3, 3:], expected[:, -2, :3, 3:], 1e-2)
    assert not np.isfinite(result[:, -2, :3, :3]).any() and not np.isfinite(result[:, -1]).any()


def test_pages_and_threads_change_no_bit():
    before = tz.get_num_threads()
    for tokens, lengths in CASES:
        q, k, v, lengths = problem(tokens, lengths)
        k_pages, v_pages, table = paged(k, v, lengths)
        expected = tz.ops.attention(q, k, v, lengths=lengths)
        try:
            tz.set_num_threads(1 if before > 1 else 2)
            assert_same_bits(
                tz.ops.attention(q, k_pages, v_pages, lengths=lengths, page_table=table), expected
            )
        finally:
            tz.set_num_threads(before)


def test_against_torch_in_its_layout():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 37, 32, generator=generator) for heads in (4, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=0.4, enable_gqa=True
    )
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    torch.testing.assert_close(tz.ops.attention(q, k, v, scale=0.4).transpose(1, 2), expected)
    assert tz.ops.attention(q[:, :0], k, v).shape == (2, 0, 4, 32)
    assert not tz.ops.attention(q, k[:, :0], v[:, :0]).any()


@pytest.mark.parametrize(("way", "has_pages"), [(GFX942, False), (GFX1250, True), (SM_90, False)])
def test_gpus(way, has_pages):
    for tokens, lengths in ((2, [520]), (23, [40])):
        q, k, v, lengths = problem(tokens, lengths, (128, 128))
        *cache, table = paged(k, v, lengths) if has_pages else (k, v, None)
        with run(way):
            result = tz.ops.attention(q, *cache, lengths=lengths, page_table=table)
        assert_close(result, reference.attention(q, k, v, lengths), 1e-2)


@slow
@pytest.mark.parametrize(
    ("widths", "causal", "has_pages"),
    [((128, 128), True, False), ((80, 48), False, False), ((256, 256), True, True), ((20, 20), True, False)],
)
def test_hopper_prefill_takes_many_tiles_in_turn(widths, causal, has_pages):
    """Some queries see no key, and some tiles of keys are whole. The last widths are not aligned."""
    q, k, v, lengths = problem(50, [400, 9, 0], widths)
    starts = np.int32([7, 0, 0])
    k[0, :7] = v[0, :7] = np.nan
    unpadded = [np.stack([np.roll(*pair, 0) for pair in zip(each, -starts, strict=True)]) for each in (k, v)]
    *cache, table = paged(k, v, lengths) if has_pages else (k, v, None)
    binaries = []
    with running("emulated sm_90") as device, with_workers(device, 5), watched(device, binaries.append):
        result = tz.ops.attention(q, *cache, lengths=lengths, starts=starts, page_table=table, causal=causal)
    assert not any(each.resources.serialized or each.resources.spilled_registers for each in binaries)
    assert_close(result, reference.attention(q, *unpadded, lengths - starts, causal=causal), 1e-2)


@pytest.mark.parametrize(("way", "has_pages"), [("natively", True), ("natively", False), (GFX950, True)])
def test_appending_writes_just_the_new_tokens(way, has_pages):
    _, k, v, lengths = problem(1, [26, 3])
    new, (old_k, old_v) = [np.stack([each[0, 23:26], each[1, :3]]) for each in (k, v)], (k.copy(), v.copy())
    for each in (old_k, old_v):
        each[0, 23:] = each[1] = np.nan
    table = None
    if has_pages:
        (k, v, table), (old_k, old_v, _) = paged(k, v, lengths), paged(old_k, old_v, lengths)
    with run(way):
        tz.ops.append_kv(old_k, old_v, *new, lengths - 3, page_table=table)
    assert_same_bits(old_k, k)
    assert_same_bits(old_v, v)


def test_bad_arguments_are_named():
    q, k, v, lengths = problem(2, [30])
    k_pages, v_pages, table = paged(k, v, lengths)
    with pytest.raises(ValueError, match=r"lengths\[0\] is 49; it should be from 0 to 48"):
        tz.ops.attention(q, k, v, lengths=np.int32([49]))
    with pytest.raises(ValueError, match=r"page_table\[0, 1\] is 2; there are 2 pages"):
        tz.ops.attention(q, k_pages, v_pages, lengths=lengths, page_table=np.int32([[0, 2]]))
    with pytest.raises(ValueError, match="k has strides"):
        tz.ops.attention(q, k_pages[:, :8], v_pages[:, :8], page_table=table)
    with pytest.raises(ValueError, match="q has 5 heads; that should be a multiple of k's 2"):
        tz.ops.attention(q[:, :, :5], k, v)
    with pytest.raises(ValueError, match=r"k has shape \(1, 48, 2, 48\); it should be \[1, 48, 2, 80\]"):
        tz.ops.attention(q, v, v)
    with pytest.raises(TypeError, match="dtype of v is float32; it should be bfloat16"):
        tz.ops.attention(q, k, v.astype(np.float32))
    with pytest.raises(ValueError, match="1 to 256 wide"):
        tz.ops.attention(*problem(1, [1], (257, 8))[:3])
    with pytest.raises(
        ValueError, match=r"starts\[0\] is 47; 2 tokens from there do not fit in a cache of 48"
    ):
        tz.ops.append_kv(k, v, k[:, :2].copy(), v[:, :2].copy(), np.int32([47]))
    with pytest.raises(ValueError, match=r"page_table\[0, 1\] is -1"):
        tz.ops.append_kv(k_pages, v_pages, k[:, :2], v[:, :2], np.int32([23]), page_table=np.int32([[0, -1]]))
