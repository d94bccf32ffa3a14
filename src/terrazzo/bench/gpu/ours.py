"""Terrazzo's block-scaled GEMM, in the configuration that the benchmark's problem takes."""

import time

import numpy as np

import terrazzo as tz
from terrazzo.bench.gpu.figures import PROBLEM, Figures, normalised
from terrazzo.bundle.compiling.compilation import Compilation
from terrazzo.bundle.compiling.operators import LinearOptions, linear_call
from terrazzo.formats import SCHEMES
from terrazzo.formats.dtypes import DType
from terrazzo.host.tensors import numpy_dtype, signature_of
from terrazzo.ops.gemm.gpu.configs import CONFIGS, Config
from terrazzo.ops.gemm.gpu.kernel import multiply_tiles, multiply_with
from terrazzo.ops.gemm.operands import DEPTH, Matrix, Output
from terrazzo.passes import lower_to_threads
from terrazzo.runtime.jit.compile_key import Constant, Kind, Request
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.gpu.binary import Binary, build
from terrazzo.targets.gpu.report import main_loop_of
from terrazzo.targets.gpu.target import GpuTarget

_X_SCHEME, _W_SCHEME = SCHEMES["fp8-group128"], SCHEMES["fp8-block128"]


@tz.program
def _one_configuration(
    x: tz.Tensor,
    x_scale: tz.Tensor,
    w: tz.Tensor,
    w_scale: tz.Tensor,
    out: tz.Tensor,
    config: tz.Const[Config],
) -> None:
    tokens = Matrix(x, x_scale, _X_SCHEME, None, x.shape[0], x.shape[1])
    weights = Matrix(w, w_scale, _W_SCHEME, None, w.shape[0], w.shape[1])
    multiply_with(tokens, weights, Output(out, None), config)


def _small_problem(config: Config, dtype: DType) -> tuple[object, ...]:
    """One cluster's tiles, and enough steps to go round all the stages."""
    m, n = config.tokens * config.cluster[0], config.rows * config.cluster[1]
    k = DEPTH * (config.stages + 2)
    x, w = (np.ones((rows, k), numpy_dtype(dtype)) for rows in (m, n))
    x_scale = np.ones(_X_SCHEME.scale_shape(x.shape), np.float32)
    w_scale = np.ones(_W_SCHEME.scale_shape(w.shape), np.float32)
    return x, x_scale, w, w_scale, np.empty((m, n), numpy_dtype(tz.bfloat16)), config


def _compile(target: GpuTarget, config: Config, dtype: DType) -> tuple[Binary, float]:
    """The steps of a first launch. The configuration's other kernels are traced too, but not built."""
    dtypes = {"x": dtype, "x_scale": tz.float32, "w": dtype, "w_scale": tz.float32, "out": tz.bfloat16}
    kinds: dict[str, Kind] = {name: signature_of(each, 2, True) for name, each in dtypes.items()}
    request = Request(_one_configuration, kinds | {"config": Constant(config)}, _one_configuration.trace_body)
    start = time.perf_counter()
    program = request.trace(target)
    lower_to_threads(program, target, host_target())
    (kernel,) = (each for each in program.with_kernels() if each.name == multiply_tiles.python.__name__)
    binary = build(kernel, target.with_workgroup(kernel.threads))
    return binary, time.perf_counter() - start


def _bank_conflict_cycles(target: GpuTarget, config: Config, dtype: DType) -> int:
    with tz.simulate(target.name) as simulation:
        _one_configuration(*_small_problem(config, dtype))
    return sum(line.lost_cycles for line in simulation.bank_conflicts if line.is_in_loop)


def chosen_config(target: GpuTarget) -> Config:
    configs = CONFIGS[target.name, 1, 1, 1]
    return next(each for each in configs if each.max_tokens is None or each.max_tokens >= PROBLEM[0])


def warm_up(target: GpuTarget) -> None:
    """Loads LLVM and the tools, on a kernel that is not measured."""
    _compile(target, CONFIGS[target.name, 1, 1, 1][0], tz.float8_e4m3fn)


def measure(target: GpuTarget, contender: str, *, is_fnuz: bool) -> Figures:
    dtype = tz.float8_e4m3fnuz if is_fnuz else tz.float8_e4m3fn
    config = chosen_config(target)
    binary, kernel_seconds = _compile(target, config, dtype)
    start = time.perf_counter()
    Compilation(*linear_call(LinearOptions(fnuz=is_fnuz)), target).link()
    operator_seconds = time.perf_counter() - start
    waves = config.threads // target.wave_size
    return Figures(
        target.name,
        contender,
        f"{config.tokens}x{config.rows}x{DEPTH}, waves {waves}, stages {config.stages}",
        binary.resources,
        binary.shared_bytes,
        *normalised(main_loop_of(binary.code, binary.assembly, target), target.name),
        kernel_seconds,
        operator_seconds,
        _bank_conflict_cycles(target, config, dtype),
    )
