"""Checkpoints, pickles and tuning records that a release wrote still give the values that it got."""

import hashlib
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from release import artifacts

import terrazzo as tz

# Running a model compiles its scheme's GEMM and MoE, so the others' logits are left to the slow tests.
QUICK = ("llama-fp8-block128", "qwen3_moe-int4-group128")


def assert_close(actual, expected, tolerance):
    """By the relative L2 error of each row."""
    error = np.linalg.norm(np.asarray(actual) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert error.max() < tolerance


@pytest.mark.parametrize(("stored", "name"), artifacts.stored_names("checkpoints"), indirect=["stored"])
def test_a_checkpoint_has_the_same_weights(stored, name):
    expected = np.load(stored / f"checkpoints/{name}.npz")
    products = artifacts.probed_weights(tz.load_model(stored / "checkpoints" / name))
    assert products and products.keys() == set(expected)
    for layer, product in products.items():
        assert_close(product, expected[layer], 1e-5)


@pytest.mark.parametrize(
    ("stored", "name"), artifacts.stored_names("checkpoints", QUICK), indirect=["stored"]
)
def test_a_checkpoint_gives_the_same_logits(stored, name):
    model = tz.load_model(stored / "checkpoints" / name)
    assert_close(model(artifacts.TOKENS).logits, np.load(stored / f"checkpoints/{name}.npy"), 1e-4)


@pytest.mark.parametrize(("stored", "scheme"), artifacts.stored_names("pickles"), indirect=["stored"])
def test_a_pickled_tensor_has_the_same_values(stored, scheme):
    path = stored / "pickles" / scheme
    pickled = pickle.loads(path.with_suffix(".pickle").read_bytes())
    saved = torch.load(path.with_suffix(".pt"), weights_only=False)
    assert len(pickled) == len(saved) == 4
    for form, tensor in [*pickled.items(), *saved.items()]:
        assert isinstance(tensor, tz.QuantizedTensor)
        assert (tensor.scheme, tensor.is_packed) == (scheme, "packed" in form)
        values = tensor.dequantize()
        assert torch.is_tensor(values) == ("torch" in form)
        np.testing.assert_array_equal(np.asarray(values), np.load(path.with_suffix(".npy")), form)


def test_a_saved_module_and_its_state_dict_compute_the_same(stored):
    from terrazzo.integrations.torch import QuantizedLinear

    saved = torch.load(stored / "pickles/layer.torch", weights_only=False)
    loaded = QuantizedLinear.from_float(torch.nn.Linear(160, 3, device="meta"), "fp8-block128")
    loaded.load_state_dict(saved["state"], assign=True)
    x = np.random.default_rng(1).standard_normal((2, 160), np.float32)
    expected = x.astype(np.float64) @ np.load(stored / "pickles/fp8-block128.npy").T + np.arange(3)
    for layer in (saved["module"], loaded):
        assert_close(layer(torch.from_numpy(x)).detach(), expected, 1e-5)


def test_a_tuning_record_decides_the_choice(stored, tmp_path, monkeypatch):
    """A record's key covers Terrazzo's files and the CPU, so the release's is filed again under today's."""
    cache = shutil.copytree(stored / "cache", tmp_path / "cache")
    monkeypatch.setenv("TERRAZZO_CACHE", str(cache))
    (released,) = (cache / "tunings").iterdir()
    assert artifacts.tune(right=1)[0] == 1
    (today,) = set((cache / "tunings").iterdir()) - {released}

    def sealed(path, record):
        return hashlib.sha256(path.name.encode() + record).digest() + record

    record = released.read_bytes()[hashlib.sha256().digest_size :]
    assert sealed(released, record) == released.read_bytes()
    today.write_bytes(sealed(today, record))
    mark, (tuning,) = artifacts.tune(right=1)
    found = json.loads((cache / "found.json").read_text())
    assert mark == found["mark"] != 1 and [each.seconds for each in tuning.outcomes] == found["seconds"]
