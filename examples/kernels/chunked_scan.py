"""The recurrence h[t] = gate[t] * h[t - 1] + x[t] of state-space models, scanned a chunk at a time."""

import numpy as np

import terrazzo as tz

Step = tuple[tz.Tile, tz.Tile]  # the map h -> gate * h + x


@tz.function
def compose(earlier: Step, later: Step) -> Step:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@tz.kernel(fast_math=True)
def chunked_scan(gates: tz.Tensor, x: tz.Tensor, out: tz.Tensor, CHUNK: tz.Const[int] = 1024) -> None:
    """Scan one row. Within a chunk the steps compose in parallel; only `state` passes to the next."""
    row, state = tz.program_id(0), 0.0
    for start in range(0, x.shape[1], CHUNK):
        steps = tz.span(start, CHUNK)
        decays, sums = tz.scan(compose, (gates[row, steps].to(tz.float32), x[row, steps].to(tz.float32)), 0)
        states = decays * state + sums
        out[row, steps], state = states, states[-1]


ROWS, STEPS = 3, 2500
rng = np.random.default_rng(0)
gates, x = (
    rng.uniform(0.9, 1, (ROWS, STEPS)).astype(np.float32),
    rng.standard_normal((ROWS, STEPS), np.float32),
)
out = np.empty_like(x)
chunked_scan[ROWS](gates, x, out)

expected = x.astype(np.float64)
for t in range(1, STEPS):
    expected[:, t] += gates[:, t] * expected[:, t - 1]
np.testing.assert_allclose(out, expected, atol=1e-4)
print("the scan matches NumPy")
