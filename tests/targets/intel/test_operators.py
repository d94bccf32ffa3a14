"""Every operator's SPIR-V on Intel's OpenCL runtime and its GPU compiler, in the cases that check bundles."""

import pytest
import tiers
from gpu_support import run_bundle_case, watched
from targets.intel import tools
from targets.intel.opencl import on_opencl

from terrazzo.bundle.library.cases import OPERATORS

CASES = [
    *((name, {}) for name in OPERATORS),
    ("linear", {"x": "f16", "weight": "f16"}),
    ("linear", {"x": "int8-row", "weight": "int8-row"}),
]


@tiers.slow
@pytest.mark.parametrize(
    ("name", "options"), CASES, ids=[" ".join([name, *each.values()]) for name, each in CASES]
)
def test_it_is_right(name, options):
    binaries = []
    with on_opencl() as device, watched(device, binaries.append):
        run_bundle_case(name, options, "xpu")
    assert binaries and all("EOT" in tools.machine_code(each.code).text for each in binaries)
