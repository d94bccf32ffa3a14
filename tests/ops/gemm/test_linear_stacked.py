import numpy as np
import pytest
import torch
from gemm_support import BF16, exact_values, random_quantized
from gpu_support import running, with_workers
from tiers import slow

import terrazzo as tz
from terrazzo.host.provider import use_target
from terrazzo.ops import batched_linear, grouped_linear
from terrazzo.ops.gemm import reference
from terrazzo.targets.cpu.host import host_paths, host_target
from terrazzo.targets.cpu.paths import PATHS

# Empty groups, either side of the change of schedule, and more than a workgroup takes.
SIZES = [0, 1, 5, 6, 0, 2, 9, 300, 17, 0]
LIMITS = {np.float32: 1e-5, BF16: 4e-3}


def operand(rng, shape, kind):
    return (
        random_quantized(rng, shape, kind)
        if isinstance(kind, str)
        else rng.standard_normal(shape).astype(kind)
    )


def check_groups(x_kind, w_kind, is_packed, sizes=SIZES, rows=139, depth=208, dtype=np.float32):
    rng, sizes = np.random.default_rng(0), np.array(sizes, np.int64)
    x, w = operand(rng, (sizes.sum() + 3, depth), x_kind), operand(rng, (len(sizes), rows, depth), w_kind)
    bias = rng.standard_normal((len(sizes), rows), np.float32)
    result = grouped_linear(x, w.packed() if is_packed else w, sizes, bias, dtype)
    expected = reference.grouped_linear(exact_values(x), exact_values(w), sizes, bias)
    assert reference.relative_row_error(result, expected) < LIMITS[dtype]
    return result


def check_batches(x_kind, w_kind, is_packed, shape, dtype=np.float32):
    rng, (members, count, rows, depth) = np.random.default_rng(0), shape
    x, w = operand(rng, (members, count, depth), x_kind), operand(rng, (members, rows, depth), w_kind)
    bias = rng.standard_normal(rows, np.float32)
    result = batched_linear(x, w.packed() if is_packed else w, bias, dtype)
    expected = reference.batched_linear(exact_values(x), exact_values(w), bias)
    assert result.shape == expected.shape
    assert reference.relative_row_error(result, expected) < LIMITS[dtype]


@pytest.mark.parametrize("kinds", [("fp8-row", "fp8-row", False), (BF16, "int4-group128", True)])
def test_groups(kinds):
    for sizes, rows, depth in ((SIZES, 139, 208), ([], 5, 32), ([0, 0], 5, 32), ([2, 20], 5, 0)):
        check_groups(*kinds, sizes, rows, depth)


def test_groups_in_tile_registers():
    with use_target(host_paths().get("amx") or PATHS["amx"].on(host_target().machine)):
        check_groups("fp8-block128", "fp8-block128", True)


def test_groups_repeat_on_any_thread_count():
    threads, many = tz.get_num_threads(), check_groups("fp8-row", "fp8-row", False, rows=600)
    tz.set_num_threads(1)
    try:
        assert np.array_equal(check_groups("fp8-row", "fp8-row", False, rows=600), many)
    finally:
        tz.set_num_threads(threads)


@pytest.mark.parametrize("kinds", [("int8-row", "int8-row", True), ("nvfp4", BF16, False)])
def test_batches(kinds):
    for shape in (
        (3, 2, 139, 208),
        (2, 300, 40, 64),
        (0, 4, 5, 32),
        (2, 0, 5, 32),
        (2, 3, 0, 32),
        (2, 7, 5, 0),
    ):
        check_batches(*kinds, shape)


def test_groups_on_a_gpu():
    with running("emulated gfx950"):
        for sizes in ([3, 0, 20], []):
            check_groups("fp8-row", "fp8-row", False, sizes)
        # More groups than one scan takes.
        check_groups("fp8-row", "fp8-row", False, [2, *[0] * 254, 40, 1, 0, 3], rows=5, depth=32)


def test_batches_on_a_gpu():
    with running("emulated gfx942"):
        check_batches("int8-row", "int8-row", False, (2, 5, 139, 208))


@slow
@pytest.mark.parametrize("way", ["emulated sm_90", "emulated sm_100"])
@pytest.mark.parametrize(
    ("kinds", "dtype"), [((BF16, BF16, False), BF16), (("fp8-group128", "fp8-block128", True), np.float32)]
)
def test_stacks_on_the_warp_specialised_mainloop(way, kinds, dtype):
    """Each tile size. TMA stores whole tiles of bfloat16, and must not reach the next group."""
    with running(way) as device, with_workers(device, 4):
        for sizes in ([3, 0, 20], [70, 0, 0, 9], [130, 0, 300, 5], []):
            check_groups(*kinds, sizes, 136, dtype=dtype)
        for shape in ((3, 2, 139, 208), (3, 70, 136, 128), (2, 150, 264, 144), (2, 7, 5, 0)):
            check_batches(*kinds, shape, dtype)


@slow
@pytest.mark.parametrize("way", ["emulated sm_90", "emulated gfx950"])
def test_a_gpu_names_wrong_sizes_and_goes_on(way):
    x, w = np.ones((10, 32), BF16), np.ones((2, 8, 32), BF16)
    with running(way):
        with pytest.raises(ValueError, match=r"group_sizes\[1\] is -1"):
            grouped_linear(x, w, np.array([4, -1]))
        with pytest.raises(ValueError, match="more than the 10 rows"):
            grouped_linear(x, w, np.array([2**63 - 1, 2**63 - 1]))
        assert (grouped_linear(x, w, np.array([4, 6])) == 32).all()


def test_strided_torch_tensors():
    x, w = torch.randn(40, 9, 2).permute(2, 1, 0), torch.randn(2, 30, 80)[:, ::2, :40]
    torch.testing.assert_close(batched_linear(x, w), x @ w.mT, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        (np.array([4, 10]), ValueError, r"more than the 10 rows of x: group_sizes\[1\] is 10, after 4"),
        (np.array([1, 2**63 - 1]), ValueError, "more than the 10 rows"),
        (np.array([4, -1]), ValueError, r"group_sizes\[1\] is -1"),
        (np.array([0, 4, 10]), ValueError, r"group_sizes has shape \(3,\)"),
        (np.array([4.0, 6.0]), TypeError, "the dtype of group_sizes"),
    ],
)
def test_wrong_sizes_are_named(sizes, error, message):
    rng = np.random.default_rng(0)
    x, w = operand(rng, (10, 32), "fp8-row"), operand(rng, (2, 3, 32), "fp8-row")
    with pytest.raises(error, match=message):
        grouped_linear(x, w, sizes, np.zeros((2, 3), np.float32), np.float32)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((2, 3, 8), (4, 8)), "w has shape"),
        (((3, 3, 8), (2, 4, 8)), r"x has shape .* \[2, M, 8\]"),
        (((2, 3, 7), (2, 4, 8)), "x has shape"),
        (((), (2, 4, 8)), "x has shape"),
        (((2, 3, 8), (2, 4, 8), (3, 4)), "bias has shape"),
    ],
)
def test_wrong_shapes_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        batched_linear(*(np.ones(shape, np.float32) for shape in shapes))
