"""Small kernels, and ways to build them for a GPU. A test is skipped where the chip's tools are absent."""

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.targets.gpu import binary
from terrazzo.targets.registry import CHIPS

AMD_CHIPS = [name for name, chip in CHIPS.items() if chip.backend.name == "rocm"]
# The chips whose machine code is built here, not by a driver.
ASSEMBLED_CHIPS = [name for name, chip in CHIPS.items() if "asm" in chip.backend.stages]
FLOATS, BYTES = np.zeros((1, 1), np.float32), np.zeros((1, 1), np.uint8)


def with_tools(chip):
    try:
        CHIPS[chip].backend.toolchain()
    except ImportError as error:
        pytest.skip(str(error))
    return CHIPS[chip]


def lowered(kernel, chip, *arguments):
    return kernel.report(chip)(*arguments).kernels[0].function


def built(kernel, chip, *arguments, symbol=None):
    return binary.build(lowered(kernel, chip, *arguments), with_tools(chip), symbol)


@tz.kernel
def reverse(x, size: tz.Const[int] = 1024):
    staged, thread = tz.shared(size, tz.float32), tz.thread_id()
    staged[thread] = x[0, thread]
    tz.barrier()
    x[0, thread] = staged[255 - thread]


@tz.kernel
def hoard(x, count: tz.Const[int], threads: tz.Const[int], shared_words: tz.Const[int] = 0):
    """Keeps `count` registers alive round a loop."""
    tz.set_workgroup(threads)
    row = x.unchecked()[tz.thread_id()]
    held = [row[tz.lanes(start, 16)] for start in list(range(0, count, 16))]
    for _ in range(x.shape[0]):
        held = [each * each for each in held]
    if shared_words:
        staged = tz.shared(shared_words, tz.float32)
        staged[tz.thread_id()] = row[0]
        tz.barrier()
        row[count] = staged[x.shape[1]]
    for number, each in enumerate(held):
        row[tz.lanes(16 * number, 16)] = each


@tz.kernel
def one_product(a, b, c, scales, name: tz.Const[str]):
    atom, lane = tz.target().atom(name), tz.thread_id()
    operands = [
        tensor.unchecked()[lane, tz.lanes(0, count * dtype.itemsize)].bitcast(dtype)
        for tensor, (dtype, count) in zip((a, b, c, scales, scales), atom.operands, strict=False)
    ]
    result = atom(*operands).bitcast(tz.uint8)
    c.unchecked()[lane, tz.lanes(0, len(result))] = result
