import copy

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from terrazzo.models.config import Config, Unsupported
from terrazzo.models.rope import head_rope, rope_settings

LENGTH = 163_840
YARN = {"factor": 40, "original_max_position_embeddings": 4096}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = [
    {},
    {"rope_theta": 1_000_000, "rope_scaling": None},
    {"rope_theta": 5.0, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
    {"rope_scaling": {"type": "linear", "factor": 3.0}},
    {"rope_scaling": {"type": "linear", "rope_type": "dynamic", "factor": 2.0}},
    {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 5e5}},
    {"rope_scaling": {"type": "linear", "factor": 2.0}, "partial_rotary_factor": 0.25},
    {
        "rope_theta": 5e5,
        "rope_scaling": LLAMA3 | {"rope_type": "llama3", "original_max_position_embeddings": 8192},
    },
    {"rope_parameters": LLAMA3 | {"rope_type": "llama3"}},
    {"rope_scaling": YARN | {"type": "yarn"}},
    {"rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.707, "beta_fast": 16}},
    {"rope_scaling": YARN | {"type": "yarn", "beta_fast": 1.0, "beta_slow": 1.0, "truncate": False}},
    {"rope_theta": 150_000, "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False}},
    {"rope_parameters": YARN | {"rope_type": "yarn", "attention_factor": 0.8, "partial_rotary_factor": 0.5}},
    {"rope_parameters": YARN | {"rope_type": "yarn", "factor": None}},
    {"rope_scaling": YARN | {"type": "yarn"}, "original_max_position_embeddings": 512},
]


def read(keys, width=128):
    config = Config({"max_position_embeddings": LENGTH, **keys}, "config.json")
    return head_rope(rope_settings(config), width, is_partial=True)


@pytest.mark.parametrize("width", [64, 96, 128])
@pytest.mark.parametrize("keys", CONFIGS)
def test_angles_are_those_of_transformers(keys, width):
    stock = LlamaRotaryEmbedding(
        LlamaConfig(head_dim=width, max_position_embeddings=LENGTH, **copy.deepcopy(keys))
    )
    rope, positions = read(keys, width), np.int32([0, 1, 77, 4095, 4096, 32_769, LENGTH - 1])
    frequencies = np.frombuffer(rope.frequencies, np.float32)
    np.testing.assert_allclose(frequencies, stock.inv_freq, rtol=1e-6)
    actual = np.empty((2, len(positions), rope.pairs), np.float32)
    rope.fill(positions, *actual)
    expected = torch.cat(stock(torch.zeros(1), torch.from_numpy(positions)[None]))[..., : rope.pairs].numpy()
    # The last bit of a frequency depends on the library's `pow`, and it grows with the position.
    angles = [positions.astype(np.float32)[:, None] * each for each in (frequencies, stock.inv_freq.numpy())]
    assert (abs(actual - expected) <= 1e-6 + rope.gain * abs(angles[0] - angles[1])).all()


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"rope_scaling": {"type": "longrope"}}, Unsupported, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, ValueError, "factor is not set"),
        ({"rope_scaling": "linear"}, ValueError, "be an object"),
        ({"rope_theta": 0.5}, ValueError, "rope_theta"),
        ({"partial_rotary_factor": 2}, ValueError, "at most 1"),
        ({"partial_rotary_factor": 0.03}, ValueError, "even width, not 3"),
    ],
)
def test_bad_settings_are_named(keys, error, message):
    with pytest.raises(error, match=message):
        read(keys)
