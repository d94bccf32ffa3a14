"""A `GpuArray`'s views are NumPy's. The arrays here lie over host memory, which nothing reads."""

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.host.devices import Device
from terrazzo.host.dlpack import Memory, row_major_strides
from terrazzo.runtime.gpus.arrays import GpuArray


def pair(shape):
    array = np.zeros(shape, np.int32)
    memory = Memory(array.ctypes.data, tz.int32, shape, row_major_strides(shape), True, array)
    return array, GpuArray(memory, Device("amd", 0), 0)


def random_view(rng, array):
    kind, shape = rng.integers(4), array.shape
    if kind == 0 and shape:
        axes = rng.integers(-len(shape), len(shape), 2).tolist()
        return lambda x: x.swapaxes(*axes)
    if kind == 1:
        size = int(rng.choice([each for each in (1, 2, 3, 4, 6) if array.size % each == 0]))
        wanted = [(size, -1), (-1, size), (*shape[:1], -1), (*shape[:-1], 1, -1), (size, 1, -1)][
            rng.integers(5)
        ]
        return lambda x: x.reshape(wanted, copy=False)
    if kind == 2:
        dtype = rng.choice(["float32", "uint8", "int16"])
        return lambda x: x.view(str(dtype))
    parts = [None, 0, -1, np.int64(1), slice(None), slice(1, None), slice(None, None, 2), slice(-2, None, -1)]
    index = [parts[at] for at in rng.integers(len(parts), size=rng.integers(4))]
    index.insert(rng.integers(len(index) + 1), ...)
    return lambda x: x[tuple(index)]


def test_random_views_are_numpys():
    rng, refusals = np.random.default_rng(0), 0
    for _ in range(600):
        theirs, ours = pair((4, 6, 8))
        while theirs.size > 2:
            view = random_view(rng, theirs)
            try:
                theirs = view(theirs)
            except (ValueError, IndexError) as error:
                refusals += 1
                with pytest.raises(type(error)):
                    view(ours)
                break
            ours = view(ours)
            assert (ours.shape, ours.ndim, ours.dtype.name) == (theirs.shape, theirs.ndim, theirs.dtype.name)
            if theirs.size:
                assert ours.memory.address == theirs.ctypes.data
                for size, stride, step in zip(theirs.shape, ours.memory.strides, theirs.strides, strict=True):
                    assert size == 1 or stride * theirs.itemsize == step
    assert refusals


@pytest.mark.parametrize("index", [[0, 1], np.array([0]), True, 1.0])
def test_an_index_that_would_copy_is_refused(index):
    with pytest.raises(TypeError, match="an integer, a slice"):
        pair((4, 6))[1][index]
