"""Objects are linked into the process wherever there is room for them."""

import sys

import pytest
from runtime.processes import run, write_script

FRAGMENTED = """
    import ctypes, mmap

    @tz.kernel
    def look_up(x: tz.Tensor):
        x[tz.lanes(0, 4)] = x[tz.lanes(0, 4)] * -1.5 + 0.25

    def address(mapping):
        return ctypes.addressof(ctypes.c_char.from_buffer(mapping))

    assert counts_once()
    # One free page is left above a reservation of 4 GiB, and all other room is below it.
    reserved, plugs = mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE), []
    for size in (1 << 20, mmap.PAGESIZE):
        while address(plug := mmap.mmap(-1, size, mmap.MAP_PRIVATE)) > address(reserved):
            plugs.append(plug)
    plugs.pop().close()
    x = np.array([1, -2, 3, -4], np.float32)
    look_up[1](x)
    print(*x)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on the order in which Linux hands out addresses")
def test_code_finds_its_constants_in_a_fragmented_address_space(tmp_path):
    assert run(write_script(tmp_path, FRAGMENTED)) == ["-1.25", "3.25", "-4.25", "6.25"]
