"""The matrix-bound operators' kernels, at the sizes that choose each tile, under Intel's offline compiler."""

import ml_dtypes
import numpy as np
import pytest
import tiers
from targets.intel import tools

import terrazzo as tz
from terrazzo.runtime.devices import HostDevice, use_device
from terrazzo.targets.intel.xpu import XPU

pytestmark = [tiers.slow, tools.needed]
SIZES = 16, 256, 1024  # of M, one for each tile


class Collector(HostDevice):
    """Runs nothing, and keeps the modules that multiply."""

    def __init__(self):
        super().__init__(XPU)
        self.modules = {}

    def run(self, launch):
        if b"matrix_mad" in (code := launch.kernel.binary.code):
            self.modules[code] = None


def compiled(*calls):
    with use_device(Collector()) as device:
        for function, *arguments in calls:
            function(*arguments)
    assert device.modules
    return [tools.machine_code(each) for each in device.modules]


def operand(kind, *shape):
    values = np.ones(shape, ml_dtypes.bfloat16)
    return values if kind == "bf16" else tz.quantize(values, kind)


@pytest.mark.parametrize(
    ("x", "w", "most_per_dpas"),
    [
        ("bf16", "bf16", 25),
        ("bf16", "fp8-block128", 40),
        ("fp8-group128", "fp8-block128", 85),
        ("int8-row", "int8-row", 30),
        ("bf16", "int4-group128", 60),
        ("bf16", "mxfp4", 80),
    ],
)
def test_linear(x, w, most_per_dpas):
    weights = operand(w, 256, 256)
    codes = compiled(*[(tz.ops.linear, operand(x, M, 256), weights) for M in SIZES])
    assert not any(each.spills for each in codes) and codes[-1].per_dpas() < most_per_dpas


@pytest.mark.parametrize("w", ["bf16", "fp8-block128"])
def test_moe(w):
    weights = operand(w, 2, 512, 256), operand(w, 2, 256, 256)
    routing = [(np.ones((M, 1), np.float32), np.zeros((M, 1), np.int32)) for M in (4, 512)]
    calls = [(tz.ops.moe, operand("bf16", len(each[0]), 256), *weights, *each) for each in routing]
    assert not any(each.spills for each in compiled(*calls))


@pytest.mark.parametrize("width", [64, 128])
def test_attention(width):
    keys = operand("bf16", 1, 512, 2, width)
    calls = [(tz.ops.attention, operand("bf16", 1, tokens, 8, width), keys, keys) for tokens in (1, 512)]
    assert not any(each.spills for each in compiled(*calls))


def test_sparse_mla():
    q, kv, indices = operand("bf16", 2, 16, 576), operand("bf16", 64, 576), np.zeros((2, 64), np.int32)
    assert not any(each.spills for each in compiled((tz.ops.sparse_mla, q, kv, indices)))
