"""Random loads, stores and barriers, whose races are also found by comparing every two accesses."""

from typing import NamedTuple

import numpy as np
import pytest
from tiers import slow
from verify.nvidia.support import aligned, fault, run

THREADS = np.arange(64)
_TYPES = {1: "b8", 2: "b16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


class Access(NamedTuple):
    text: str
    writes: bool
    touched: np.ndarray  # By thread and byte.


def random_access(rng, space, stores):
    """Neighbouring threads may share an element or a granule, and both warps may touch the same bytes."""
    size, writes = int(rng.choice(list(_TYPES))), stores < 4 and rng.random() < 0.4
    shift, mask, flip = rng.choice([0, 0, 0, 1, 2, 5]), rng.choice([63, 63, 31, 7]), rng.choice([0, 0, 1, 32])
    stride, sitting_out = rng.choice([size, 16]), rng.choice([0, 0, 1, 32, 60, 63])
    offset = rng.integers(stride // size) * size
    starts = ((THREADS >> shift & mask ^ flip) * stride + offset)[:, None]
    touched = (np.arange(1024) >= starts) & (np.arange(1024) < starts + size)
    value = "%r1" if size <= 4 else f"{{{', '.join(f'%r{at + 1}' for at in range(size // 4))}}}"
    text = f"""shr.u32 %r0, %t, {shift}; and.b32 %r0, %r0, {mask}; xor.b32 %r0, %r0, {flip};
    mad.wide.u32 %at, %r0, {stride}, %d0; and.b32 %r0, %t, {sitting_out}; setp.eq.u32 %p0, %r0, 0;"""
    if writes:  # No two stores have a byte in common, since those would not race.
        text += "".join(f"mad.lo.u32 %r{at}, %t, 0x01010101, {stores * 0x40404040};" for at in range(1, 5))
        text += f"@%p0 st.{space}.{_TYPES[size]} [%at+{offset}], {value};"
    else:
        text += f"@%p0 ld.{space}.{_TYPES[size]} {value}, [%at+{offset}];"
    return Access(text, writes, touched & (THREADS & sitting_out == 0)[:, None])


def races(access, in_warp, in_cta):
    """Whether an access races with itself, or with those since the warp's last barrier or the CTA's."""
    others, other_warps = THREADS[:, None] != THREADS, THREADS[:, None] // 32 != THREADS // 32
    return any(
        ((access.touched.astype(np.float32) @ earlier.touched.T > 0) & pairs).any()
        for group, pairs in (([access, *in_warp], others), (in_cta, other_warps))
        for earlier in group
        if access.writes or earlier.writes
    )


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 4))])
def test_a_race_is_reported_exactly_when_there_is_one(seed, space):
    rng, memory = np.random.default_rng(seed), aligned(np.zeros(1024, np.uint8))
    for _ in range(2 if seed == 0 else 15):
        body, in_warp, in_cta, stores = f"mov.u64 %d0, {'tile' if space == 'shared' else '%x0'};", [], [], 0
        for _ in range(24):
            if (barrier := rng.random()) < 0.15:
                body += "bar.sync 0;" if barrier < 0.05 else "bar.warp.sync -1;"
                in_warp, in_cta = [], [] if barrier < 0.05 else in_cta
            access = random_access(rng, space, stores)
            if not races(access, in_warp, in_cta):
                body, stores = f"{body}\n{access.text}", stores + access.writes
                in_warp, in_cta = [*in_warp, access], [*in_cta, access]
            elif not races(access, [], []):
                assert fault(body + access.text, memory, threads=64).kind == f"{space} race"
        run(body, memory, threads=64)


def test_a_lane_keeps_its_own_read_while_another_warp_reads_the_bytes():
    """Warp 1 reads with its lanes swapped, between warp 0's read and its write, and warp 0 never syncs."""
    body = """setp.eq.u32 %p0, %t, 0; setp.lt.u32 %p1, %t, 32;
    @%p0 mbarrier.init.shared.b64 [tile+512], 32; bar.sync 0;
    mov.u32 %r3, tile; and.b32 %r2, %t, 31; @!%p1 xor.b32 %r2, %r2, 1;
    mad.lo.u32 %r0, %r2, 4, %r3; ld.shared.b32 %r1, [%r0];
    @!%p1 mbarrier.arrive.shared.b64 _, [tile+512]; @!%p1 exit;
    wait: mbarrier.try_wait.parity.shared.b64 %p2, [tile+512], 0; @!%p2 bra wait;
    xor.b32 %r0, %r0, {}; st.shared.b32 [%r0], %t;"""
    run(body.format(0), threads=64)
    assert "they need bar.warp.sync" in str(fault(body.format(4), threads=64))
