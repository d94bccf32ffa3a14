"""The simulator takes every atomic to publish and to acquire, so the binary's have to."""

import re

import numpy as np
import pytest

import terrazzo as tz


@tz.kernel
def count(x):
    x[1] = tz.atomic_add(x, 0, tz.thread_id().to(x.dtype))


def test_atomics_are_fenced_in_ptx():
    try:
        assembly = count.report("sm_90")(np.zeros(2, np.int32)).kernels[0].binary.assembly
    except ImportError as error:
        pytest.skip(str(error))
    steps = re.findall(r"fence\.acq_rel\.gpu|atom\S*\.add", assembly)
    assert [step.partition(".")[0] for step in steps] == ["fence", "atom", "fence"]
