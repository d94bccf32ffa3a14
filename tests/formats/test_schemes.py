"""A new row of `SCHEMES` stays within what the GEMMs assume, and joins their tests."""

from pathlib import Path

import pytest

from terrazzo.formats.schemes import GROUP_WIDTHS, SCHEMES


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
def test_the_gemms_support_the_block(scheme):
    """They look a scale up once for each 128 rows or each row, and for each group of 4-bit codes."""
    groups = {(1, width) for width in GROUP_WIDTHS}
    wider = {(128, 128), (1, None), (None, None)} if scheme.element.bits == 8 else set()
    assert scheme.block in groups | wider


@pytest.mark.parametrize("name", SCHEMES)
def test_the_gemms_are_tested_with_it_on_cpus_and_gpus(name):
    folder = Path(__file__).parents[1] / "ops" / "gemm"
    on_cpus = "".join((folder / each).read_text() for each in ("test_linear.py", "test_linear_schemes.py"))
    assert f'"{name}"' in on_cpus and f'"{name}"' in (folder / "test_linear_gpu.py").read_text()
