"""Finds a missing barrier at its line with no GPU, then counts bank conflicts and cures them."""

import numpy as np

import terrazzo as tz

SIZE = 32


@tz.kernel
def transpose(x: tz.Tensor, out: tz.Tensor, barrier: tz.Const[bool], padding: tz.Const[int]) -> None:
    tz.set_workgroup(SIZE * SIZE)
    row, column = divmod(tz.thread_id(), SIZE)
    staged = tz.shared((SIZE, SIZE + padding), x.dtype)
    staged[row, column] = x[row, column]
    if barrier:
        tz.barrier()
    out[row, column] = staged[column, row]


x = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
out = np.empty_like(x)

try:
    with tz.simulate("gfx950"):
        transpose[1](x, out, barrier=False, padding=0)
except tz.verify.SimulationError as error:
    print(error)
else:
    raise AssertionError("the race went unseen")

for padding in (0, 1):
    with tz.simulate("gfx950") as run:
        transpose[1](x, out, barrier=True, padding=padding)
    np.testing.assert_array_equal(out, x.T)
    print(f"with the barrier, and padding {padding}:", *run.bank_conflicts or ["no bank conflicts"])
