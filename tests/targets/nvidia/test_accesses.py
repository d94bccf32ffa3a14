"""The accesses for which NVIDIA's chips have instructions or rules of their own."""

import numpy as np
import pytest
import tiers
from gpu_support import running
from verify.simulator.support import aligned

import terrazzo as tz


@tz.kernel
def product_by_way_of_shared(a, b, out, is_transposed: tz.Const[bool]):
    tz.set_workgroup(128)
    span, buffer = tz.span(0, 64), tz.swizzled_shared((64, 64), tz.float16)
    product = tz.dot(a[span, span], b[span, span]).to(tz.float16)
    buffer[span, span] = product.T if is_transposed else product
    tz.barrier()
    out[span, span] = buffer[span, span]


@pytest.mark.parametrize(
    ("way", "is_transposed", "instructions"),
    [
        ("simulated sm_90", False, None),
        pytest.param("simulated sm_90", True, None, marks=tiers.slow),
        pytest.param("emulated sm_90", False, "stmatrix.sync.aligned.m8n8.x4.shared", marks=tiers.slow),
        pytest.param("emulated sm_120", True, "stmatrix.sync.aligned.m8n8.x4.trans", marks=tiers.slow),
    ],
)
def test_a_product_is_stored_to_shared_memory_by_stmatrix(way, is_transposed, instructions):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 64, 64)).astype(np.float16)
    out = np.zeros_like(a)
    with running(way):
        product_by_way_of_shared[1](a, b, out, is_transposed)
    np.testing.assert_array_equal(out.T if is_transposed else out, a.astype(np.float64) @ b)
    if instructions:
        (kernel,) = product_by_way_of_shared.report(way.split()[1])(a, b, out, is_transposed).kernels
        assert instructions in kernel.binary.assembly


@tz.kernel
def copy_vectors(x, out):
    tz.set_workgroup(32)
    lanes = tz.lanes(16 * tz.thread_id(), 16)
    out.unchecked().aligned()[lanes] = x.unchecked().aligned()[lanes]


def test_an_aligned_view_has_only_wide_accesses_and_its_promise_is_simulated():
    x, out = aligned(np.arange(513).astype(np.uint8)), aligned(np.zeros(512, np.uint8))
    (kernel,) = copy_vectors.report("sm_90")(x, out).kernels
    assert (kernel.binary.assembly.count("ld.global"), kernel.binary.assembly.count("st.global")) == (1, 1)
    with tz.simulate("sm_90"):
        copy_vectors[1](x, out)
        np.testing.assert_array_equal(out, x[:512])
        with pytest.raises(tz.verify.SimulationError, match="misaligned"):
            copy_vectors[1](x[1:], out)
