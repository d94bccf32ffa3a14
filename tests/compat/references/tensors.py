"""The operands and the comparisons of the bundle's cases, for the tests against AITER's references."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch

cases = SimpleNamespace(**runpy.run_path(Path(__file__).parents[3] / "examples/aiter_bundle/cases.py"))
randn, empty, ints, scales, exponents = cases.randn, cases.empty, cases.ints, cases.scales, cases.exponents
fp4, values, close, same, interleaved = cases.fp4, cases.values, cases.close, cases.same, cases.interleaved
BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
# The worst row's relative error: in float32; of one rounding to bfloat16; and with roundings inside.
TIGHT, LOOSE = 1e-5, 1e-2


def same_codes(found, wanted):
    """The scales agree to float32's precision, so the codes differ only at a near tie."""
    close(found[1], wanted[1].view(found[1].shape), TIGHT)
    assert (found[0].view(torch.uint8) != wanted[0].view(torch.uint8)).float().mean() < 2e-3
    close(values(*found), values(wanted[0], wanted[1].view(found[1].shape)), LOOSE)
