"""Vector add: one kernel, run on the CPU and simulated for each GPU."""

import numpy as np

import terrazzo as tz

BLOCK = 1024


@tz.kernel
def add(x: tz.Tensor, y: tz.Tensor, out: tz.Tensor) -> None:
    offsets = tz.span(tz.program_id(0) * BLOCK, BLOCK)
    out[offsets] = x[offsets] + y[offsets]


x, y = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
out = np.empty_like(x)
add[tz.cdiv(len(x), BLOCK)](x, y, out)
assert np.array_equal(out, x + y)

for chip in ("gfx942", "gfx950", "gfx1201", "gfx1250", "sm_90"):
    out = np.empty_like(x)
    with tz.simulate(chip):
        add[tz.cdiv(len(x), BLOCK)](x, y, out)
    assert np.array_equal(out, x + y)
    print(f"{chip}: the sum matches NumPy")
