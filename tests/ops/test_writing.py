import numpy as np
import pytest
import torch

import terrazzo as tz
from terrazzo.ops.inputs import Input
from terrazzo.ops.writing import prepare_writes


def test_an_output_may_not_share_memory_with_an_argument():
    rows, cache, new = (
        np.ones((3, 4), np.float32),
        np.ones((1, 4, 1, 8), np.float32),
        np.ones((1, 1, 1, 8), np.float32),
    )
    with pytest.raises(ValueError, match="out shares memory with x"):
        tz.ops.scatter_add(rows, rows[::-1], np.int32([1, 2, 0]))
    with pytest.raises(ValueError, match="k_cache shares memory with v_cache"):
        tz.ops.append_kv(cache, cache, new, new, np.int32([0]))
    with pytest.raises(ValueError, match="v_cache shares memory with k;"):
        tz.ops.append_kv(cache.copy(), cache, cache[:, :1], new, np.int32([0]))


def test_views_that_interleave_are_apart():
    both = torch.empty(300, 2, 16, 8, 128, dtype=torch.bfloat16)
    prepare_writes([Input(both[:, 0], "k"), Input(both[:, 1, :, :, :64], "v")], {"x": both[:, 1, :, :, 64:]})
    with pytest.raises(ValueError, match="v shares memory with x"):
        prepare_writes([Input(both[:, 1, :, :, :64], "v")], {"x": both.view(torch.uint8)[299, 1, :, 7, 127:]})


def test_autograd_sees_a_write():
    leaf, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (leaf * saved).sum()
    prepare_writes([Input(saved, "out")], {})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        prepare_writes([Input(torch.ones(2), "out")], {})
