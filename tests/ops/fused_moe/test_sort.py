import numpy as np
import pytest
from gpu_support import running
from vectors_support import with_vectors

import terrazzo as tz
from terrazzo.ops.fused_moe import reference


def check(rng, tokens, k, experts, block_size):
    ids = rng.integers(-1, experts, (tokens, k)).astype(np.int32)
    weights, mask = rng.standard_normal((tokens, k), np.float32), rng.integers(0, 2, experts, np.int32)
    live = int(rng.integers(tokens * 3 // 4, tokens + 2))
    ids[live:] = 2**31 - 1
    entries, sorted_weights, blocks, totals = tz.ops.moe_sort(
        weights, ids, experts, block_size=block_size, expert_mask=mask, live_tokens=np.int32([live])
    )
    expected = reference.sort(weights, np.where(ids < experts, ids, -1), block_size, mask, live)
    assert totals.tolist() == [len(expected[0]), min(live, tokens)]
    for found, used, rest in zip(
        (entries, sorted_weights, blocks), expected, (k << 24 | tokens, 0, -1), strict=True
    ):
        assert found.tolist() == [*used, *[rest] * (len(found) - len(used))]


def test_random_sizes_masks_and_skipped_slots():
    rng = np.random.default_rng(0)
    for _ in range(60):
        sizes = (0, 1, 5, 300), (0, 1, 3, 8), (1, 2, 9, 300), (1, 2, 32, 100)
        check(rng, *(int(rng.choice(each)) for each in sizes))


@pytest.mark.parametrize("way", ["emulated gfx950", "simulated sm_90"])
def test_sorting_on_gpus(way):
    with running(way):
        check(np.random.default_rng(1), 700, 7, 5, 16)


@with_vectors
def test_outside_vector(vectors):
    given, size = vectors("moe_sorting"), 32
    entries, weights, blocks, totals = tz.ops.moe_sort(
        given["topk_weights"], given["topk_ids"], 8, block_size=size
    )
    assert totals.tolist() == given["expected_num_valid_ids"].tolist()
    used = int(totals[0])
    for found, name, count in (
        (entries, "ids", used),
        (weights, "weights", used),
        (blocks, "expert_ids", used // size),
    ):
        expected = given[f"expected_sorted_{name}"]
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert found[:count].tolist() == expected[:count].tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"topk_ids": np.int32([[0, 4]])}, ValueError, "topk_ids holds 4; with 4 experts"),
        ({"topk_ids": np.int64([[0, 2**32]])}, ValueError, "topk_ids holds 4294967296"),
        ({"topk_ids": np.float32([[0, 1]])}, TypeError, "the dtype of topk_ids is float32"),
        ({"topk_weights": np.float32([[1]])}, ValueError, r"it should be \[1, 2\]"),
        ({"expert_mask": np.int32([0, 1, -1, -1])}, ValueError, "expert_mask holds -1"),
        ({"expert_mask": np.int32([0, 1])}, ValueError, r"expert_mask has shape \(2,\)"),
        ({"live_tokens": np.int32([0, 1])}, ValueError, "it should have one element"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    good = {"topk_weights": np.float32([[1, 1]]), "topk_ids": np.int32([[0, 1]]), "experts": 4}
    with pytest.raises(error, match=message):
        tz.ops.moe_sort(**good | options)
