"""Launches AITER's hand-written kernels, from the checkout that TERRAZZO_AITER names (commit e4048607a5)."""

import os
import struct
from pathlib import Path

import amd_assembly  # noqa: F401  (skips without the gpu extra)
import ml_dtypes
import numpy as np
import pytest

import terrazzo as tz

BF16 = ml_dtypes.bfloat16


def checkout():
    folder = Path(os.environ.get("TERRAZZO_AITER", ""))
    if not (folder / "hsa").is_dir():
        pytest.skip("set TERRAZZO_AITER to a checkout of AITER")
    return folder


def fp8_of(chip):
    return ml_dtypes.float8_e4m3fnuz if chip == "gfx942" else ml_dtypes.float8_e4m3fn


def kernarg(fields, slot=16):
    """Packs arrays and None as pointers, ints and floats in 32 bits, and bytes as they are.

    Each field is padded to a multiple of `slot` bytes. Most of AITER's launchers give each 16.
    """

    def encoded(field):
        if field is None or isinstance(field, np.ndarray):
            return struct.pack("<Q", 0 if field is None else field.ctypes.data)
        if isinstance(field, bytes):
            return field
        return struct.pack("<f", field) if isinstance(field, float) else struct.pack("<I", field % 2**32)

    return b"".join(data + bytes(-len(data) % slot) for data in map(encoded, fields))


def launch(binary, grid, block, fields, slot=16, reached=(), **options):
    """Runs the one kernel of hsa/`binary` on the packed `fields`, past its faults, and returns the `Run`.

    `reached` are the tensors that only tables of pointers lead to.
    """
    buffers = {f"field {at}": field for at, field in enumerate(fields) if isinstance(field, np.ndarray)}
    buffers |= {f"reached {at}": tensor for at, tensor in enumerate(reached)}
    path, options = checkout() / "hsa" / binary, {"on_fault": "collect", **options}
    return tz.verify.run_code_object(path, None, grid, block, kernarg(fields, slot), 0, buffers, **options)


def run(plan):
    """Runs a launch of `terrazzo.bench.estimates.launchers`, past its faults."""
    return tz.verify.run_code_object(*plan[:5], buffers=plan.buffers, on_fault="collect")


def worst_row(got, expected):
    """The largest relative L2 error along the last axis. NaN if any value is."""
    errors = np.linalg.norm(got.astype(np.float64) - expected, axis=-1)
    return np.max(errors / np.linalg.norm(expected, axis=-1))


def attention(q, k, v, scale, visible=True):
    """One head's output and log-sum-exp in float64, for [queries, d], [keys, d] and [keys, dv]."""
    scores = np.where(visible, q.astype(np.float64) @ k.astype(np.float64).T * scale, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - lse[:, None]) @ v.astype(np.float64), lse


def causal(queries, keys):
    """Which keys each query sees, when the last query is at the last key."""
    return np.arange(keys) <= np.arange(keys - queries, keys)[:, None]


def quantized(values, dtype, axis=None, to_integer=np.rint):
    """Codes of an 8-bit `dtype`, and the float32 scales that bring each maximum along `axis` to its top."""
    top = 127 if dtype == np.int8 else float(ml_dtypes.finfo(dtype).max)
    scale = (np.abs(values).max(axis, keepdims=True) / top).astype(np.float32)
    return (to_integer(values / scale) if dtype == np.int8 else values / scale).astype(dtype), scale


def shuffled(weight):
    """AITER's layout of weights: runs of 16 bytes, from each of 16 rows in turn."""
    runs = weight.view(np.uint8).reshape(-1, 16, weight.shape[-1] * weight.itemsize // 16, 16)
    return np.ascontiguousarray(runs.swapaxes(1, 2))


def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def v4_rows(rng, *shape):
    """448 FP8 codes, then each 64's scale twice; the 64 rotary values apart; and what the two stand for."""
    codes = (16 * rng.standard_normal((*shape, 448))).astype(fp8_of("gfx950"))
    scales, rope = (
        rng.integers(121, 125, (*shape, 7), np.uint8),
        rng.standard_normal((*shape, 64)).astype(BF16),
    )
    packed = np.concatenate(
        [codes.view(np.uint8), scales.repeat(2, -1), np.zeros((*shape, 50), np.uint8)], -1
    )
    nope = codes.astype(np.float64) * np.exp2(scales - 127.0).repeat(64, -1)
    return packed, rope, np.concatenate([nope, rope.astype(np.float64)], -1)


def grouped_attention(q, k, v, scale, is_causal=False, sinks=None):
    """`attention` for [tokens, heads, d], where heads share keys in groups and each may have a sink logit."""
    visible, group = causal(len(q), len(k)) if is_causal else True, q.shape[1] // k.shape[1]
    heads = [
        attention(q[:, at], k[:, at // group], v[:, at // group], scale, visible) for at in range(q.shape[1])
    ]
    out, lse = (np.stack(each, 1) for each in zip(*heads, strict=True))
    total = lse if sinks is None else np.logaddexp(lse, sinks)
    return out * np.exp(lse - total)[..., None], total


def strides_of(tensor, order):
    """The strides in bytes of a [batch, sequence, head, dimension] tensor, by those words' initials."""
    return [tensor.strides["bsh".index(axis)] for axis in order]


def fp8_attention_inputs(rng, has_whole_scores, q_shape, *kv_shapes):
    """FP8 queries, keys and values, a softmax scale, and the error to allow a kernel that rounds P to FP8.

    With whole scores and a scale of ln 2, each probability is a power of two, so that rounding loses nothing.
    """
    if has_whole_scores:
        q = rng.choice([-1, 1], q_shape) * (rng.random(q_shape) < 2 / q_shape[-1])
        tensors, scale, tolerance = [q, *(rng.integers(-2, 3, shape) for shape in kv_shapes)], np.log(2), 1e-2
    else:
        tensors = [rng.standard_normal(shape) for shape in (q_shape, *kv_shapes)]
        scale, tolerance = q_shape[-1] ** -0.5, 5e-2
    return [each.astype(ml_dtypes.float8_e4m3fn) for each in tensors], float(scale), tolerance


def attention_inputs(rng, chip, is_fp8, *shapes):
    """Queries, then keys and values, as bf16 or as FP8 with whole scores; their scales; and softmax's."""
    if not is_fp8:
        tensors = [rng.standard_normal(shape).astype(BF16) for shape in shapes]
        return tensors, [None] * len(shapes), shapes[0][-1] ** -0.5
    tensors, softmax_scale, _ = fp8_attention_inputs(rng, True, *shapes)
    scales = [np.array([2.0**-at], np.float32) for at in range(1, len(shapes) + 1)]
    codes = [(each / scale).astype(fp8_of(chip)) for each, scale in zip(tensors, scales, strict=True)]
    return codes, scales, softmax_scale
