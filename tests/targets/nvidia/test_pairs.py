import ml_dtypes
import numpy as np
import pytest
from gpu_support import running

import terrazzo as tz
from terrazzo.targets.nvidia.pairs import PAIR_ATOMS

BF16 = ml_dtypes.bfloat16
INT4_TO_BF16, INT4_TO_F16, E2M1_TO_BF16, PRODUCT = PAIR_ATOMS


@tz.kernel
def decode(pairs: tz.Tensor, scale: tz.Tensor, out: tz.Tensor) -> None:
    codes, whole = pairs[tz.span(0, 256)], tz.span(0, 512)
    out[0, whole], out[1, whole] = INT4_TO_BF16(codes), INT4_TO_F16(codes)
    out[2, whole] = PRODUCT(E2M1_TO_BF16(codes), scale[whole])
    out[3, tz.span(0, 256)] = codes.to(tz.bfloat16)


@pytest.mark.parametrize("way", ["simulated sm_90", "emulated sm_90", "emulated sm_80"])
def test_every_byte_decodes_exactly(way):
    pairs, out = np.arange(256, dtype=np.uint8), np.zeros((4, 512), np.float32)
    scale = np.exp2(np.random.default_rng(0).integers(-120, 120, 512)).astype(BF16)
    with running(way):
        decode[1](pairs, scale, out)
    nibbles = np.stack([pairs & 15, pairs >> 4], 1).ravel()
    integers = nibbles - 16.0 * (nibbles >= 8)
    floats = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scale.astype(np.float64)
    # The last row shows that a plain conversion of bytes takes none of these atoms.
    np.testing.assert_array_equal(out, [integers, integers, floats, np.pad(pairs, (0, 256))])
