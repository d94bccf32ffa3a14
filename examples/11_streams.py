"""Stream experts' weights in with double buffering: one is copied while the one before is multiplied."""

import tempfile
from pathlib import Path

import numpy as np

import terrazzo as tz

EXPERTS, N, K, M, SCHEME = 8, 2048, 2048, 8, "fp8-block128"

rng = np.random.default_rng(0)
experts = [tz.quantize(rng.random((N, K), np.float32) - 0.5, SCHEME) for _ in range(EXPERTS)]
x = rng.standard_normal((M, K), np.float32)

upload, compute = tz.Stream(name="upload"), tz.Stream(name="compute")
parts = experts[0].data, experts[0].scale
slots = [
    tz.QuantizedTensor(*(upload.empty(each.shape, each.dtype) for each in parts), SCHEME) for _ in range(2)
]


def run_experts(waits_for_slot=True):
    used, results = [tz.Event(), tz.Event()], []
    for number, expert in enumerate(experts):
        slot, slot_used = slots[number % 2], used[number % 2]
        if waits_for_slot:
            upload.wait(slot_used)  # the expert before last has been multiplied
        upload.copy(slot.data, expert.data)
        upload.copy(slot.scale, expert.scale)
        compute.wait(upload)
        with compute:
            results.append(tz.ops.linear(x, slot))
        compute.record(slot_used)
    compute.synchronize()
    return results


with tz.check_streams():
    for y, expert in zip(run_experts(), experts, strict=True):
        np.testing.assert_allclose(y, x @ expert.dequantize().T, atol=1e-3)

with tz.profile(Path(tempfile.mkdtemp(prefix="terrazzo-")) / "trace.json"):  # open it in Perfetto
    run_experts()

try:
    with tz.check_streams():
        run_experts(waits_for_slot=False)
except tz.RaceError as error:
    print(f"\nWithout the wait for a slot, {error}")
