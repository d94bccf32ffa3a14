"""Terrazzo as a TensorFlow device: a Keras MLP trains on it, and FP8 weights multiply there."""

import numpy as np
import tensorflow as tf

import terrazzo as tz
from terrazzo.integrations import tensorflow as tz_tf

tz_tf.load()  # before TensorFlow's first op
tf.keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
points = rng.standard_normal((512, 8), np.float32)
labels = (points[:, 0] * points[:, 1] > 0).astype(np.int32)

with tf.device("/TERRAZZO:0"):
    model = tf.keras.Sequential([tf.keras.layers.Dense(32, "relu"), tf.keras.layers.Dense(2, "softmax")])
    optimizer = tf.keras.optimizers.Adam(0.02)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False)
    accuracy = model.fit(points, labels, batch_size=128, epochs=12, verbose=0).history["accuracy"][-1]
print(f"the MLP classifies {accuracy:.0%} of the points")
assert accuracy > 0.9

w = tz.quantize(rng.standard_normal((256, 8), np.float32), "fp8-block128")
y = tz_tf.linear(points, tz_tf.upload(w))
print(f"FP8 linear ran on {y.device}")
np.testing.assert_allclose(y, points @ w.dequantize().T, atol=1e-5)
