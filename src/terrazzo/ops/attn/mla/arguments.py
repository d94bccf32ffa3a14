"""Reads and checks the rows, and the options, that both attention operators take."""

from numbers import Integral, Real
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float8_e4m3fnuz, float8_e8m0fnu, float32, uint8
from terrazzo.ops.arguments import FLOATS
from terrazzo.ops.attn.mla.program import MAX_SPLITS
from terrazzo.ops.attn.mla.rows import ROPE_WIDTH, SCALE_GROUP, VALUE_WIDTH, WIDTHS
from terrazzo.ops.inputs import Input, finite_number
from terrazzo.ops.slow_paths import warn_of_strided_cache

FP8 = (float8_e4m3fn, float8_e4m3fnuz)


class PackedRows(NamedTuple):
    """Rows of 512 values, as FP8 codes with a power-of-two scale for each 32. Give `rope` or `scales`.

    With `rope`, they are DeepSeek-V4's: a row of `codes` is 448 codes, 14 E8M0 scales and 50 bytes of
    padding, and `rope` has the last 64 values in bfloat16. With `scales`, [..., 16], all 512 are codes.
    """

    codes: Any
    rope: Any = None
    scales: Any = None


class RowsInput(NamedTuple):
    data: Input
    rope: Input | None = None
    scales: Input | None = None

    def tensors(self) -> list[Any]:
        return [each and each.tensor for each in self]

    def describe(self) -> str:
        """All that two pools of one call have to share."""
        parts = "".join(f" with {name}" for name in ("rope", "scales") if getattr(self, name))
        return f"{self.data.dtype}{parts} in {len(self.data.shape)} axes"


def _read_packed(rows: PackedRows, name: str) -> RowsInput:
    if (rows.rope is None) == (rows.scales is None):
        raise ValueError(f"{name} should have either rope or scales beside its codes")
    codes = Input(rows.codes, f"{name}.codes", (*FP8, uint8)).without_gradient()
    leading = codes.shape[:-1]
    codes.with_shape(*leading, VALUE_WIDTH)
    if rows.rope is not None:
        rope = Input(rows.rope, f"{name}.rope", (bfloat16,)).without_gradient()
        return RowsInput(codes, rope=rope.with_shape(*leading, ROPE_WIDTH))
    scales = Input(rows.scales, f"{name}.scales", (float8_e8m0fnu, uint8))
    return RowsInput(codes, scales=scales.with_shape(*leading, VALUE_WIDTH // SCALE_GROUP))


def _read_rows(given: Any, name: str) -> RowsInput:
    if isinstance(given, tuple) and len(given) in (2, 3):
        return _read_packed(PackedRows(*given), name)
    return RowsInput(Input(given, name, (*FLOATS, *FP8)).without_gradient())


def read_queries(given: Any) -> RowsInput:
    q = _read_rows(given, "q")
    if q.data.with_shape("tokens", "heads", "width").shape[2] not in WIDTHS:
        raise ValueError(f"q has shape {q.data.shape}; its rows should be 512 or 576 wide")
    return q


def read_pool(given: Any, name: str, q: RowsInput) -> RowsInput:
    pool, width = _read_rows(given, name), q.data.shape[2]
    shape = pool.data.shape
    if len(shape) < 2 or shape[2:-1] not in ((), (1,)) or shape[-1] != width:
        raise ValueError(
            f"{name} has shape {shape}; for this q it should be [rows, {width}], "
            f"[pages, page size, {width}] or [pages, page size, 1, {width}]"
        )
    warn_of_strided_cache(pool.data)
    return pool


def read_factor(given: Any, name: str) -> tuple[float, Any]:
    """As a number and a tensor of one element, or None, whose product it is."""
    if given is None or isinstance(given, Real):
        return 1.0 if given is None else finite_number(given, name), None
    return 1.0, Input(given, name, (float32,)).without_gradient().only_element()


def read_splits(given: Any) -> int:
    """0 leaves the choice to the program."""
    if given is not None and (not isinstance(given, Integral) or not 1 <= int(given) <= MAX_SPLITS):
        raise ValueError(f"splits is {given!r:.80}; it should be None, or an integer from 1 to {MAX_SPLITS}")
    return int(given or 0)
