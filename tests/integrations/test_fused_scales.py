"""Experts whose gate and up each have a scale of the whole matrix, which loading fuses."""

import pickle

import numpy as np
import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from tiers import RUNS_SLOW

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.weights import Weight
from terrazzo.integrations.transformers import load_model

EXPERTS = "model.layers.0.mlp.experts"


def with_own_global_scales(folder):
    values, changes = published.to_compressed(folder, "NVFP4A16"), {}
    stored = tiny.stored_tensors(folder)
    for number, name in enumerate(name for name in sorted(values) if f"{name}_global_scale" in stored):
        divisor, pairs = 3.0 + number, stored[f"{name}_packed"]
        codes = published.E2M1[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).long()]
        values[name] = codes * stored[f"{name}_scale"].float().repeat_interleave(16, 1) / divisor
        changes[f"{name}_global_scale"] = torch.tensor([divisor])
    tiny.edit_tensors(folder, changes)
    return values


@pytest.fixture(scope="module", params=[4, 8], ids=["nvfp4", "fp8-tensor"])
def checkpoint(request, tmp_path_factory):
    """Its folder, the values of its tensors, and the bits of a code."""
    folder = published.save_aligned(tmp_path_factory.mktemp("fused"), "qwen3_moe")
    if request.param == 4:
        return folder, with_own_global_scales(folder), 4
    return folder, published.to_fp8(folder, None, suffix="weight_scale"), 8


def test_they_load_exactly_and_are_saved_as_they_were(checkpoint):
    folder, values, bits = checkpoint
    model, stock = load_model(folder), published.stock_model(folder, values)
    assert published.assert_same_matrices(model, stock, 2**-22) == 6
    fused = model.get_submodule(EXPERTS).w1
    assert fused.nbytes < 1.2 * np.prod(fused.shape) * bits / 8
    assert torch.equal(pickle.loads(pickle.dumps(fused)).dequantize(), fused.dequantize())
    if RUNS_SLOW:
        with torch.no_grad():
            assert tiny.logit_error(model, stock) < 1e-4

    model.load_state_dict(stored := tiny.stored_tensors(folder))
    saved = model.state_dict()
    assert saved.keys() == stored.keys()
    for name, tensor in stored.items():  # a global scale is held as its reciprocal
        torch.testing.assert_close(saved[name].float(), tensor.float(), rtol=2**-23, atol=0)


def test_a_shard_has_the_scales_of_its_own_rows(checkpoint):
    folder, values, _ = checkpoint
    names = [[f"{EXPERTS}.{expert}.{part}_proj.weight" for part in ("gate", "up")] for expert in range(3)]
    stored = Checkpoint(folder).values
    weight = Weight(tuple(tuple(stored[name] for name in member) for member in names), is_listed=True)
    whole = torch.stack([torch.cat([values[name] for name in member]) for member in names]).numpy()
    for runs in ([range(64, 128), range(192, 256)], [range(128, 160)]):
        shard = weight.read(([range(1, 3)], runs, None))
        np.testing.assert_allclose(shard.dequantize(), whole[1:, np.concatenate(runs)], rtol=2**-22)
