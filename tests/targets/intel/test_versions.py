"""SYCL libraries that Terrazzo cannot use. Empty ones stand in for them."""

import shutil
import subprocess
import sys

import pytest
import tiers

_OPEN = """
import ctypes, sys
from terrazzo.runtime.gpus.gpu import driver_status
for path in sys.argv[1:]:
    ctypes.CDLL(path)
print(driver_status()["intel"])
"""


@tiers.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.parametrize(
    ("majors", "message"),
    [
        ([], "libsycl.so.9 is not loaded"),
        ([9], "this SYCL runtime is not that of oneAPI 2026"),
        ([9, 8], "libsycl.so.8 is loaded"),
        ([10], "libsycl.so.10 is loaded"),
    ],
)
def test_another_sycl_is_refused(majors, message, tmp_path):
    libraries = [tmp_path / f"libsycl.so.{major}" for major in majors]
    for library in libraries:
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", library], check=True)
    printed = subprocess.run(
        [sys.executable, "-c", _OPEN, *libraries], check=True, capture_output=True, text=True
    )
    assert printed.stdout.startswith(message)
