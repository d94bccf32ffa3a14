"""The operators that are compiled by name take what their Python callers would pass."""

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.bundle.compiling.arguments import LinearOptions, linear_call
from terrazzo.formats import SCHEMES


@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear_takes_each_schemes_own_dtypes(scheme):
    _, arguments = linear_call(LinearOptions(weights=scheme))
    weights = tz.quantize(np.ones((2, 32), np.float32), scheme)
    assert (arguments["w"].data.dtype, arguments["w"].scale.dtype) == (
        weights.data.dtype,
        weights.scale.dtype,
    )
