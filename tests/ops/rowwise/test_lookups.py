import numpy as np
import pytest
from rows_support import GFX942, SM_90, run, signed
from tiers import slow

import terrazzo as tz
from terrazzo.ops.rowwise.lookups import gather_columns, gather_dequantized

WAYS = ["natively", pytest.param(GFX942, marks=slow), pytest.param(SM_90, marks=slow)]


@pytest.mark.parametrize("way", WAYS)
def test_columns(way):
    x, order = signed((3, 600), np.float32), np.random.default_rng(0).permutation(600).astype(np.int32)
    with run(way):
        assert np.array_equal(gather_columns(x, order), x[:, order])


@pytest.mark.parametrize("way", WAYS)
def test_rows_of_a_quantised_table(way):
    table, indices = tz.quantize(signed((130, 600), np.float32), "fp8-block128"), np.int32([129, -1, 0, 129])
    expected = table.dequantize()[indices] * (indices >= 0)[:, None]
    with run(way):
        assert np.array_equal(gather_dequantized(table, indices, tz.float32), expected)
        with pytest.raises(ValueError, match=r"indices\[1\] is 130; it should be less than 130"):
            gather_dequantized(table, np.int32([0, 130]), tz.float32)
