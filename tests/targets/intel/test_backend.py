"""What needs none of Intel's tools."""

import pytest
from gpu_builds import FLOATS, built, reverse

import terrazzo as tz
from terrazzo.bundle.builder.targets import targets_named
from terrazzo.targets.gpu.binary import link
from terrazzo.targets.intel.xpu import XPU


def test_kernels_build_alone_and_together_and_alike_each_time():
    first, again, other = (built(reverse, "xpu", FLOATS, symbol=name) for name in ("tz_a", "tz_a", "tz_b"))
    assert first.code == again.code and first.code.startswith((0x07230203).to_bytes(4, "little"))
    both = link([first, other], XPU)
    assert b"tz_a\0" in both and b"tz_b\0" in both


def test_kernels_share_their_loops_metadata():
    loop = '!100 = distinct !{!100, !{!"llvm.loop.isvectorized", i32 1}}'
    merged = XPU.backend.merge([f"{loop}\n@{name} = global i32 0" for name in "ab"])
    assert merged.splitlines() == ["@a = global i32 0", "@b = global i32 0", loop]


def test_only_its_own_groups_hold_it():
    assert targets_named(["xpu"], "") == targets_named(["intel"], "") == ["xpu"]
    assert "xpu" not in targets_named(["all"], "")


def test_without_a_gpu():
    with pytest.raises(RuntimeError, match="xpu:9 is reached only through PyTorch"):
        tz.Stream("xpu:9")
