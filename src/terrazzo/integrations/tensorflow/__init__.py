"""Terrazzo as a TensorFlow device, `/TERRAZZO:0`. Nothing happens until `load()` is called."""

from terrazzo.integrations.tensorflow.fp8 import Weight, linear, upload
from terrazzo.integrations.tensorflow.plugin import load

__all__ = ["Weight", "linear", "load", "upload"]
