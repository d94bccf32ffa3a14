"""Which targets a name stands for, and which of their flavours a machine takes."""

from itertools import combinations

import pytest
from bundle_support import run_without_terrazzo, terrazzo
from tiers import slow

from terrazzo.bundle.builder.targets import HOST_PLATFORM, TARGETS, targets_named
from terrazzo.targets.cpu.paths import EXTENDED_PATHS

CPU_FLAVOURS = [each for flavours in TARGETS.values() for each in flavours if not each.chip.is_gpu]


def test_the_groups_hold_no_target_with_optional_atoms():
    released = ["amx", "avx512-bf16", "avx512", "avx2", "generic", "neon", "neon-macos"]
    assert targets_named(["cpu", "host", "linux-x86_64", "macos-arm64"], "targets") == released
    assert targets_named(["all"], "targets")[: len(released)] == released
    assert {*targets_named([*EXTENDED_PATHS], "targets")} == {*EXTENDED_PATHS}


def test_later_amd_chips_are_only_in_their_vendors_group():
    released, later = ["gfx942", "gfx950", "gfx1201", "gfx1250"], {"gfx1100", "gfx1151", "gfx1200"}
    assert targets_named(["rocm"], "targets") == released
    assert {*targets_named(["amd"], "targets")} - {*targets_named(["all"], "targets")} == later


def test_a_flavour_asks_for_all_that_its_code_may_use():
    for flavour in CPU_FLAVOURS:
        assert flavour.chip.features <= {*flavour.features}
        assert all(map(flavour.chip.supports, flavour.chip.atoms))


def test_no_flavour_hides_a_faster_one():
    for first, later in combinations(CPU_FLAVOURS, 2):
        assert first.platform != later.platform or not {*first.features} <= {*later.features}


@slow
@pytest.mark.skipif(HOST_PLATFORM not in ("linux-x86_64", "linux-aarch64"), reason="builds for Linux")
def test_a_machine_takes_optional_atoms_just_if_it_has_them(tmp_path):
    names = ["avx2-vnni", "generic"] if HOST_PLATFORM == "linux-x86_64" else ["neon-dotprod", "neon"]
    terrazzo("build", "--ops", "silu_mul", "--targets", ",".join(names), "-o", tmp_path)
    taken = run_without_terrazzo("print(kernels.get_local_kernel(folder).target())", tmp_path).strip()
    assert (taken == names[0]) == (TARGETS[names[0]][0].verification == "run natively")
