"""Small PTX kernels, written by hand, and ways to run them."""

from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.verify.emulation.launches import aligned_zeros

_KERNEL = """.version 8.8
.target {target}
.address_size 64
{outside}
.visible .entry kernel({parameters})
{{
.reg .pred %p<20>; .reg .b8 %b<20>; .reg .b16 %h<20>; .reg .b32 %r<40>, %t, %c; .reg .b64 %d<20>, %x<8>, %at;
.shared .align 16 .b8 tile[4096];
mov.u32 %t, %tid.x; mov.u32 %c, %ctaid.x; {loads}
{body}
}}
"""
_REGISTERS = {1: "%b", 2: "%h", 4: "%r", 8: "%d"}


def installed(package, path):
    """A file of one of NVIDIA's wheels."""
    try:
        return Path(metadata.distribution(package).locate_file(f"nvidia/cu13/{path}"))
    except metadata.PackageNotFoundError:
        pytest.skip(f"{package} is not installed")


def aligned(array):
    copy = aligned_zeros(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def kernel(body, pointers=0, target="sm_90a", outside=""):
    """The body finds its thread in %t, its CTA in %c, its pointers from %x0 on, and 4 KiB at `tile`."""
    parameters = ", ".join(f".param .u64 x{at}" for at in range(pointers))
    loads = " ".join(f"ld.param.u64 %x{at}, [x{at}];" for at in range(pointers))
    return _KERNEL.format(
        target=target, outside=outside, parameters=parameters, loads=loads, body=body
    ).encode()


def run(body, *arrays, threads=32, grid=1, target="sm_90a", outside="", **options):
    return tz.verify.run_ptx(
        kernel(body, len(arrays), target, outside), None, grid, threads, arrays, **options
    )


def fault(body, *arrays, **options):
    with pytest.raises(tz.verify.EmulationError) as raised:
        run(body, *arrays, **options)
    return raised.value


def compute(body, dtype, *operands, target="sm_120a"):
    """Runs a thread for each element. Operand n is in the register n of its width, and the result in 0."""
    out, count = np.zeros(len(operands[0]), dtype), len(operands[0])

    def move(at, array):
        size = array.itemsize
        register, place = f"{_REGISTERS[size]}{at}", f"mad.wide.u32 %at, %r39, {size}, %x{at};"
        return f"{place} " + (
            f"ld.b{8 * size} {register}, [%at];" if at else f"st.b{8 * size} [%at], {register};"
        )

    loads = [move(at, each) for at, each in enumerate(operands, 1)]
    text = "\n".join(["mad.lo.u32 %r39, %c, 32, %t;", *loads, body, move(0, out)])
    assert count % 32 == 0
    run(text, out, *operands, grid=count // 32, target=target)
    return out
