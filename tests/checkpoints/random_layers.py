"""Random Linear layers in the formats of other quantisers, each beside its values. No Terrazzo code."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from ml_dtypes import float8_e4m3fn

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def spread(scale, shape, block):
    down, across = (np.arange(size) // (step or size) for size, step in zip(shape, block, strict=True))
    return scale.astype(np.float32)[down][:, across]


def grid(shape, block):
    return [-(-size // (step or size)) for size, step in zip(shape, block, strict=True)]


def fp8(rng, shape, block, stored_as=lambda scale: scale):
    codes = (50 * rng.normal(size=shape)).astype(float8_e4m3fn)
    scale = rng.uniform(5e-4, 2e-3, grid(shape, block)).astype(np.float32)
    tensors = {"weight": codes, "weight_scale": stored_as(scale), "input_scale": np.array(0.3, np.float32)}
    return tensors, codes.astype(np.float32) * spread(scale, shape, block)


def mx(rng, shape, bits):
    exponents = rng.integers(119, 123, grid(shape, (1, 32)), np.uint8)
    codes, values = fp4(rng, shape)
    if bits == 8:
        values = (codes := (3 * rng.normal(size=shape)).astype(float8_e4m3fn)).astype(np.float32)
    scale = np.exp2(exponents - np.float32(127))
    return {"weight": codes, "weight_scale": exponents}, values * spread(scale, shape, (1, 32))


def fp4(rng, shape):
    codes = rng.integers(0, 16, shape, np.uint8)
    return codes[:, 0::2] + 16 * codes[:, 1::2], E2M1[codes]


def nvfp4(rng, shape):
    (codes, values), whole = fp4(rng, shape), np.array(rng.uniform(5e-5, 2e-4), np.float32)
    scale = rng.uniform(50, 448, grid(shape, (1, 16))).astype(float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale": scale, "weight_scale_2": whole}
    return tensors, values * spread(scale, shape, (1, 16)) * whole


def mixed(rng, shape):
    return (nvfp4 if shape[0] == shape[1] else FP8_TENSOR)(rng, shape)


def words(fields, bits, order=None):
    """Pack along the last axis. Field i of a word is the element `order[i]` of its run."""
    runs = fields.reshape(len(fields), -1, 32 // bits).astype(np.uint32) % 2**bits
    return sum(runs[..., at] << bits * i for i, at in enumerate(order or range(32 // bits))).view(np.int32)


def integers(rng, shape, bits, width, is_symmetric, is_reordered):
    """Unsigned codes, their zero points and scales, each column's group, and the values."""
    groups = np.arange(shape[1], dtype=np.int32) // (width or shape[1])
    if is_reordered:  # as in real checkpoints, layers with the same input have the same order
        groups = np.random.default_rng(shape[1]).permutation(groups)
    codes, size = rng.integers(0, 2**bits, shape), grid(shape, (1, width))
    zeros = 2 ** (bits - 1) + rng.integers(1 - 2 ** (bits - 1), 2 ** (bits - 1), size) * (not is_symmetric)
    scale = (rng.uniform(0.1, 0.3, size) / 2**bits).astype(np.float16)
    return codes, zeros, scale, groups, np.float32(codes - zeros[:, groups]) * scale[:, groups]


def gptq(rng, shape, bits=4, width=32, is_symmetric=True, is_reordered=False, version=1):
    codes, zeros, scale, groups, values = integers(rng, shape, bits, width, is_symmetric, is_reordered)
    qzeros = words(zeros.T - (version == 1), bits)
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scale.T, "g_idx": groups}, values


def awq(rng, shape, width=32):
    codes, zeros, scale, _, values = integers(rng, shape, 4, width, False, False)
    qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, values


def compressed(rng, shape, is_reordered=True):
    codes, _, scale, groups, values = integers(rng, shape, 4, 32, True, is_reordered)
    tensors = {"weight_packed": words(codes, 4), "weight_scale": scale, "weight_shape": np.array(shape)}
    return tensors | {"weight_g_idx": groups} if is_reordered else tensors, values


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | settings


def quark(dtype, qscheme, **weight):
    weight |= {"dtype": dtype, "qscheme": qscheme, "is_dynamic": False}
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "bias": None, "output_tensors": None},
        "layer_quant_config": {},
        "algo_config": None,
        "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
    }


class Format(NamedTuple):
    settings: dict
    layer: Callable


FP8_TENSOR = partial(fp8, block=(None, None), stored_as=np.squeeze)
FP8_ROW = partial(fp8, block=(1, None), stored_as=np.ravel)
MX = {"ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
}
LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
FORMATS = {
    "modelopt-fp8": Format(modelopt("FP8"), FP8_TENSOR),
    "modelopt-channel": Format(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), FP8_ROW),
    "modelopt-block": Format(
        modelopt("fp8_pb_wo"), partial(fp8, block=(128, 128), stored_as=lambda scale: scale[:, None, :, None])
    ),
    "modelopt-mxfp8": Format(modelopt("MXFP8", group_size=32), partial(mx, bits=8)),
    "modelopt-nvfp4": Format(modelopt("NVFP4", group_size=16), nvfp4),
    "modelopt-mixed": Format(modelopt("MIXED_PRECISION", quantized_layers=LAYERS), mixed),
    "quark-fp8": Format(quark("fp8_e4m3", "per_tensor"), FP8_TENSOR),
    "quark-channel": Format(quark("fp8_e4m3", "per_channel", ch_axis=0), FP8_ROW),
    "quark-block": Format(
        quark("fp8_e4m3", "per_block", block_size=[64, 128]), partial(fp8, block=(64, 128))
    ),
    "quark-mxfp8": Format(quark("fp8_e4m3", "per_group", **MX), partial(mx, bits=8)),
    "quark-mxfp4": Format(quark("fp4", "per_group", **MX), partial(mx, bits=4)),
    "fbgemm": Format({"quant_method": "fbgemm_fp8"}, partial(fp8, block=(1, None))),
    "awq": Format(AWQ, awq),
    "awq-channel": Format(AWQ | {"group_size": -1}, partial(awq, width=None)),
    "gptq": Format(GPTQ, gptq),
    "gptq-asymmetric": Format(GPTQ | {"sym": False}, partial(gptq, is_symmetric=False)),
    "gptq-v2": Format(
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, partial(gptq, is_symmetric=False, version=2)
    ),
    "gptq-channel": Format(GPTQ | {"group_size": -1, "desc_act": True}, partial(gptq, width=None)),
    "gptq-8": Format(GPTQ | {"bits": 8}, partial(gptq, bits=8)),
    "gptq-8-asymmetric": Format(
        GPTQ | {"bits": 8, "sym": False, "group_size": -1},
        partial(gptq, bits=8, width=None, is_symmetric=False),
    ),
    "gptq-reordered": Format(
        GPTQ | {"sym": False, "desc_act": True}, partial(gptq, is_symmetric=False, is_reordered=True)
    ),
    "gptq-8-reordered": Format(
        GPTQ | {"bits": 8, "desc_act": True}, partial(gptq, bits=8, is_reordered=True)
    ),
    "compressed-reordered": Format(COMPRESSED, compressed),
}
