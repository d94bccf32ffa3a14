"""Every operator on every NVIDIA and RDNA chip, in the cases by which bundles are checked."""

from unittest import mock

import pytest
import tiers
from gpu_builds import with_tools
from gpu_support import run_bundle_case, running, watched

from terrazzo.bundle.library.cases import OPERATORS
from terrazzo.runtime.devices import DeviceCall
from terrazzo.targets.registry import CHIPS

NAMES = [name for name, chip in CHIPS.items() if chip.backend.driver == "nvidia" or "rdna" in chip.features]
FP8_ROWS = {"q": "e4m3", "kv": "e4m3", "heads": 32}
CASES = [
    *((name, {}) for name in OPERATORS),
    ("linear", {"x": "fp8-group128"}),
    ("sparse_mla", FP8_ROWS),
]


@tiers.slow
@pytest.mark.parametrize("chip", NAMES)
@pytest.mark.parametrize(
    ("name", "options"), CASES, ids=[f"{name}{'+' * bool(each)}" for name, each in CASES]
)
def test_it_is_right_and_does_not_spill(name, options, chip):
    """On NVIDIA's chips that also holds of the kernels that other sizes and alignments would launch."""
    binaries = []
    calls = mock.patch.object(DeviceCall, "__init__", autospec=True, side_effect=DeviceCall.__init__)
    with (
        running(f"emulated {with_tools(chip).name}") as device,
        watched(device, binaries.append),
        calls as made,
    ):
        run_bundle_case(name, options, chip)
    if CHIPS[chip].backend.driver == "nvidia":
        binaries += [kernel.binary for call in made.call_args_list for kernel in call.args[2]]
    used = [(each.symbol, each.resources.spilled_registers, each.resources.serialized) for each in binaries]
    assert used and not [each for each in used if any(each[1:])]
