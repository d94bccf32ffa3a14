import numpy as np
import pytest
from gpu_support import running, with_workers
from moe_support import BF16, check, check_outside_vector, random_choices, random_values, random_weights
from tiers import slow
from vectors_support import with_vectors

import terrazzo as tz

FEW, MANY = 5, 75
W8A8 = {"quantize_activations": "fp8-group128"}


@with_vectors
def test_outside_vector(vectors):
    with running("emulated gfx950"):
        check_outside_vector(vectors)


@pytest.mark.parametrize(
    ("way", "scheme", "batches", "options"),
    [
        ("emulated gfx942", "int8-row", [FEW], {"quantize_activations": "int8-row", "activation": "gelu"}),
        ("emulated gfx1250", "fp8-block128", [MANY], {"quantize_activations": "fp8-group128"}),
        ("emulated gfx1201", BF16, [FEW], {"weigh_first": True}),
        ("simulated sm_90", "mxfp4", [FEW, MANY], {"activation": "swiglu", "limit": 1.5}),
        pytest.param("emulated sm_90", "fp8-block128", [FEW, MANY], W8A8, marks=slow),
        pytest.param("emulated sm_90", "fp8-block128", [MANY], {**W8A8, "precision": "fast"}, marks=slow),
        pytest.param("emulated sm_90", BF16, [MANY], {"weigh_first": True}, marks=slow),
    ],
)
def test_ragged_sizes_a_mask_biases_dead_tokens_and_bad_ids(way, scheme, batches, options):
    rng, depth, width = np.random.default_rng(0), 168, 144
    layers = random_weights(rng, 3, depth, width, scheme)
    options = {
        "expert_mask": np.int32([1, 0, 1, 1]),
        "bias1": random_values(rng, (3, 2 * width)),
        "bias2": random_values(rng, (3, depth)),
        **options,
    }
    with running(way) as device, with_workers(device, 2):
        layers = [each.packed() if scheme == "fp8-block128" else each for each in layers]
        for tokens in batches:
            x, (weights, ids) = random_values(rng, (tokens, depth), BF16), random_choices(rng, tokens, 2, 4)
            x[-1], ids[-1] = np.nan, 2**30
            check(x, *layers, weights, ids, live_tokens=np.int32([tokens - 1]), **options)
        with pytest.raises(ValueError, match=f"topk_ids holds {2**30}; with 4 experts"):
            tz.ops.moe(x, *layers, weights, ids, live_tokens=np.int32([tokens]), **options)
