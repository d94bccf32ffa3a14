"""`terrazzo bench --aiter`: our operators' estimated times on DeepSeek's shapes, beside AITER's binaries'."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import terrazzo as tz
from terrazzo.bench.estimates.launchers import Launch, gemm_launch, mla_launch, moe_launch
from terrazzo.bench.harness import Options, Progress, parse_count, split_list
from terrazzo.bench.report import Goal, Report, Table
from terrazzo.host.provider import target_named
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.verify.amd.timing.devices import FITTED, Device, device_of

CHIPS = ("gfx942", "gfx950")
MAX_TOKENS = 16384
LEVEL = 1.1  # The model's error hides smaller differences.
_BF16 = np.dtype(ml_dtypes.bfloat16)
_BLOCK, _TOP_K, _KEYS, _POOL_ROWS = 128, 8, 2048, 1 << 17
_CAPTION = (
    "Times are estimates. Ours count every launch. AITER's sort and merge are no binaries, so each counts as "
    "the least that it could take: a launch, and a pass over its bytes."
)


class Problem(NamedTuple):
    """A call of ours, and AITER's launches for it, each with a label."""

    ours: Callable[[], object]
    theirs: Iterator[tuple[str, Launch]]


def _fp8(device: Device) -> Any:
    """The FP8 format that the chip's matrix unit reads."""
    target = target_named(device.chip)
    assert isinstance(target, GpuTarget)
    is_fnuz = target.matrix_atom(tz.float8_e4m3fnuz).operand_dtype is tz.float8_e4m3fnuz
    return ml_dtypes.float8_e4m3fnuz if is_fnuz else ml_dtypes.float8_e4m3fn


def _codes(device: Device, height: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """FP8 codes, and a scale for each `height` rows of 128."""
    *batch, rows, columns = shape
    return np.zeros(shape, _fp8(device)), np.ones((*batch, rows // height, columns // _BLOCK), np.float32)


def _ours(
    x: tuple[np.ndarray, np.ndarray], *weights: tuple[np.ndarray, np.ndarray]
) -> list[tz.QuantizedTensor]:
    shuffled = [tz.QuantizedTensor.from_shuffled(*each, "fp8-block128") for each in weights]
    return [tz.QuantizedTensor(x[0], x[1], "fp8-group128"), *shuffled]


def _linear(n: int, k: int, device: Device, checkout: Path, m: int) -> Problem:
    def theirs() -> Iterator[tuple[str, Launch]]:
        for path in sorted((checkout / "hsa" / device.chip / "fp8gemm_blockscale").glob("*.co")):
            for split in range(1, min(8, k // 256) + 1):
                launch = gemm_launch(checkout, str(path.relative_to(checkout)), m, n, k, split=split)
                if split == 1 or np.prod(launch.grid) <= 2 * device.compute_units:
                    yield f"{path.stem.rpartition('_')[2]} / {split}", launch

    return Problem(
        partial(tz.ops.linear, *_ours(_codes(device, 1, m, k), _codes(device, _BLOCK, n, k))), theirs()
    )


def _moe(experts: int, dim: int, inner: int, device: Device, checkout: Path, tokens: int) -> Problem:
    x = _codes(device, 1, tokens, dim)
    w1, w2 = _codes(device, _BLOCK, experts, 2 * inner, dim), _codes(device, _BLOCK, experts, dim, inner)
    ids = np.random.default_rng(0).random((tokens, experts)).argsort()[:, :_TOP_K].astype(np.int32)
    weights, operands = np.ones(ids.shape, np.float32), _ours(x, w1, w2)
    tensors = dict(zip(("x", "x_scale", "w1", "w1_scale", "w2", "w2_scale"), (*x, *w1, *w2), strict=True))
    tensors["out"] = np.zeros((tokens, dim), _BF16)

    def theirs() -> Iterator[tuple[str, Launch]]:
        folder = checkout / "hsa" / device.chip / "fmoe" / "silu"
        for path in sorted(folder.glob("fmoe_bf16_blockscaleFp8_g1u1_*vs_*.co")):
            if inner % int(path.stem.rpartition("x")[2]) == 0:
                resident = device.compute_units * (1 + path.match("gfx950/*/*/*_vs_*_ps_32x128.co"))
                label = path.stem.partition("g1u1_")[2].replace("_silu_1tg", "")
                yield label, moe_launch(path, tensors, ids, weights, resident)

    call = partial(tz.ops.moe, *operands, weights, ids, quantize_activations=operands[0].scheme)
    return Problem(call, theirs())


# By the format and the number of heads: binaries, and the heads that a workgroup takes, or 0 if it persists.
_MLA_BINARIES = {
    ("bf16", 16): {"mla/mla_dec_stage1_bf16_a16w16_subQ16_mqa16.co": 16},
    ("bf16", 64): {"mla/mla_a16w16_qh64_qseqlen1_gqaratio64_v3.co": 64},
    ("bf16", 128): {
        "mla/mla_dec_stage1_bf16_a16w16_subQ128_mqa128.co": 128,
        "mla/mla_a16w16_qh32_qseqlen4_gqaratio32_ps.co": 0,
    },
    ("V4", 128): {"mla_v4/mla_a8w8_qh64_qseqlen1_gqaratio64_nm.co": 64},
}


def _even_work(tokens: int, splits: int, workgroups: int) -> dict[str, np.ndarray]:
    """The lists of work of a persistent MLA binary, with each token's keys in about equal parts."""
    ends = np.linspace(0, _KEYS, splits + 1).astype(int) // 16 * 16
    work = [
        [
            at,
            at * splits + part if splits > 1 else -1,
            at,
            at + 1,
            *(at * _KEYS + ends[part : part + 2]),
            _KEYS - ends[part + 1],
            0,
        ]
        for at, part in product(range(tokens), range(splits))
    ]
    starts = np.minimum(np.arange(workgroups + 1) * -(-len(work) // workgroups), len(work))
    return {"work": np.array(work, np.int32), "work_starts": starts.astype(np.int32)}


def _sparse_mla(format: str, heads: int, device: Device, checkout: Path, tokens: int) -> Problem:
    """Each token is a request of its own to AITER, with a page for each key."""
    indices = np.random.default_rng(0).integers(0, _POOL_ROWS, (tokens, _KEYS), np.int32)
    starts = np.arange(tokens + 1, dtype=np.int32)
    tensors = {"pages": indices, "q_starts": starts, "k_starts": starts * _KEYS}
    tensors |= {"out": np.zeros((tokens, heads, 512), _BF16), "sink": np.zeros(heads, np.float32)}
    rows: list[Any] = []
    for name, shape in (("q", (tokens, heads)), ("kv", (_POOL_ROWS,))):
        if format == "V4":
            parts = np.zeros((*shape, 512), np.uint8), np.zeros((*shape, 64), _BF16)
            tensors[name], tensors[f"{name}_rope"] = parts
            rows.append(tz.ops.PackedRows(*parts))
        else:
            tensors[name] = np.zeros((*shape, 576), _BF16)
            rows.append(tensors[name])

    def theirs() -> Iterator[tuple[str, Launch]]:
        for (name, tile), splits in product(_MLA_BINARIES[format, heads].items(), range(1, 17)):
            path = checkout / "hsa" / device.chip / name
            workgroups = tokens * heads // (tile or heads) * splits
            if path.is_file() and (splits == 1 or workgroups <= 2 * device.compute_units):
                work = {} if tile else _even_work(tokens, splits, device.compute_units)
                label = f"{tile} heads" if tile else "persistent"
                yield f"{label} / {splits}", mla_launch(path, tensors | work, tile, splits, 1.0)

    sink = tensors["sink"] if format == "V4" else None
    return Problem(partial(tz.ops.sparse_mla, rows[0], rows[1], indices, sink=sink), theirs())


Maker = Callable[[Device, Path, int], Problem]
# For each operator: its numbers of tokens, and its layers, whole or split over GPUs.
CASES: dict[str, tuple[tuple[int, ...], dict[str, Maker]]] = {
    "linear": (
        (16, 128, 1024, 4096),
        {
            f"{n}x{k}": partial(_linear, n, k)
            for n, k in ((3072, 1536), (4608, 7168), (7168, 2048), (7168, 16384))
        },
    ),
    "moe": ((16, 128, 1024, 4096), {"256 of 7168x256": partial(_moe, 256, 7168, 256)}),
    "sparse_mla": (
        (16, 128, 1024),
        {f"{heads} heads, {format}": partial(_sparse_mla, format, heads) for format, heads in _MLA_BINARIES},
    ),
}


def microseconds_of(launch: Launch, device: Device) -> float:
    """The estimated time of AITER's binary, and of the least kernel that clears its output or merges it."""
    estimate = tz.verify.estimate(*launch[:5], buffers=launch.buffers).microseconds
    if not launch.clears_output and "partial" not in launch.buffers:
        return estimate
    moved = sum(launch.buffers[name].nbytes for name in ("out", "partial") if name in launch.buffers)
    return estimate + (FITTED.launch_ns + moved / (device.dram_bytes_per_ns * FITTED.dram_efficiency)) / 1000


def _row(chip: str, problem: Problem) -> dict[str, Any] | None:
    timed = [(microseconds_of(launch, device_of(chip)), label) for label, launch in problem.theirs]
    if not timed:
        return None
    with tz.verify.estimating(chip) as gpu:
        problem.ours()
    (theirs, binary), launches = min(timed), [each.as_json(0) for each in gpu.estimates]
    return {
        "estimated_us": gpu.microseconds,
        "aiter_estimated_us": theirs,
        "binary": binary,
        "launches": launches,
    }


def run(options: Options, progress: Progress) -> Report:
    checkout = options.aiter
    if checkout is None or not all((checkout / "hsa" / chip).is_dir() for chip in CHIPS):
        raise ValueError(
            f"--aiter is {str(checkout)!r}; it should be a checkout of AITER, with hsa/{CHIPS[0]}"
        )
    operators = split_list(options.op) if options.op is not None else list(CASES)
    if unknown := [each for each in operators if each not in CASES]:
        raise ValueError(f"--op has {unknown[0]!r}; with --aiter it should list some of {', '.join(CASES)}")
    counts = [parse_count("--m", each) for each in split_list(options.m)] if options.m is not None else []
    if max(counts, default=0) > MAX_TOKENS:
        raise ValueError(f"--m has {max(counts)}; with --aiter the limit is {MAX_TOKENS}")
    rows, tables, goals = [], [], []
    for operator, chip in product(operators, CHIPS):
        (usual, layers), cells, ratios = CASES[operator], [], []
        for (layer, make), tokens in product(layers.items(), counts or usual):
            progress(f"estimating {operator} on {chip}: {layer}, {tokens} tokens")
            if row := _row(chip, make(device_of(chip), checkout, tokens)):
                rows.append({"op": operator, "chip": chip, "layer": layer, "tokens": tokens} | row)
                ours, theirs = row["estimated_us"], row["aiter_estimated_us"]
                ratios.append(ours / theirs)
                cells.append(
                    [layer, row["binary"], tokens, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ratios[-1]:.2f}"]
                )
        if not ratios:
            raise ValueError(f"{str(checkout)!r} has none of AITER's binaries for {operator} on {chip}")
        header = ("Layer", "AITER's best", "Tokens", "Ours, us", "AITER, us", "Ratio")
        tables.append(Table(f"{operator} on {chip}, estimated", header, cells, 2, is_grouped=True))
        worst, case = max(ratios), f"{operator} on {chip}"
        goals.append(
            Goal(
                "Estimated time over AITER's", case, f"at most {LEVEL}", worst, f"{worst:.2f}", worst <= LEVEL
            )
        )
    return Report(goals, {"rows": rows}, [*tables, _CAPTION])
