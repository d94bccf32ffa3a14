"""Cross-compiles the Triton GEMM in several configurations, and keeps the best."""

import os
import tempfile
import time
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

from terrazzo.bench.gpu.figures import FACTS, PROBLEM, Figures, normalised
from terrazzo.bench.packages import load
from terrazzo.targets.amd import toolchain as amd
from terrazzo.targets.gpu.report import main_loop_of
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.nvidia import toolchain as nvidia

TILE = 128
WAVES, STAGES = (4, 8), (2, 3)


class Options(NamedTuple):
    waves: int
    stages: int
    tokens: int = TILE
    descriptors: bool = False


def compile_kernel(target: GpuTarget, options: Options) -> tuple[Any, float]:
    """Triton's compiled kernel, and the time that it took with an empty cache."""
    triton = load("triton")
    from terrazzo.bench.gpu.triton_kernel import KERNEL

    is_amd, codes = target.vendor == "amd", "*fp8e4b8" if FACTS[target.name].is_fnuz else "*fp8e4nv"
    pointers, sizes = (codes, codes, "*fp32", "*fp32", "*bf16"), (*PROBLEM, PROBLEM[2] // TILE)
    types = (*pointers, *["i32"] * len(sizes), *["constexpr"] * 3)
    # What Triton's launcher finds out about these arguments: alignment, and on AMD a size under 2 GiB.
    aligned, small = ["tt.divisibility", 16], ["tt.pointer_range", 32]
    hints = {(at,): [aligned, small] if is_amd else [aligned] for at in range(len(pointers))}
    hints |= {(at,): [aligned] for at, size in enumerate(sizes, len(pointers)) if size % 16 == 0}
    constants = {"TOKENS": options.tokens, "TILE": TILE, "DESCRIPTORS": options.descriptors}
    chip = ("hip", target.name) if is_amd else ("cuda", int(target.name.removeprefix("sm_")))
    settings = {"num_warps": options.waves, "num_stages": options.stages}
    settings |= {"matrix_instr_nonkdim": 16} if is_amd else {}
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TRITON_CACHE_DIR=cache, TRITON_DEFAULT_FP_FUSION="1"),
    ):
        start = time.perf_counter()
        source = triton.compiler.ASTSource(
            KERNEL, dict(zip(KERNEL.arg_names, types, strict=True)), constants, hints
        )
        kernel = triton.compile(source, triton.backends.compiler.GPUTarget(*chip, target.wave_size), settings)
        return kernel, time.perf_counter() - start


def _figures(target: GpuTarget, options: Options) -> Figures:
    kernel, seconds = compile_kernel(target, options)
    if target.vendor == "amd":
        code, assembly = kernel.asm["hsaco"], kernel.asm["amdgcn"]
        resources = amd.resources_of(assembly)
    else:  # Triton does not keep what ptxas says
        code, assembly = kernel.asm["cubin"], kernel.asm["ptx"]
        with_wgmma = replace(target, machine=replace(target.machine, cpu=f"{target.machine.cpu}a"))
        resources = nvidia.assemble(assembly, with_wgmma)[1]
    copies = ", tensor copies" if options.descriptors else ""
    return Figures(
        target.name,
        "triton",
        f"{options.tokens}x{TILE}x{TILE}, waves {options.waves}, stages {options.stages}{copies}",
        resources,
        kernel.metadata.shared,
        *normalised(main_loop_of(code, assembly, target), target.name),
        seconds,
    )


def measure(target: GpuTarget, our_tokens: int) -> Figures:
    """It may take our tile too. Of the configurations that fit: the fewest spills, then instructions."""
    compile_kernel(target, Options(4, 1, tokens=32))  # loads the back end
    descriptors = (False, True) if FACTS[target.name].has_tensor_copies else (False,)
    choices = product(WAVES, STAGES, sorted({TILE, our_tokens}), descriptors)
    tried = [_figures(target, Options(*each)) for each in choices]
    fitting = [each for each in tried if each.shared_bytes <= target.shared_bytes]
    return min(fitting, key=lambda each: (each.spills, each.per_matrix_instruction))
