"""Compiles a Triton kernel for a GPU that is absent, specialised as Triton's launcher would specialise it."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import terrazzo as tz
from terrazzo.bench.packages import load
from terrazzo.targets.amd.backend import resources_of
from terrazzo.targets.backend import Backend, Resources
from terrazzo.targets.gpu.target import GpuTarget


class _TritonBackend(NamedTuple):
    """How Triton is asked for one of our backends' chips, and how its output is read."""

    chip: Callable[[str], tuple[str, str | int]]
    pointer_hints: list[list[object]]  # what Triton's launcher would find out about the operands
    stages: tuple[str, str]  # the keys of the binary and of its assembly
    resources: Callable[[Any, str], Resources]  # from our backend and the assembly
    run: Callable[..., tz.verify.Run]  # emulates a TritonBinary


def _ptx_resources(backend: Any, ptx: str) -> Resources:
    """Assemble Triton's PTX again, for its own `.target`, since Triton does not keep what ptxas reports."""
    (architecture,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    theirs: Backend = replace(backend, machine=replace(backend.machine, cpu=architecture))
    return theirs.assemble({"asm": ptx})[1]


_ALIGNED, _UNDER_2_GIB = ["tt.divisibility", 16], ["tt.pointer_range", 32]
TRITON_BACKENDS = {
    "rocm": _TritonBackend(
        lambda name: ("hip", name),
        [_ALIGNED, _UNDER_2_GIB],
        ("hsaco", "amdgcn"),
        lambda backend, assembly: resources_of(assembly),
        lambda binary, *launch: tz.verify.run_code_object(binary.code, *launch),
    ),
    "cuda": _TritonBackend(
        lambda name: ("cuda", int(name.removeprefix("sm_"))),
        [_ALIGNED],
        ("cubin", "ptx"),
        _ptx_resources,
        lambda binary, *launch: tz.verify.run_ptx(binary.assembly.encode(), *launch),
    ),
}
_ELEMENTS = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e4m3fnuz": "fp8e4b8",
    "int64": "i64",
    "int32": "i32",
    "int8": "i8",
    "uint8": "u8",
}


@dataclass(frozen=True)
class TritonBinary:
    """A kernel that Triton compiled, and the seconds that it took with an empty cache."""

    code: bytes
    assembly: str
    symbol: str
    threads: int
    stages: int
    shared_bytes: int
    resources: Resources
    seconds: float
    passed: tuple[int, ...]  # which arguments are left for run time
    run: Callable[..., tz.verify.Run]

    def emulate(self, grid: Sequence[int], arguments: Sequence[Any]) -> int:
        """Run on arguments like those that it was compiled for, and return the instructions executed."""
        widths: dict[type, Any] = {int: np.int32, float: np.float32}
        values = [widths.get(type(arguments[at]), np.asarray)(arguments[at]) for at in self.passed]
        values += [None, None]  # Triton's two pointers to scratch memory
        return self.run(self, self.symbol, grid, self.threads, values, self.shared_bytes).instructions


def cross_compile(function: Any, arguments: Sequence[Any], target: GpuTarget, **options: int) -> TritonBinary:
    """Compile a `triton.jit` function for positional arguments. Arrays count as aligned and under 2 GiB."""
    triton, backend = load("triton"), TRITON_BACKENDS[target.backend.name]
    signature, constants, hints = {}, {}, {}
    for at, (parameter, value) in enumerate(zip(function.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None or (type(value) is int and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, np.ndarray):
            signature[parameter.name], hints[at,] = f"*{_ELEMENTS[value.dtype.name]}", backend.pointer_hints
        elif isinstance(value, float):
            signature[parameter.name] = "fp32"
        else:
            signature[parameter.name], hints[at,] = "i32", [] if value % 16 else [_ALIGNED]
    chip = triton.backends.compiler.GPUTarget(*backend.chip(target.name), target.wave_size)
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TRITON_CACHE_DIR=cache, TRITON_DEFAULT_FP_FUSION="1"),
    ):
        start = time.perf_counter()
        kernel = triton.compile(
            triton.compiler.ASTSource(function, signature, constants, hints), chip, options
        )
        seconds = time.perf_counter() - start
        code, assembly = (kernel.asm[stage] for stage in backend.stages)
    return TritonBinary(
        code,
        assembly,
        kernel.name,
        kernel.metadata.num_warps * target.wave_size,
        kernel.metadata.num_stages,
        kernel.metadata.shared,
        backend.resources(target.backend, assembly),
        seconds,
        tuple(at for at, kind in enumerate(signature.values()) if kind != "constexpr"),
        backend.run,
    )
