"""`tz.emulate`. The operators' own tests run them under it too."""

import numpy as np
import pytest
from amd_assembly import CHIPS

import terrazzo as tz


@tz.kernel
def reverse(x: tz.Tensor, out: tz.Tensor, last: int, waits: tz.Const[bool]) -> None:
    tz.set_workgroup(128)
    staged, thread = tz.shared(128, tz.float32), tz.thread_id()
    staged[thread] = x[thread]
    if waits:
        tz.barrier()
    out.unchecked()[last - thread] = staged[127 - thread] * 2


@pytest.fixture
def tensors():
    return np.arange(128, dtype=np.float32), np.zeros(128, np.float32)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_kernel_runs_as_its_binary(chip, tensors):
    x, out = tensors
    with tz.emulate(chip) as emulator:
        reverse[1](x, out, 127, True)
    np.testing.assert_array_equal(out, 2 * x)
    assert emulator.launches == 1 and emulator.instructions > 20


def test_faults_reach_the_caller(tensors):
    x, out = tensors
    with tz.emulate("gfx950"):
        with pytest.raises(tz.verify.EmulationError, match="LDS race"):
            reverse[1](x, out, 127, False)
        with pytest.raises(tz.verify.EmulationError, match="offset -4 in out"):
            reverse[1](x, out, 126, True)
        with pytest.raises(IndexError, match="outside axis 0"):
            reverse[1](x[:100], out, 127, True)
    with tz.emulate("gfx950", races=False):
        reverse[1](x, out, 127, False)
    assert np.isnan(out).any()


@pytest.mark.parametrize("target", ["sm_30", "avx2", None])
def test_only_known_gpus_are_emulated(target):
    with pytest.raises(ValueError, match="it should be one of gfx942"):
        tz.emulate(target)
