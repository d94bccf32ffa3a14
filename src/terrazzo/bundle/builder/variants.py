"""One program, compiled for one set of argument types and constants, and for one flavour of a target."""

from __future__ import annotations

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from terrazzo.bundle.builder.launch_table import launch_table
from terrazzo.bundle.builder.linking import Linker
from terrazzo.bundle.builder.targets import Flavour
from terrazzo.bundle.store import manifest
from terrazzo.bundle.store.manifest import UNVERIFIED, sha256
from terrazzo.ir.effects import global_accesses, written_parameters
from terrazzo.ir.nodes import Function
from terrazzo.ir.printer import print_function
from terrazzo.lang.core.errors import CompileError
from terrazzo.passes import lower_to_threads
from terrazzo.runtime.device_kernels import DeviceKernel, Outline
from terrazzo.runtime.jit import cache
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.runtime.jit.float_mode import default_float_mode
from terrazzo.targets.cpu.lowering import emit_module
from terrazzo.targets.cpu.offload import emit_offloaded
from terrazzo.targets.gpu.target import GpuTarget


class VerificationError(Exception):
    """A test case failed, or the checker found a hazard."""


class CompiledVariant:
    """The JIT's stages, and then a link. `record` is for the manifest, and `files` are by their paths."""

    @default_float_mode()
    def __init__(self, kernel: str, key: str, request: CompileKey, flavour: Flavour, linker: Linker) -> None:
        self.request, self.flavour, self._kernel = request, flavour, kernel
        self.files: dict[str, bytes] = {}
        chip, slots = flavour.chip, request.slots()
        self.program = program = request.trace(chip)
        self.record: manifest.Variant = {
            "flavour": flavour.name,
            "arguments": key,
            "writes": [slots[number][0] for number in written_parameters(program)],
            "source_sha256": _source_hash(program),
            "ir_sha256": sha256(print_function(program).encode()),
            "options": json.loads(json.dumps(asdict(chip.machine))),
            "verified": UNVERIFIED,
            "tests": [],
            "binaries": [],
        }
        lower_to_threads(program, chip, flavour.host)
        functions = program.with_kernels()
        self.host_writes = bool(global_accesses(program, only_writes=True))
        self.kernels = [
            DeviceKernel(Outline.of(each), chip, partial(functions.__getitem__, number))
            for number, each in enumerate(functions[:-1])
        ]
        launched = [self._add_kernel(each) for each in self.kernels if isinstance(chip, GpuTarget)]
        if isinstance(chip, GpuTarget):
            names = [Path(each["file"]).name for each in launched]
            self.text = emit_offloaded(program, flavour.host) + launch_table(self.kernels, names)
        else:
            self.text = emit_module(program, flavour.host)
        code = linker.program(self.text, flavour.host.machine, flavour.platform)
        scratch = 0 if launched else max(each.report["scratch_bytes"] for each in functions)
        own = self._add(code, flavour.platform.suffix, {"scratch_bytes": scratch})
        self.record["binaries"] = [own, *{each["file"]: each for each in launched}.values()]
        self._kernel_files = [each["file"] for each in launched]
        self.launches: set[int] = set()  # the numbers of the kernels that have run

    def passed(self, test: str) -> None:
        how = self.flavour.verification
        self.record.update({"verified": how, "tests": [test]})
        ran = {file for number, file in enumerate(self._kernel_files) if number in self.launches}
        for number, binary in enumerate(self.record["binaries"]):
            if number == 0 or binary["file"] in ran:
                binary["verified"] = how

    def _add(self, code: bytes, suffix: str, resources: dict[str, Any]) -> manifest.Binary:
        digest = sha256(code)
        path = f"{manifest.PACKAGE}/bin/{self._kernel}/{self.flavour.target}/{digest[:16]}.{suffix}"
        self.files[path] = code
        return {
            "file": path,
            "sha256": digest,
            "bytes": len(code),
            "resources": resources,
            "verified": UNVERIFIED,
        }

    def _add_kernel(self, kernel: DeviceKernel) -> manifest.Binary:
        binary = kernel.binary
        is_amd = isinstance(kernel.target, GpuTarget) and kernel.target.vendor == "amd"
        launch = {
            "threads": binary.threads,
            "cluster": [*binary.cluster],
            "shared_bytes": binary.shared_bytes,
        }
        record = self._add(binary.code, "co" if is_amd else "cubin", asdict(binary.resources) | launch)
        record["symbol"] = binary.symbol
        if is_amd:
            record["hazards"] = _hazards(binary.code)
        return record


def _hazards(code: bytes) -> str:
    from terrazzo.verify.amd.checker import check_code_object

    key = cache.key_of("hazards", sha256(code), cache.package_key())
    if (verdict := cache.read("index", key)) is None:
        report = check_code_object(code)
        if report.findings:
            raise VerificationError(report.refusal())
        cache.write("index", key, verdict := report.verdict.encode())
    return verdict.decode()


def _source_hash(program: Function) -> str:
    """Of the files that its lines come from, wherever they lie. It also refuses what a bundle cannot run."""
    files = set()
    for op in (op for function in program.with_kernels() for op in function.body.walk()):
        if op.name == "print":
            raise CompileError("a bundle cannot print; remove tz.print", op.location)
        where = op.location
        while where is not None:
            files.add(where.file)
            where = where.caller
    return sha256("".join(sorted(sha256(Path(file).read_bytes()) for file in files)).encode())
