"""Every operator's PTX on every NVIDIA chip, in the cases by which bundles are checked."""

from types import SimpleNamespace

import pytest
import tiers
from gpu_builds import with_tools
from gpu_support import running, watched

import terrazzo as tz
from terrazzo.bundle.library.cases import OPERATORS
from terrazzo.targets.registry import CHIPS

NVIDIA_CHIPS = [name for name, chip in CHIPS.items() if chip.backend.driver == "nvidia"]
FP8_ROWS = {"q": "e4m3", "kv": "e4m3", "heads": 32}
CASES = [
    *((name, {}) for name in OPERATORS),
    ("linear", {"x": "fp8-group128"}),
    ("sparse_mla", FP8_ROWS),
]


@tiers.slow
@pytest.mark.parametrize("chip", NVIDIA_CHIPS)
@pytest.mark.parametrize(
    ("name", "options"), CASES, ids=[f"{name}{'+' * bool(each)}" for name, each in CASES]
)
def test_it_is_right_and_does_not_spill(name, options, chip):
    from terrazzo.bundle.library.shipped import linear

    operators = {each: getattr(tz.ops, each, None) for each in OPERATORS} | {
        "linear": linear,
        "quantize": tz.quantize,
    }
    bundle = SimpleNamespace(**operators, QuantizedTensor=tz.QuantizedTensor, target=lambda: chip)
    case, binaries = OPERATORS[name], []
    with running(f"emulated {with_tools(chip).name}") as device, watched(device, binaries.append):
        case.run(bundle, **{key: each.default for key, each in case.options.items()} | options)
    assert binaries and not [each.symbol for each in binaries if each.resources.spilled_registers]
