import numpy as np
import pytest

import terrazzo as tz
from terrazzo.host.operator import declarations
from terrazzo.ops.gemm import operator
from terrazzo.ops.gemm.cpu.dispatch import CpuOverride
from terrazzo.ops.gemm.gpu.configs import GpuOverride, overrides_for
from terrazzo.ops.gemm.reference import worst_row_error
from terrazzo.runtime.tuning import choices, search


@pytest.fixture(autouse=True)
def no_earlier_calls(monkeypatch):
    (replays := declarations[tz.ops.linear].replays).clear()
    monkeypatch.setattr(choices, "_fastest", {})
    monkeypatch.setenv("TERRAZZO_AUTOTUNE", "operators")
    yield
    replays.clear()


def check_linear(tokens, scheme, quantizes_x=False):
    rng = np.random.default_rng(tokens)
    x, w = (rng.standard_normal((rows, 1024), np.float32) for rows in (tokens, 40))
    x, w = tz.quantize(x, "fp8-group128") if quantizes_x else x, tz.quantize(w, scheme).packed()
    exact = [(each.dequantize() if hasattr(each, "scheme") else each).astype(np.float64) for each in (x, w)]
    first, second = (tz.ops.linear(x, w, out_dtype=np.float32) for _ in range(2))
    assert worst_row_error(first, *exact, None) < 1e-5 and np.array_equal(first, second)


def test_linear_is_tuned_only_when_asked(monkeypatch):
    def seconds_of(call):
        return 1 if call.code.request.kinds["configs"].value == CpuOverride(32) else 2

    monkeypatch.setattr(search, "seconds_of", seconds_of)
    with monkeypatch.context() as patch:
        patch.delenv("TERRAZZO_AUTOTUNE")
        check_linear(18, "mxfp4")
    assert not choices._fastest
    for tokens in (20, 32, 33):
        check_linear(tokens, "mxfp4")
    (choice,) = choices._fastest.values()
    assert choice.candidate == {"configs": CpuOverride(32)}
    assert [each.verdict for each in choice.tuning.outcomes] == ["right"] * 3


@pytest.mark.parametrize(
    ("chip", "variation"), [("gfx950", GpuOverride(0, 1, 2)), ("sm_90", GpuOverride(1, 0, 0))]
)
def test_a_gpus_variation_is_right_for_more_tokens_than_its_tile_was_for(chip, variation, monkeypatch):
    assert GpuOverride(1, split_k_factor=0) in overrides_for(chip)
    monkeypatch.setattr(operator, "fastest", lambda name, _, prepare, *rest: prepare({"configs": variation}))
    with tz.simulate(chip):
        check_linear(40, "fp8-block128", quantizes_x=True)
