import ml_dtypes
import numpy as np
import pytest

from terrazzo.runtime.tuning.search import Contents, difference


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_rounding_passes_and_one_wrong_element_does_not(dtype):
    rng = np.random.default_rng(0)
    wanted = rng.standard_normal((4, 5000)) * np.array([[1e-3], [1], [1e3], [1]])
    wanted[3, ::2] = -1e30 if np.dtype(dtype) != np.float16 else -np.inf
    assert difference("out", wanted.astype(dtype), wanted, None) is None
    for row in range(4):
        found = wanted.astype(dtype)
        found[row, 1 + 2 * np.abs(wanted[row, 1::2]).argmax()] *= 1.05
        assert f"1 of 20,000 elements differ; out[{row}, " in difference("out", found, wanted, None)
        assert difference("out", found, wanted, 0.1) is None


@pytest.mark.parametrize(
    ("found", "wanted", "is_same"),
    [(np.nan, np.nan, True), (np.inf, np.inf, True), (np.nan, 1, False), (1, np.nan, False),
     (1, np.inf, False), (-np.inf, np.inf, False), (1e-30, 0, False), (-0.0, 0, True)],
)  # fmt: skip
def test_special_values(found, wanted, is_same):
    assert (difference("out", np.array(found, np.float32), np.array(wanted), None) is None) == is_same


def test_integers_match_exactly():
    assert difference("out", np.array([2**60]), np.array([2**60 + 1]), 0.5)


@pytest.mark.parametrize("view", [np.s_[::-2, 1::3], np.s_[1, 2, ...], np.s_[:0]], ids=str)
def test_only_a_views_own_elements_are_put(view):
    whole = np.arange(35, dtype=np.int16).reshape(5, 7)
    wanted, contents = whole.copy(), Contents(whole[view], "view")
    wanted[view] = ~wanted[view]
    contents.put(~contents.get())
    np.testing.assert_array_equal(whole, wanted)
