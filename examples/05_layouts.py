"""Layouts give a kernel its addresses: here, the weight shuffle that AMD's GEMMs expect."""

import numpy as np

import terrazzo as tz
from terrazzo.layout import Layout, Swizzle, composition, row_major

print(composition(Swizzle(2, 0, 2), row_major(4, 4)).table())


@tz.kernel
def shuffle(weight: tz.Tensor, out: tz.Tensor) -> None:
    rows, columns = weight.shape
    tiles = Layout(((16, rows // 16), (16, columns // 16)), ((16, 16 * columns), (1, 256)))
    block = tz.span(tz.program_id(0) * 16, 16), tz.span(tz.program_id(1) * 16, 16)
    out.with_layout(tiles)[block] = weight[block]


weight = np.random.default_rng(0).integers(-128, 128, (48, 160), np.int8)
out = np.empty(weight.size, np.int8)
shuffle[3, 10](weight, out)

assert np.array_equal(out, weight.reshape(3, 16, 10, 16).swapaxes(1, 2).ravel())
print("the shuffle matches NumPy")
