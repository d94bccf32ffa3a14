import numpy as np
import pytest
from gpu_support import running, watched, with_workers
from moe_support import (
    BF16,
    check,
    check_outside_vector,
    expected,
    random_choices,
    random_values,
    random_weights,
)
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
        pytest.param("emulated gfx942", "fp8-block128", [FEW, MANY], W8A8, marks=slow),
        pytest.param("emulated gfx950", "fp8-block128", [FEW, MANY], W8A8, marks=slow),
        ("emulated gfx1201", BF16, [FEW], {"weigh_first": True}),
        ("simulated sm_90", "mxfp4", [FEW, MANY], {"activation": "swiglu", "limit": 1.5}),
        pytest.param("emulated sm_90", "fp8-block128", [FEW, MANY], W8A8, marks=slow),
        pytest.param("emulated sm_90", BF16, [MANY], {"weigh_first": True}, marks=slow),
        ("emulated sm_100", "fp8-block128", [FEW, MANY], W8A8),
        ("emulated sm_100", "mxfp4", [MANY], {"activation": "swiglu", "limit": 1.5}),
        ("emulated sm_100", "mxfp4", [MANY], {"quantize_activations": "mxfp4"}),
        ("simulated sm_100", "mxfp8", [FEW, MANY], {"quantize_activations": "mxfp8", "weigh_first": True}),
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


@slow
def test_fast_precision_errs_most_where_it_tips_an_activation_to_the_next_code():
    rng, binaries = np.random.default_rng(0), []
    x, layers = random_values(rng, (MANY, 272), BF16), random_weights(rng, 3, 272, 256, "fp8-block128")
    arguments = x, *layers, rng.uniform(0.5, 1, (MANY, 2)).astype(np.float32), rng.integers(0, 3, (MANY, 2))
    with running("emulated sm_90") as device, with_workers(device, 2), watched(device, binaries.append):
        result = tz.ops.moe(*arguments, **W8A8, out_dtype=np.float32, precision="fast")
    wanted = expected(*arguments, **W8A8)
    errors = np.linalg.norm(result - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert np.median(errors) < 2e-3 and errors.max() < 5e-2
    gemms = [each for each in binaries if "wgmma" in each.assembly]
    assert len(gemms) == 2 and all(".e4m3.e4m3 " in each.assembly for each in gemms)
    assert not any(each.resources.private_bytes or each.resources.serialized for each in gemms)


@slow
@pytest.mark.parametrize("depth", [168, 170])
def test_hopper_stores_whole_blocks_of_results_by_tma(depth):
    """Each expert has a whole block and a short one. Rows of 170 floats cannot be mapped."""
    rng, binaries = np.random.default_rng(0), []
    x, layers = random_values(rng, (130, depth), BF16), random_weights(rng, 3, depth, 144, "fp8-block128")
    with running("emulated sm_90") as device, with_workers(device, 2), watched(device, binaries.append):
        check(x, *layers, *random_choices(rng, 130, 2, 3), bias2=random_values(rng, (3, depth)), **W8A8)
    _, second = [each for each in binaries if "wgmma" in each.assembly]
    assert "global.shared::cta.bulk_group" in second.assembly and not second.resources.private_bytes
