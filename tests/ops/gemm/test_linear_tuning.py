import numpy as np
import pytest

import terrazzo as tz
from terrazzo.ops.gemm import operator, tuning
from terrazzo.ops.gemm.reference import worst_row_error
from terrazzo.ops.gemm.variations import CpuVariation, GpuVariation
from terrazzo.runtime.tuning import search


@pytest.fixture(autouse=True)
def no_earlier_calls(monkeypatch):
    monkeypatch.setattr(operator, "_checked", {})
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setenv("TERRAZZO_AUTOTUNE", "operators")


def check_linear(tokens, scheme, quantizes_x=False):
    rng = np.random.default_rng(tokens)
    x, w = (rng.standard_normal((rows, 1024), np.float32) for rows in (tokens, 40))
    x, w = tz.quantize(x, "fp8-group128") if quantizes_x else x, tz.quantize(w, scheme).packed()
    exact = [(each.dequantize() if hasattr(each, "scheme") else each).astype(np.float64) for each in (x, w)]
    first, second = (tz.ops.linear(x, w, out_dtype=np.float32) for _ in range(2))
    assert worst_row_error(first, *exact, None) < 1e-5 and np.array_equal(first, second)


def test_linear_is_tuned_only_when_asked(monkeypatch):
    def seconds_of(call):
        return 1 if call.code.request.kinds["configs"].value == CpuVariation(32) else 2

    monkeypatch.setattr(search, "seconds_of", seconds_of)
    with monkeypatch.context() as patch:
        patch.delenv("TERRAZZO_AUTOTUNE")
        check_linear(18, "mxfp4")
    assert not tuning._chosen
    for tokens in (20, 32, 33):
        check_linear(tokens, "mxfp4")
    (choice,) = tuning._chosen.values()
    assert choice.candidate == {"configs": CpuVariation(32)}
    assert [each.verdict for each in choice.tuning.outcomes] == ["right"] * 3


@pytest.mark.parametrize(
    ("chip", "variation"), [("gfx950", GpuVariation(0, 1, 2)), ("sm_90", GpuVariation(1, 0, 0))]
)
def test_a_gpus_variation_is_right_for_more_tokens_than_its_tile_was_for(chip, variation, monkeypatch):
    assert GpuVariation(1, splitting=0) in tuning.variations(chip, 1)
    monkeypatch.setattr(operator, "tuned", lambda compiled, *rest: compiled(variation))
    with tz.simulate(chip):
        check_linear(40, "fp8-block128", quantizes_x=True)
