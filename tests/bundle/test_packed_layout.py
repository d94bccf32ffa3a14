"""A rollback mixes the kernels of two builds, so packed weights lie alike while `manifest.PACKING` stays."""

import hashlib

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.bundle.store import manifest
from terrazzo.formats import SCHEMES

# Release 0.1.0's name for the layout, and digests of the bytes that it packed.
PACKING = "9cdc0a287a9fc47053402d5d4ffb9b722bb5950a35dad950a1e5113eef20d0ce"
DIGESTS = {"neon": "1fb2ed1f54dcc9fd", "gfx950": "42437c5c290fe4ca"}
ADDED_SINCE = {"int4-group32"}


@pytest.mark.parametrize("target", DIGESTS)
def test_packed_weights_lie_as_the_manifest_names(target):
    values = np.random.RandomState(0).standard_normal((16, 256)).astype(np.float32)
    weights = [tz.quantize(values, scheme) for scheme in sorted(SCHEMES.keys() - ADDED_SINCE)]
    with tz.simulate(target):
        packed = [each.packed() for each in weights]
    parts = [part for each in packed for part in (each._codes, each._scales, each._extra) if part]
    digest = hashlib.sha256(b"".join(part.tensor.tobytes() for part in parts)).hexdigest()[:16]
    assert (manifest.PACKING, digest) == (PACKING, DIGESTS[target]), (
        "If an existing scheme's layout changed, give manifest.PACKING a new value. Then update this test."
    )
