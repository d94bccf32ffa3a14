from contextlib import contextmanager

import numpy as np
import pytest
import torch

import terrazzo as tz

TINY = np.full(4096, 2.0**-140, np.float32)
TINY_BITS = 1 << 9


def is_flushing():
    return not (TINY * np.float32(2)).view(np.uint32).any()


@contextmanager
def flush_to_zero():
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot set flush-to-zero on this CPU")
    try:
        assert is_flushing()
        yield
        assert is_flushing()
    finally:
        torch.set_flush_denormal(False)


@tz.kernel
def double(x: tz.Tensor, out: tz.Tensor):
    out[tz.program_id(0)] = x[tz.program_id(0)] * 2


@pytest.fixture(autouse=True)
def threads_started():
    """A thread that began under flush-to-zero would keep it for later tests."""
    double[len(TINY)](TINY, np.zeros_like(TINY))


def test_kernels_keep_subnormals_and_the_caller_keeps_its_mode():
    out = np.zeros_like(TINY)
    with flush_to_zero():
        double[len(out)](TINY, out)
        with pytest.raises(IndexError):
            double[2](TINY[:1], out)
    assert (out.view(np.uint32) == 2 * TINY_BITS).all()


def test_programs_keep_subnormals_in_constants_that_are_compiled_under_flush_to_zero():
    @tz.program
    def add_tiny(x: tz.Tensor, out: tz.Tensor):
        out[0] = x[0] + 2.0**-140

    out = np.zeros(1, np.float32)
    with flush_to_zero():
        add_tiny(TINY, out)
    assert out.view(np.uint32)[0] == 2 * TINY_BITS
