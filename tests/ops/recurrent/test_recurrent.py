from contextlib import nullcontext

import numpy as np
import pytest
from gemm_support import BF16
from gpu_support import BEST_WAYS
from rows_support import GFX942, SM_90, assert_close, assert_same_bits, run, signed
from tiers import slow

import terrazzo as tz
from terrazzo.ops.recurrent import reference

F32 = np.dtype(np.float32)
OTHER_CPUS = ["simulated avx512", "simulated neon", "simulated generic"]
ELSEWHERE = [pytest.param(way, marks=slow) for way in (*BEST_WAYS, *OTHER_CPUS)]


def ragged(counts, earlier, slots, dtype=np.int32):
    indptr = np.cumsum([0, *counts])
    batch = {"slots": slots, "query_indptr": indptr, "lengths": np.add(counts, earlier)}
    return {name: np.array(each, dtype) for name, each in batch.items()}


def conv_inputs(T, dtype=F32, heads=(3, 40), taps=4, kept=4):
    """Each head of x is a part of a wider row, as in a fused projection."""
    C, x = np.prod(heads), signed((T, *heads[:-1], heads[-1] + 5), dtype)[..., 2:-3]
    return {"x": x, "weight": signed((C, taps), dtype, 1), "state": signed((5, kept, C), dtype, 2)}


def delta_inputs(T, dtype=F32, key_heads=2, group=2, Dk=32, Dv=40):
    """Decays run from none to total."""
    rng, H = np.random.default_rng(0), key_heads * group
    q, k = np.split(signed((T, key_heads, 2 * Dk), dtype), 2, axis=2)
    a, b = np.split(rng.normal(0, 3, (T, key_heads, 2 * group)).astype(dtype), 2, axis=2)
    tensors = {"q": q, "k": k, "v": signed((T, H, Dv), dtype, 1), "a": a, "b": b}
    tensors |= {"a_log": np.linspace(-5, 4, H).astype(dtype), "dt_bias": rng.standard_normal(H).astype(dtype)}
    return tensors | {"state": signed((5, H, Dk, Dv), F32, 2)}


INPUTS = {"short_conv": conv_inputs, "gated_delta_rule": delta_inputs}
both = pytest.mark.parametrize("name", INPUTS)


def check(name, given, way="natively"):
    expected, state = getattr(reference, name)(**given)
    with run(way):
        result = getattr(tz.ops, name)(**given)
    assert_close(result, expected, 1e-5 if result.dtype == F32 else None)
    assert_close(given["state"], state, 1e-5)


def mixed_step(name, **sizes):
    """A first chunk, over NaN; decode; an empty sequence; a later chunk; a first chunk of one token."""
    given = INPUTS[name](11, **sizes) | ragged([6, 1, 0, 3, 1], [0, 9, 0, 2, 0], [3, 0, -1, 4, 1])
    given["state"][[3, 1]] = np.nan
    return given


@both
@pytest.mark.parametrize("way", ["natively", *ELSEWHERE])
def test_prefill_and_decode_in_one_call(name, way):
    check(name, mixed_step(name), way)


@pytest.mark.parametrize("way", [pytest.param(way, marks=slow) for way in ("natively", *BEST_WAYS)])
def test_published_widths_in_bfloat16(way):
    batch = ragged([2, 1], [0, 7], [1, 0], np.int64)
    check("short_conv", conv_inputs(3, BF16, (384,), kept=3) | batch | {"bias": signed((384,))}, way)
    given = delta_inputs(3, BF16, 1, 2, 128, 128) | batch | {"scale": 0.3}
    check("gated_delta_rule", given | {key: given[key].reshape(3, 2) for key in "ab"}, way)


@slow
@pytest.mark.parametrize("way", ["natively", SM_90])
def test_odd_sizes(way):
    for taps, kept in (1, 0), (2, 2), (8, 7):
        check("short_conv", mixed_step("short_conv", heads=(131,), taps=taps, kept=kept), way)
    for key_heads, group, Dk, Dv in (17, 3, 5, 3), (1, 1, 256, 9):
        sizes = {"key_heads": key_heads, "group": group, "Dk": Dk, "Dv": Dv}
        check("gated_delta_rule", mixed_step("gated_delta_rule", **sizes), way)


@slow
@pytest.mark.parametrize("way", [GFX942, SM_90])
def test_a_gpu_convolves_prompts_in_bulk_with_the_bits_of_decode(way):
    check("short_conv", conv_inputs(75) | ragged([40, 2, 0, 33], [5, 0, 0, 0], [1, 0, 2, 4]), way)
    whole, cut = conv_inputs(9), conv_inputs(9)
    with run(way):
        expected = tz.ops.short_conv(**whole, **ragged([9], [0], [2]))
        steps = [
            tz.ops.short_conv(**cut | {"x": cut["x"][t : t + 1]}, **ragged([1], [t], [2])) for t in range(9)
        ]
    assert_same_bits(np.concatenate(steps), expected)
    assert_same_bits(cut["state"], whole["state"])


@slow
def test_a_conv_state_with_the_tokens_last():
    given = mixed_step("short_conv")
    check("short_conv", given | {"state": given["state"].swapaxes(1, 2).copy().swapaxes(1, 2)})


@both
@pytest.mark.parametrize("seed", range(4))
def test_any_cut_into_chunks_gives_the_same_bits(name, seed):
    sizes = {"Dv": 256} if name == "gated_delta_rule" else {}  # wide enough for decode's own loop
    operator, whole, cut = getattr(tz.ops, name), INPUTS[name](60, **sizes), INPUTS[name](60, **sizes)
    expected = operator(**whole, **ragged([60], [0], [2]))
    ends = np.sort(np.random.default_rng(seed).integers(0, 60, 25)).tolist()
    for start, stop in zip([0, *ends], [*ends, 60], strict=True):
        chunk = {key: each[start:stop] if len(each) == 60 else each for key, each in cut.items()}
        assert_same_bits(operator(**chunk, **ragged([stop - start], [start], [2])), expected[start:stop])
    assert_same_bits(cut["state"], whole["state"])


def test_a_slow_decay_stays_accurate_over_a_long_sequence():
    """1 + exp(a) rounds to 1 here, and nothing is written, so the state only decays."""
    given = delta_inputs(500) | ragged([500], [1], [0])
    given["a"][:], given["b"][:], given["a_log"][:], given["dt_bias"][:] = -17, -100, 10, 0
    expected, _ = reference.gated_delta_rule(**given)
    assert_close(tz.ops.gated_delta_rule(**given), expected, 1e-4)


@both
def test_a_nan_reaches_neither_earlier_tokens_nor_other_sequences(name):
    given, clean = mixed_step(name), mixed_step(name)
    given["x" if name == "short_conv" else "k"][4] = np.nan
    result, expected = (getattr(tz.ops, name)(**each) for each in (given, clean))
    assert np.isnan(result[4:6]).all()
    assert_same_bits(np.delete(result, [4, 5], 0), np.delete(expected, [4, 5], 0))


BAD_BATCHES = [
    ("slots", [0, 5], r"slots\[1\] is 5; state has 5 slots"),
    ("slots", [-1, 0], r"slots\[0\] is -1"),
    ("slots", [2, 2], r"slots\[0\] and slots\[1\] are both 2"),
    ("query_indptr", [1, 2, 3], "runs from 1 to 3; it should run from 0 to 3"),
    ("query_indptr", [0, 2, 2**31 - 1], "runs from 0 to 2147483647"),
    ("query_indptr", [0, -(2**31), 3], "should ascend"),
    ("query_indptr", [0, 4, 3], "holds 4 and then 3"),
    ("lengths", [1, 9], r"lengths\[0\] is 1; it should count the sequence's 2 new tokens"),
]


@both
def test_a_bad_batch_is_refused_before_a_state_is_written(name):
    for key, values, message in BAD_BATCHES:
        given = INPUTS[name](3) | ragged([2, 1], [5, 5], [0, 1]) | {key: np.int32(values)}
        with pytest.raises(ValueError, match=message):
            getattr(tz.ops, name)(**given)
        assert_same_bits(given["state"], INPUTS[name](3)["state"])
    with pytest.raises(ValueError, match="3 tokens, but no sequences"):
        getattr(tz.ops, name)(**INPUTS[name](3), **ragged([], [], []))


@slow
@both
def test_a_gpu_stays_inside_its_tensors_after_a_bad_batch(name):
    """Hardware goes on after the check has failed, as if there were none. A stray access faults here."""
    for key, values, message in BAD_BATCHES:
        given = INPUTS[name](3) | ragged([2, 1], [5, 5], [0, 1]) | {key: np.int32(values)}
        with run(GFX942), pytest.raises(ValueError, match=message):
            getattr(tz.ops, name)(**given)
        if key == "slots" and values[0] == values[1]:
            continue  # a race, within one slot
        with run(GFX942) as device, pytest.raises(IndexError) if key == "slots" else nullcontext():
            device.run = lambda launch, run=device.run: "_check" in launch.kernel.name or run(launch)
            getattr(tz.ops, name)(**given)
        assert_same_bits(given["state"][2:], INPUTS[name](3)["state"][2:])


@both
def test_an_empty_batch(name):
    check(name, INPUTS[name](0) | ragged([], [], []))


@pytest.mark.parametrize(
    ("name", "key", "shape", "message"),
    [
        ("short_conv", "weight", (120, 9), "1 to 8 taps"),
        ("short_conv", "weight", (119, 4), r"should be \[120, W\]"),
        ("short_conv", "state", (5, 2, 120), "should keep 3 or 4 rows"),
        ("short_conv", "query_indptr", (1,), r"should be \[2\]"),
        ("gated_delta_rule", "v", (3, 3, 40), "multiple of k's 2"),
        ("gated_delta_rule", "a", (3, 4, 1), r"should be \[3, 2, 2\]"),
        ("gated_delta_rule", "state", (5, 4, 40, 32), r"should be \[slots, 4, 32, 40\]"),
    ],
)
def test_bad_shapes_are_named(name, key, shape, message):
    given = INPUTS[name](3) | ragged([3], [0], [0])
    with pytest.raises(ValueError, match=f"{key} has .*{message}"):
        getattr(tz.ops, name)(**given | {key: np.zeros(shape, given[key].dtype)})
