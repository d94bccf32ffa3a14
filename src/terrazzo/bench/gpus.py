"""The suite of `--gpus`: static figures of the block-scaled FP8 GEMM, and the examples' counts (`counts/`).

Both stand beside Triton's. They come from compiled code, the simulator and the emulator, never from a GPU.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

import terrazzo as tz
from terrazzo.bench.counts import other_gemms
from terrazzo.bench.counts import suite as counts
from terrazzo.bench.counts.cases import CASES
from terrazzo.bench.cross_compile import TRITON_BACKENDS, TritonBinary, cross_compile
from terrazzo.bench.harness import Options, Progress, split_list
from terrazzo.bench.packages import is_installed
from terrazzo.bench.report import Goal, Report, Table
from terrazzo.bundle.compiling.arguments import LinearOptions, linear_call
from terrazzo.bundle.compiling.compilation import Compilation
from terrazzo.formats import SCHEMES
from terrazzo.formats.dtypes import DType
from terrazzo.host.binder import Constant, Kind
from terrazzo.host.tensors import numpy_dtype, signature_of
from terrazzo.lang.hardware.tensor_atoms import TENSOR_ROWS
from terrazzo.lang.hardware.warpgroups import K_BYTES
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.gpu.kernel import gemm_configs, gemm_kernel, launch_gemm
from terrazzo.ops.gemm.gpu.tensor_memory import PRODUCERS
from terrazzo.ops.gemm.operands import BLOCK_K, Epilogue, Matrix
from terrazzo.ops.gemm.operator import has_short_fp8_sums
from terrazzo.passes import lower_kernel, lower_program
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.targets.backend import Resources
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.gpu.assembly import CLASSES, Block, InstructionMix, Listing
from terrazzo.targets.gpu.binary import Binary, build
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.registry import CHIPS, chip_named
from terrazzo.version import terrazzo_version

# M, N and K. Sizes are run-time values for both contenders: these pick our configuration, and Triton's hints.
PROBLEM = (4096, 4096, 7168)
_X_SCHEME, _W_SCHEME = SCHEMES["fp8-group128"], SCHEMES["fp8-block128"]
# Triton's tile, and the numbers of waves and stages that it is tried with.
TILE = 128
WAVES, STAGES = (4, 8), (2, 3)
_TRITON_OPTIONS = {"rocm": {"matrix_instr_nonkdim": 16}}
FP8_GEMM = "fp8_gemm"  # its name in --op


class Facts(NamedTuple):
    shape: tuple[int, int, int]  # of the FP8 matrix instruction that counts are normalised to
    flydsl: float | None = None  # its instructions for each such one; as docs/benchmarks.md counts them
    is_fnuz: bool = False
    has_tensor_copies: bool = False
    as_bytes: DType | None = None  # without FP8, Triton takes these, and decodes them in software as we do


_FACTS = {
    "gfx942": Facts((16, 16, 32), 3.5, is_fnuz=True),
    "gfx950": Facts((16, 16, 128), 11.0),
    **dict.fromkeys(("gfx1100", "gfx1151"), Facts((16, 16, 16), as_bytes=tz.int8)),
    "gfx1250": Facts((16, 16, 128), 17.8, has_tensor_copies=True),
    "sm_80": Facts((16, 8, 32), as_bytes=tz.uint8),
    "sm_89": Facts((16, 8, 32)),
    "sm_90": Facts((16, 8, 32), has_tensor_copies=True),
    "sm_100": Facts((16, 8, 32), has_tensor_copies=True),
    "sm_120": Facts((16, 8, 32), has_tensor_copies=True),
}
# In SASS and in PTX, what marks the loops that start products, load tensor memory, and start copies.
_ROLE_MARKS = (
    r"UTC.MMA|tcgen05\.mma",
    r"LDTM|tcgen05\.ld",
    r"UTMALDG|cp\.async\.bulk\.tensor\S*global\.mbarrier",
)


@dataclass(frozen=True)
class Figures:
    """The static figures of one contender's kernel for one chip."""

    target: str
    contender: str
    configuration: str
    resources: Resources
    shared_bytes: int
    main_loop: InstructionMix
    per_matrix_instruction: float
    kernel_seconds: float
    # These two are known only of ours.
    operator_seconds: float | None = None
    bank_conflict_cycles: int | None = None

    @property
    def spills(self) -> int:
        return self.resources.spills

    def kernel_cells(self) -> dict[str, object]:
        return {
            "Configuration": self.configuration,
            "Registers": self.resources.vector_registers,
            "Spills": self.spills,
            "LDS KiB": f"{self.shared_bytes / 1024:.0f}",
            "Conflicts": self.bank_conflict_cycles,
        }

    def loop_cells(self) -> dict[str, object]:
        counts = {name.capitalize(): self.main_loop.classes[name] for name in CLASSES}
        return {**counts, "Ratio": f"{self.per_matrix_instruction:.2f}"}

    def time_cells(self) -> dict[str, object]:
        whole = self.operator_seconds and f"{self.operator_seconds:.2f}"
        return {"Kernel": f"{self.kernel_seconds:.2f}", "Whole operator": whole}


def facts_of(target: GpuTarget) -> Facts:
    """Look a chip up. One without published figures is normalised to its own FP8 matrix instruction."""
    return _FACTS.get(target.name) or Facts(target.matrix_atom(tz.float8_e4m3fn).shape)


def _all_roles(listing: Listing, tile: tuple[int, int], waves: Sequence[int]) -> InstructionMix:
    """Count a whole workgroup's instructions for one K block, where products go to tensor memory.

    `waves` run each of the loops of `_ROLE_MARKS`, which may be one loop. One wave starts the products.
    """
    counts: dict[Block, int] = {}
    marked = [
        {block for block in listing.blocks if any(re.match(mark, each.opcode) for each in block.instructions)}
        for mark in _ROLE_MARKS
    ]
    for blocks, count in zip(marked, waves, strict=True):
        loop = min((each.blocks for each in listing.loops if each.blocks & blocks), key=len, default=())
        counts |= {block: 1 if block in marked[0] else count for block in loop}
    mix = listing.mix(each for block, count in counts.items() for each in block.instructions * count)
    if mix.classes["matrix"] != tile[0] // TENSOR_ROWS * BLOCK_K // K_BYTES:
        raise RuntimeError(f"a GEMM's loop has {mix.classes['matrix']} products, and so is not one K block")
    return replace(mix, multiply_adds=prod(tile) * BLOCK_K)


def _main_loop(
    target: GpuTarget, binary: Binary | TritonBinary, tile: tuple[int, int], waves: Sequence[int]
) -> tuple[InstructionMix, float]:
    """Return a kernel's main loop, and its instructions for each normalised matrix instruction."""
    if target.tensor_atoms:
        listing = target.backend.listing(binary.code, binary.assembly)
        loop = _all_roles(listing, tile, waves) if listing else None
    else:
        loop = target.backend.main_loop(binary.code, binary.assembly)
    ratio = loop.per_matrix_instruction(facts_of(target).shape) if loop else None
    if loop is None or ratio is None:
        raise RuntimeError(f"a GEMM for {target.name} has no loop with matrix instructions")
    return loop, ratio


@tz.function
def _matrices(x: tz.Tensor, x_scale: tz.Tensor, w: tz.Tensor, w_scale: tz.Tensor) -> tuple[Matrix, Matrix]:
    return (
        Matrix(x, x_scale, _X_SCHEME, None, x.shape[0], x.shape[1]),
        Matrix(w, w_scale, _W_SCHEME, None, w.shape[0], w.shape[1]),
    )


@tz.program
def _one_configuration(
    x: tz.Tensor,
    x_scale: tz.Tensor,
    w: tz.Tensor,
    w_scale: tz.Tensor,
    out: tz.Tensor,
    config: tz.Const[Config],
) -> None:
    launch_gemm(*_matrices(x, x_scale, w, w_scale), Epilogue(out, None), config)


def _kinds(dtype: DType) -> dict[str, Kind]:
    dtypes = {"x": dtype, "x_scale": tz.float32, "w": dtype, "w_scale": tz.float32, "out": tz.bfloat16}
    return {name: signature_of(each, 2, True) for name, each in dtypes.items()}


def _small_problem(config: Config, dtype: DType) -> tuple[object, ...]:
    """Return arguments that fill one cluster's tiles, with enough K to go round all the stages."""
    m, n = config.block_m * config.cluster[0], config.block_n * config.cluster[1]
    k = BLOCK_K * (config.stages + 2)
    x, w = (np.ones((rows, k), numpy_dtype(dtype)) for rows in (m, n))
    x_scale = np.ones(_X_SCHEME.scale_shape(x.shape), np.float32)
    w_scale = np.ones(_W_SCHEME.scale_shape(w.shape), np.float32)
    return x, x_scale, w, w_scale, np.empty((m, n), numpy_dtype(tz.bfloat16)), config


def _compile_ours(target: GpuTarget, config: Config, dtype: DType) -> tuple[Binary, float]:
    """Time what a first launch does: all of the configuration's kernels are traced, and one is built."""
    kinds = _kinds(dtype) | {"config": Constant(config)}
    key = CompileKey(_one_configuration, kinds, _one_configuration.trace_body)
    start = time.perf_counter()
    program = key.trace(target)
    # Where a pipeline can take TMA, it is the specialised variant that runs, and that comes first.
    lower_program(program, target, host_target(), variants=int(target.has_tma and not config.is_persistent))
    traced = next(each for each in program.with_kernels() if each.name == gemm_kernel.symbol)
    kernel = lower_kernel(traced, target)
    binary = build(kernel, target.with_workgroup(kernel.threads))
    return binary, time.perf_counter() - start


def _bank_conflict_cycles(target: GpuTarget, config: Config, dtype: DType) -> int:
    with tz.simulate(target.name) as simulation:
        _one_configuration(*_small_problem(config, dtype))
    return sum(line.lost_cycles for line in simulation.bank_conflicts if line.is_in_loop)


def _configs(target: GpuTarget, precision: str) -> list[Config]:
    """Trace `linear`'s choice of configurations."""
    found: list[Config] = []

    def choose(arguments: dict[str, Any]) -> None:
        *operands, out = arguments.values()
        found.extend(gemm_configs(*_matrices(*operands), out, precision))

    CompileKey(_one_configuration, _kinds(tz.float8_e4m3fn), choose).trace(target)
    return found


def chosen_config(target: GpuTarget, precision: str = "exact") -> Config:
    return next(each for each in _configs(target, precision) if (each.max_m or PROBLEM[0]) >= PROBLEM[0])


def _warm_up(target: GpuTarget) -> None:
    """Load LLVM and the tools, on a kernel that is not measured."""
    _compile_ours(target, _configs(target, "exact")[0], tz.float8_e4m3fn)


def _measure_ours(target: GpuTarget, contender: str, *, is_fnuz: bool, precision: str = "exact") -> Figures:
    dtype = tz.float8_e4m3fnuz if is_fnuz else tz.float8_e4m3fn
    config = chosen_config(target, precision)
    binary, kernel_seconds = _compile_ours(target, config, dtype)
    start = time.perf_counter()
    program, arguments = linear_call(LinearOptions(fnuz=is_fnuz))
    Compilation(program, {**arguments, "fast": precision == "fast"}, target).link()
    operator_seconds = time.perf_counter() - start
    roles = 1, config.threads // target.wave_size, PRODUCERS // target.wave_size
    waves = f"{config.threads // target.wave_size}" + " and a producer" * config.is_persistent
    return Figures(
        target.name,
        contender,
        f"{config.block_m}x{config.block_n}x{BLOCK_K}, waves {waves}, stages {config.stages}",
        binary.resources,
        binary.shared_bytes,
        *_main_loop(target, binary, config[1:3], roles),
        kernel_seconds,
        operator_seconds,
        _bank_conflict_cycles(target, config, dtype),
    )


class TritonConfig(NamedTuple):
    waves: int
    stages: int
    block_m: int = TILE
    descriptors: bool = False


def compile_triton(target: GpuTarget, config: TritonConfig) -> TritonBinary:
    from terrazzo.bench.triton_kernels import block_scaled_gemm

    codes = tz.float8_e4m3fnuz if facts_of(target).is_fnuz else tz.float8_e4m3fn
    codes = facts_of(target).as_bytes or codes
    tensors = [np.empty(0, numpy_dtype(each)) for each in (codes, codes, tz.float32, tz.float32, tz.bfloat16)]
    arguments = *tensors, *PROBLEM, PROBLEM[2] // TILE, config.block_m, TILE, config.descriptors
    options = {"num_warps": config.waves, "num_stages": config.stages}
    return cross_compile(
        block_scaled_gemm, arguments, target, **options, **_TRITON_OPTIONS.get(target.backend.name, {})
    )


def _triton_figures(target: GpuTarget, config: TritonConfig) -> Figures:
    binary = compile_triton(target, config)
    copies = ", tensor copies" if config.descriptors else ""
    return Figures(
        target.name,
        "triton",
        f"{config.block_m}x{TILE}x{TILE}, waves {config.waves}, stages {config.stages}{copies}",
        binary.resources,
        binary.shared_bytes,
        *_main_loop(target, binary, (config.block_m, TILE), [config.waves] * len(_ROLE_MARKS)),
        binary.seconds,
    )


def _measure_triton(target: GpuTarget, our_longest: int) -> Figures:
    """Try Triton's configurations, up to our tile's size; keep the fewest spills, then instructions."""
    compile_triton(target, TritonConfig(4, 1, block_m=32))  # loads the back end
    descriptors = (False, True) if facts_of(target).has_tensor_copies else (False,)
    choices = product(WAVES, STAGES, sorted({TILE, our_longest}), descriptors)
    tried = [_triton_figures(target, TritonConfig(*each)) for each in choices]
    fitting = [each for each in tried if each.shared_bytes <= target.shared_bytes]
    return min(fitting, key=lambda each: (each.spills, each.per_matrix_instruction))


def _measure_gemm(target: GpuTarget, has_peer: bool) -> tuple[list[Figures], Iterator[Goal]]:
    _warm_up(target)
    is_fnuz = facts_of(target).is_fnuz
    measured = [_measure_ours(target, "terrazzo", is_fnuz=is_fnuz)]
    if has_short_fp8_sums(target):  # Triton's sums are short too, so these are the figures to judge
        fast = _measure_ours(target, "terrazzo, fast", is_fnuz=is_fnuz, precision="fast")
        measured = [fast, replace(measured[0], contender="terrazzo, exact")]
    if is_fnuz:
        measured.append(_measure_ours(target, "terrazzo, e4m3fn", is_fnuz=False))
    peer = _measure_triton(target, max(chosen_config(target, "fast")[1:3])) if has_peer else None
    return [*measured, *filter(None, [peer])], judge(measured[0], peer)


def _kernel_names(listed: str | None) -> list[str]:
    usual = [FP8_GEMM, *CASES]
    names, known = usual if listed in (None, "all") else split_list(str(listed)), [*usual, other_gemms.NAME]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"--op has {unknown[0]!r}; with --gpus it should list some of {', '.join(known)}")
    return names


def run(options: Options, progress: Progress) -> Report:
    assembled = [name for name, chip in CHIPS.items() if "asm" in chip.backend.stages]
    names, peers = assembled if options.gpus == "all" else split_list(str(options.gpus)), options.peers
    targets = [chip_named(name, "an item of --gpus") for name in names]
    if others := [name for name in names if name not in assembled]:
        raise ValueError(f"{others[0]} has no instructions to count; --gpus takes {', '.join(assembled)}")
    kernels = _kernel_names(options.op)
    if peers not in (None, "triton", "none"):
        raise ValueError(f"--peers is {peers!r}; with --gpus it should be triton or none")
    versions = {"terrazzo": terrazzo_version()}
    versions |= {each.backend.driver or each.backend.name: each.backend.toolchain() for each in targets}
    has_triton = peers != "none" and is_installed("triton")
    skipped = [] if has_triton or peers == "none" else ["triton is not installed: pip install triton"]
    if has_triton:
        versions["triton"] = version("triton")
    figures: list[Figures] = []
    goals: list[Goal] = []
    rows: list[counts.Row] = []
    gemms: list[other_gemms.Count] = []
    for target in targets:
        has_peer = has_triton and target.backend.name in TRITON_BACKENDS
        if FP8_GEMM in kernels:
            progress(f"{target.name}: {FP8_GEMM}")
            measured, judged = _measure_gemm(target, has_peer)
            figures += measured
            goals += judged
        if other_gemms.NAME in kernels:
            progress(f"{target.name}: {other_gemms.NAME}")
            gemms += other_gemms.measure(target, facts_of(target).shape, has_peer)
        if examples := [name for name in kernels if name in CASES]:
            rows += counts.measure(examples, target, has_peer, progress)
    counted = counts.report(rows)
    data = {"static": True, "problem": PROBLEM, "versions": versions, "figures": figures, "skipped": skipped}
    sections = [*describe(figures, versions, skipped), *counted.sections]
    if gemms:
        data, goals = {**data, other_gemms.NAME: gemms}, [*goals, *other_gemms.judge(gemms)]
        sections.append(other_gemms.table(gemms))
    return Report([*goals, *counted.goals], {**data, **counted.data}, sections, counted.is_correct)


def describe(figures: Sequence[Figures], versions: dict[str, str], skipped: list[str]) -> list[Table | str]:
    tools = "; ".join(f"{name}: {version}" for name, version in versions.items())
    heading = "\n".join(["Static figures and emulated counts. Nothing here ran on a GPU.", tools, *skipped])
    if not figures:
        return [heading]
    shapes = {one.target: "x".join(map(str, facts_of(CHIPS[one.target]).shape)) for one in figures}
    lines = [
        "Block-scaled FP8 GEMM, f32 scales, M = {}, N = {}, K = {}.".format(*PROBLEM),
        "Ratio: the main loop's instructions for each matrix instruction of the shape "
        + ", ".join(f"{shape} ({target})" for target, shape in shapes.items())
        + ". Conflicts: cycles lost in loops, in a small simulated problem.",
        *["With tensor memory, the loop is that of every wave of every role together."]
        * any(CHIPS[name].tensor_atoms for name in shapes),
    ]

    def table(title: str, cells: Callable[[Figures], dict[str, object]], labels: int = 2) -> Table:
        rows = [(one.target, one.contender, *cells(one).values()) for one in figures]
        return Table(title, ("Target", "Contender", *cells(figures[0])), rows, labels, is_grouped=True)

    return [
        heading,
        "\n".join(lines),
        table("Kernels", Figures.kernel_cells, labels=3),
        table("Main loop", Figures.loop_cells),
        table("Seconds to compile", Figures.time_cells),
    ]


def judge(own: Figures, peer: Figures | None) -> Iterator[Goal]:
    """Judge one chip's figures. A goal is undecided without the peer that it names."""

    def at_most(name: str, whose: str, value: float, limit: float | None, unit: str = "") -> Goal:
        against = "" if limit is None else f" against {limit:.2f}{unit}"
        met = None if limit is None else value <= limit
        return Goal(name, own.target, f"at most {whose}", value, f"{value:.2f}{unit}{against}", met)

    lost, ratio = own.bank_conflict_cycles, own.per_matrix_instruction
    yield Goal("Spills", own.target, "none", own.spills, f"{own.spills} registers", not own.spills)
    yield Goal("Bank conflicts in the loop", own.target, "none", lost, f"{lost} cycles", lost == 0)
    name = "Instructions a matrix instruction"
    yield at_most(name, "Triton's", ratio, peer.per_matrix_instruction if peer else None)
    if flydsl := facts_of(CHIPS[own.target]).flydsl:
        yield at_most(name, "FlyDSL's", ratio, flydsl)
    yield at_most("Compile time", "Triton's", own.kernel_seconds, peer.kernel_seconds if peer else None, " s")
