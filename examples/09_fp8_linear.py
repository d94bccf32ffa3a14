"""Quantise a DeepSeek-sized layer to block-scaled FP8, multiply, and compare with NumPy."""

import time

import numpy as np

import terrazzo as tz

N, K = 7168, 2048
# A model has many layers, so no layer's weights are still in cache when its turn comes again.
LAYERS = 6


def milliseconds(multiply, x, layers):
    times = []
    for w in layers * (5 if len(x) < 100 else 1):
        start = time.perf_counter()
        multiply(x, w)
        times.append(time.perf_counter() - start)
    time.sleep(0.2)  # lets this library's threads go idle before the other's turn
    return 1000 * np.median(times)


rng = np.random.default_rng(0)
weight = rng.standard_normal((N, K), np.float32) / 50
quantized = tz.quantize(weight, "fp8-block128")
restored = quantized.dequantize().astype(np.float64)
print(f"{N} x {K} weights: {weight.nbytes / 1e6:.1f} MB in f32, {quantized.nbytes / 1e6:.1f} in FP8")
print(f"Quantisation changes them by {np.linalg.norm(restored - weight) / np.linalg.norm(weight):.1%}")
print(
    f"\nOn {tz.get_num_threads()} threads; the error is the worst row's, against float64 on the FP8 weights"
)
print("tokens  precision  Terrazzo ms  NumPy f32 ms  speed-up    error")

fp8_layers = [quantized.packed() for _ in range(LAYERS)]
float_layers = [weight.copy() for _ in range(LAYERS)]
for tokens, precision in ((1, "exact"), (4, "exact"), (16, "exact"), (512, "exact"), (512, "fast")):
    x = rng.standard_normal((tokens, K), np.float32)
    y = tz.ops.linear(x, fp8_layers[0], precision=precision)
    ours = milliseconds(
        lambda x, w, precision=precision: tz.ops.linear(x, w, precision=precision), x, fp8_layers
    )
    theirs = milliseconds(lambda x, w: x @ w.T, x, float_layers)
    expected = x @ restored.T
    error = np.max(np.linalg.norm(y - expected, axis=1) / np.linalg.norm(expected, axis=1))
    print(f"{tokens:6}  {precision:9}  {ours:11.2f}  {theirs:12.2f}  {theirs / ours:7.1f}x  {error:7.1e}")
    time.sleep(0.2)
    assert error < (1e-5 if precision == "exact" else 2e-3)
