"""The instructions of atomics: as strong as the simulator takes them to be, and no stronger."""

import re

import numpy as np
import pytest
from gpu_support import AMD_CHIPS

import terrazzo as tz


def assembly_of(kernel, chip, *arguments):
    try:
        general = kernel.report(chip)(*arguments).kernels[0]
        assembly = (general.specialized or general).binary.assembly
    except ImportError as error:
        pytest.skip(str(error))
    return re.sub(r"(?m)^\s*[.;].*", "", assembly)  # without directives


@tz.kernel
def count(x):
    x = x.unchecked()
    x[1] = tz.atomic_add(x, 0, tz.thread_id().to(x.dtype))
    tz.atomic_min(x, 2, 1, order="release", scope="system")
    tz.atomic_exchange(x, tz.span(0, 256), 1, order="release", scope="workgroup")


def test_atomics_keep_their_order_and_scope_in_ptx():
    steps = re.findall(r"(?:fence|atom)\.[\w.]+", assembly_of(count, "sm_90", np.zeros(4, np.int32)))
    assert steps == [
        "atom.acq_rel.gpu.global.add.u32",
        "atom.release.sys.global.min.s32",
        "fence.acq_rel.cta",
        "atom.relaxed.cta.global.exch.b32",
    ]


@tz.kernel
def accumulate(x, floats, halves):
    at = tz.span(0, 512)
    tile = x[at]
    tz.atomic_add(floats, at, tile, order="relaxed")
    tz.atomic_add(halves, at, tile, order="relaxed")


@pytest.mark.parametrize("chip", [*AMD_CHIPS, "sm_90"])
def test_relaxed_sums_are_single_instructions(chip):
    x = np.empty(512, np.float32)
    pairs = not chip.startswith("gfx11")  # which has no instruction for them
    assembly = assembly_of(accumulate, chip, x, x, np.empty(512, np.float16) if pairs else x)
    assert len(re.findall(r"atomic_add_f32|atom\.relaxed\S*add\.f32", assembly)) == (2 if pairs else 4)
    assert len(re.findall(r"atomic_pk_add_f16|add\.noftz\.f16x2", assembly)) == pairs
    assert not re.search(
        r"cmpswap|\.cas\.|barrier|bar\.sync|fence|_inv|_wb|ATOMIC_RETURN|atomic.* sc0", assembly
    )
    assert all("SCOPE_DEV" in line for line in re.findall(".*_atomic_.*", assembly)) or not chip.startswith(
        "gfx12"
    )
