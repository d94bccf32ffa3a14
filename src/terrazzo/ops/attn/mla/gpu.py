"""MLA on GPUs. A workgroup gathers a tile of one token's KV rows into shared memory, for a block of heads.

Rows dequantise exactly to one type of float, so every format meets the same two MMAs. Where the chip
multiplies MXFP8, and both queries and keys are in that format, Q K reads their codes as they are.
"""

import math
from typing import NamedTuple, TypeAlias

import terrazzo as tz
from terrazzo.ops.attn.mla.kv_cache import (
    NO_PAGE,
    PACKED_CODES,
    SCALE_GROUP,
    VALUE_WIDTH,
    Caches,
    Fragment,
    Rows,
    Widths,
    token_keys,
)
from terrazzo.ops.attn.softmax import FLOAT_MAX, Scales, SplitKVEpilogue, exp2_diff
from terrazzo.ops.gemm.operands import OptionalTensor

MIN_SPLIT_KEYS = 128
# A thread moves this many adjacent values of a row: 16 bytes of floats.
_VECTOR = 8
# A thread takes the same columns of this many keys, so that it can write them transposed, as whole words.
_KEYS_PER_THREAD = 4
# More threads along a row would cause bank conflicts in the transposed writes; fewer, in the others.
_THREADS_PER_ROW = 4
# Q K takes this many columns of floats, or of MXFP8 codes, at a time.
FLOAT_BLOCK_K, _MX_BLOCK_K = 64, 128
_FLOAT32_STRIP = 256

# A tile of Q or K, and its E8M0 scales if it holds MXFP8 codes.
_Chunk: TypeAlias = tuple[tz.Tile, tz.Tile | None]


class Config(NamedTuple):
    """A workgroup's tile of heads and keys. These are chosen from static figures; none has been timed."""

    heads: int
    keys: int
    threads: int
    # Against bank conflicts: the padding after a row of keys or queries, and after one of transposed values.
    padding: tuple[int, int]
    # The keys are split until the grid has about this many workgroups.
    split_kv_workgroups: int
    multiplies_mxfp8: bool = False


# For a chip that has no row below. It fits 64 KiB of shared memory, and waves of 32 or 64.
DEFAULT = Config(16, 16, 128, (8, 8), 64)
CONFIGS = {
    "gfx1201": DEFAULT,
    "gfx1250": Config(64, 32, 256, (8, 8), 512, multiplies_mxfp8=True),
    "sm_80": Config(32, 16, 256, (8, 0), 216),
    "sm_89": Config(32, 16, 256, (8, 0), 142),
    "sm_90": Config(32, 32, 256, (8, 0), 264),
    "sm_100": Config(32, 32, 256, (8, 0), 296),
    "sm_120": Config(32, 16, 256, (8, 0), 188, multiplies_mxfp8=True),
}


@tz.function
def product_dtype(q: Rows, kv: Rows) -> tz.DType:
    """The one type in which queries and keys meet exactly."""
    wide = [dtype for dtype in (q.dtype(), kv.dtype()) if dtype.bits > 8] or [tz.bfloat16]
    if wide[0] is not wide[-1]:
        raise ValueError(
            f"q holds {q.dtype()} and kv {kv.dtype()}; on a GPU, those that are not FP8 should be both "
            "bfloat16, both float16 or both float32"
        )
    return wide[0]


@tz.function
def config_for(max_heads: int, dtype: tz.DType) -> Config:
    config = DEFAULT if dtype is tz.float32 else CONFIGS.get(tz.target().name, DEFAULT)
    return Config(min(config.heads, max_heads), *config[1:])


class _SharedRows(NamedTuple):
    """Queries or keys in shared memory: the first `mx_width` columns as MXFP8, and the rest as floats."""

    codes: OptionalTensor  # zero from `mx_width` on
    scales: OptionalTensor
    floats: OptionalTensor
    mx_width: int
    width: int

    @tz.function
    def store(self, row: tz.Index, column: tz.Index, fragment: Fragment) -> None:
        if self.mx_width:
            self.codes[row, tz.lanes(column, _VECTOR)] = fragment.codes
            if column % SCALE_GROUP == 0:
                self.scales[row, column // SCALE_GROUP] = fragment.scale
        if self.floats is not None and column >= self.mx_width:
            self.floats[row, tz.lanes(column - self.mx_width, _VECTOR)] = fragment.values

    @tz.function
    def load_chunks(self) -> list[_Chunk]:
        rows = tz.span(0, (self.codes if self.mx_width else self.floats).shape[0])
        groups = _MX_BLOCK_K // SCALE_GROUP
        mx: list[_Chunk] = [
            (self.codes[rows, tz.span(k, _MX_BLOCK_K)], self.scales[rows, tz.span(k // SCALE_GROUP, groups)])
            for k in range(0, self.mx_width, _MX_BLOCK_K)
        ]
        starts = range(0, self.width - self.mx_width, FLOAT_BLOCK_K)
        return mx + [(self.floats[rows, tz.span(k, FLOAT_BLOCK_K)], None) for k in starts]


@tz.function
def _allocate(rows: int, width: int, mx_width: int, dtype: tz.DType, padding: int) -> _SharedRows:
    """Allocate shared rows, each followed by the bytes of `padding` floats."""
    codes, scales, floats = None, None, None
    if mx_width:
        codes = tz.shared((rows, width + padding * dtype.itemsize), tz.float8_e4m3fn).unchecked()
        scales = tz.shared((rows, width // SCALE_GROUP), tz.float8_e8m0fnu).unchecked()
    if mx_width < width:
        floats = tz.shared((rows, width - mx_width + padding), dtype).unchecked()
    return _SharedRows(codes, scales, floats, mx_width, width)


@tz.function
def _mx_width(rows: Rows) -> int:
    """How many of a row's columns are stored as MXFP8."""
    if rows.scales is None or rows.data.dtype is not tz.float8_e4m3fn:
        return 0
    return VALUE_WIDTH if rows.rope is None else PACKED_CODES


@tz.function
def _qk(queries: list[_Chunk], keys: list[_Chunk]) -> tz.Tile:
    """Compute the [head, key] scores.

    Codes and floats have an accumulator each, since AMD's chips forward one only between like instructions.
    """
    mx, floats = None, None
    for (a, a_scales), (b, b_scales) in zip(queries, keys, strict=True):
        if a_scales is None or b_scales is None:
            floats = tz.dot(a, b.T, floats)
        else:
            mx = tz.dot_mx(a, a_scales, b.T, b_scales, mx)
    first, *rest = [each for each in (mx, floats) if each is not None]
    return sum(rest, first)


@tz.function
def _load_queries(
    q: Rows, token: tz.Index, heads: tz.Span, shared: _SharedRows, dtype: tz.DType, widths: Widths
) -> None:
    """Copy the queries into shared memory. Heads past the end repeat the last."""
    tz.barrier(memory="shared")
    for item in range(tz.thread_id(), len(heads) * shared.width // _VECTOR, tz.target().threads):
        head, vector = divmod(_uint32(item), shared.width // _VECTOR)
        location = token, min(heads.start + head, q.data.shape[1] - 1)
        fragment = q.load([location], vector * _VECTOR, _VECTOR, dtype, widths)[0]
        shared.store(head, vector * _VECTOR, fragment)
    tz.barrier(memory="shared")


@tz.function
def _uint32(index: tz.Index) -> tz.Scalar:
    """Narrow a loop's index, since a GPU computes in 64 bits at half speed or less."""
    return index.to(tz.uint32)  # type: ignore[union-attr]


@tz.function
def _gather(
    pool: Rows, pages: tz.Tensor, slots: tz.Tensor, keys: _SharedRows, values: OptionalTensor, widths: Widths
) -> None:
    """Copy a tile of KV rows into `keys`, as [key, column], and into any `values`, as [column, key].

    So that no load waits behind a branch, a masked key is read from page 0. Its value is cleared here, and
    its score later.
    """
    groups, dtype = pages.shape[0] // _KEYS_PER_THREAD, (keys.floats if values is None else values).dtype
    for item in range(tz.thread_id(), groups * keys.width // _VECTOR, tz.target().threads):
        rest, inner = divmod(_uint32(item), _THREADS_PER_ROW)
        outer, group = divmod(rest, groups)
        column = (outer * _THREADS_PER_ROW + inner) * _VECTOR
        own = [group * _KEYS_PER_THREAD + i for i in range(_KEYS_PER_THREAD)]
        fragments = pool.load(
            [(max(pages[key], 0), slots[key]) for key in own], column, _VECTOR, dtype, widths
        )
        for key, fragment in zip(own, fragments, strict=True):
            if values is None:
                keys.store(key, column, Fragment(tz.where(pages[key] == NO_PAGE, 0.0, fragment.values)))
            else:
                keys.store(key, column, fragment)
        if values is not None and column < widths.value:
            words = [
                tz.where(pages[key] == NO_PAGE, 0, fragment.values.bitcast(tz.uint32))
                for key, fragment in zip(own, fragments, strict=True)
            ]
            square = tz.concat(*words).bitcast(values.dtype)
            for i in tz.unrolled(_VECTOR):
                values[column + i, tz.lanes(own[0], _KEYS_PER_THREAD)] = square[i::_VECTOR]


@tz.kernel
def attend(
    q: Rows,
    caches: Caches,
    scales: Scales,
    epilogue: SplitKVEpilogue,
    widths: tz.Const[Widths],
    config: tz.Const[Config],
) -> None:
    """Attend for one token, one block of heads and one KV split."""
    tz.set_workgroup(config.threads)
    token, first_head, split = tz.program_id(0), tz.program_id(1) * config.heads, tz.program_id(2)
    width, dtype = widths.key, product_dtype(q, caches[0].pool)
    mx_width = _mx_width(q) if config.multiplies_mxfp8 and _mx_width(q) == _mx_width(caches[0].pool) else 0
    k_shared = _allocate(config.keys, width, mx_width, dtype, config.padding[0])
    # In float32 the keys alone fill shared memory. V is read from them, and Q from global memory.
    is_float32, v_shape = dtype is tz.float32, (widths.value, config.keys + config.padding[1])
    v_shared = None if is_float32 else tz.shared(v_shape, dtype).unchecked()
    pages, slots = [tz.shared(config.keys, tz.int64).unchecked() for _ in range(2)]
    heads, n = tz.span(first_head, config.heads), tz.span(0, config.keys)
    # A chip with no matrix instruction for float32 passes P V's operands through shared memory, so in strips.
    strip = min(widths.value, _FLOAT32_STRIP) if is_float32 else widths.value
    strips = [tz.span(left, strip) for left in range(0, widths.value, strip)]

    if not is_float32:
        q_shared = _allocate(config.heads, width, mx_width, dtype, config.padding[0])
        _load_queries(q, token, heads, q_shared, dtype, widths)

    keys, scale = token_keys(caches, token, config.keys), scales.of_scores()
    first, end = keys.split_range(split, tz.num_programs(2), config.keys)
    row_max, row_sum = tz.full(config.heads, -FLOAT_MAX, tz.float32), tz.zeros(config.heads)
    accs = [tz.zeros((config.heads, strip)) for _ in strips]
    for start in range(first, end, config.keys):
        # Gather K and V.
        if tz.thread_id() < config.keys:
            pages[tz.thread_id()], slots[tz.thread_id()] = keys.locate(start + tz.thread_id())
        tz.barrier(memory="shared")
        _gather(keys.pool(start), pages, slots, k_shared, v_shared, widths)
        is_valid = pages[n] != NO_PAGE
        tz.barrier(memory="shared")

        # S = Q K, online softmax, and O += P V.
        if is_float32:
            scores = tz.zeros((config.heads, config.keys))
            for k0 in range(0, width, FLOAT_BLOCK_K):
                chunk = tz.span(k0, FLOAT_BLOCK_K)
                scores = tz.dot(q.data[token][heads, chunk].to(dtype), k_shared.floats[n, chunk].T, scores)
        else:
            scores = _qk(q_shared.load_chunks(), k_shared.load_chunks())
        scores = tz.where(is_valid[None, :], scores * scale, -math.inf)
        old_max, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
        rescale, p = exp2_diff(old_max, row_max), exp2_diff(scores, row_max[:, None])
        row_sum = tz.fma(row_sum, rescale, tz.sum(p, axis=1))
        accs = [
            tz.dot(
                p.to(dtype),
                k_shared.floats[n, columns] if v_shared is None else v_shared[columns, n].T,
                acc * rescale[:, None],
            )
            for columns, acc in zip(strips, accs, strict=True)
        ]

    factors = epilogue.finalize_split(split, token, heads, row_max, row_sum) * scales.of_values()
    for columns, acc in zip(strips, accs, strict=True):
        epilogue.store(split, token, heads, columns, acc * factors[:, None])
