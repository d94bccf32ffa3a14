import pickle

import ml_dtypes
import pytest
from lang.generated import numpy_dtype

from terrazzo.formats.dtypes import DTYPES


@pytest.mark.parametrize("dtype", [each for each in DTYPES.values() if each.kind != "bool"], ids=str)
def test_facts_match_numpys(dtype):
    info = (ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(numpy_dtype(dtype))
    number = float if dtype.is_float else int
    assert (dtype.min, dtype.max, 8 * dtype.itemsize) == (number(info.min), number(info.max), info.bits)
    if dtype.is_float:
        assert (dtype.mantissa_bits, dtype.exponent_bias) == (
            info.nmant,
            (not dtype.is_power_of_two) - info.minexp,
        )


def test_a_dtype_stays_itself_through_pickle():
    assert all(pickle.loads(pickle.dumps(dtype)) is dtype for dtype in DTYPES.values())
