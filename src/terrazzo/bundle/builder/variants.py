"""One program, compiled for one set of argument types and constants, and for one flavour of a target."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from terrazzo.bundle.builder.native import Linker
from terrazzo.bundle.builder.targets import Flavour
from terrazzo.bundle.store import manifest
from terrazzo.bundle.store.manifest import UNVERIFIED, sha256
from terrazzo.host import cache
from terrazzo.host.runtime import default_float_mode
from terrazzo.ir.effects import global_accesses, written_parameters
from terrazzo.ir.nodes import Function
from terrazzo.ir.printer import print_function
from terrazzo.lang.errors import CompileError
from terrazzo.passes import lower_program, lower_to_threads
from terrazzo.runtime.device_kernels import AnyTarget, DeviceKernel
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.targets.cpu.lowering import emit_module, emit_offloaded
from terrazzo.targets.gpu.binary import Binary
from terrazzo.targets.llvm.emitter import string_text
from terrazzo.verify.binaries import check_hazards

_LAUNCH_ROW = "{ptr, ptr, i64, i64, i64, i64, i64, i64, i64, ptr}"


class VerificationError(Exception):
    """A test case failed, or the checker found a hazard."""


class CompiledVariant:
    """A variant, compiled as the JIT would and then linked. `record` is its entry in the manifest."""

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
            "options": json.loads(json.dumps(chip.backend.options())),
            "verified": UNVERIFIED,
            "tests": [],
            "binaries": [],
        }
        if chip.is_gpu:
            lower_program(program, chip, flavour.host, variants=1)
            self.kernels = [DeviceKernel.of(each, chip) for each in program.with_kernels()[:-1]]
        else:
            self.kernels = [DeviceKernel.of(each, chip) for each in program.with_kernels()[:-1]]
            lower_to_threads(program, chip, flavour.host)
        functions = program.with_kernels()
        self.host_writes = bool(global_accesses(program, only_writes=True))
        launched = [self._add_kernel(each) for each in self.kernels if chip.is_gpu]
        texts: list[manifest.Binary] = []
        if chip.is_gpu:
            names = [Path(each["file"]).name for each in launched]
            if drivers := " ".join(chip.backend.oldest_drivers()):
                texts = [self._add_ptx(each.binary) for each in self.kernels]
                names = [
                    f"{name} {Path(each['file']).name} {drivers}"
                    for name, each in zip(names, texts, strict=True)
                ]
            self.text = emit_offloaded(program, flavour.host) + _launch_table(self.kernels, names)
        else:
            self.text = emit_module(program, flavour.host)
        code = linker.program(self.text, flavour.host.machine, flavour.platform)
        scratch = 0 if launched else max(each.report["scratch_bytes"] for each in functions)
        own = self._add(code, flavour.platform.suffix, {"scratch_bytes": scratch})
        self.record["binaries"] = [own, *{each["file"]: each for each in launched + texts}.values()]
        self._kernel_files = [
            (n, each["file"]) for files in (launched, texts) for n, each in enumerate(files)
        ]
        self.launches: set[int] = set()  # the numbers of the kernels that have run
        self.bypassed: set[int] = set()  # of specialised kernels whose general one, the next, runs instead

    def prefer_general(self) -> bool:
        """Have later calls launch each general kernel that only its specialised one has run for, if any."""
        self.bypassed = {n for n in self.launches if self.kernels[n].variant and n + 1 not in self.launches}
        return bool(self.bypassed)

    def passed(self, test: str) -> None:
        how = self.flavour.verification
        self.record.update({"verified": how, "tests": [test]})
        ran = {file for number, file in self._kernel_files if number in self.launches}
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

    def _add_ptx(self, binary: Binary) -> manifest.Binary:
        record = self._add(binary.assembly.encode(), "ptx", {})
        record["symbol"] = f"{binary.symbol}.ptx"
        return record

    def _add_kernel(self, kernel: DeviceKernel) -> manifest.Binary:
        binary = kernel.binary
        launch = {
            "threads": binary.threads,
            "cluster": [*binary.cluster],
            "shared_bytes": binary.shared_bytes,
        }
        record = self._add(binary.code, kernel.target.backend.suffix, asdict(binary.resources) | launch)
        record["symbol"] = binary.symbol
        if verdict := _hazard_verdict(binary.code, kernel.target):
            record["hazards"] = verdict
        return record


def _hazard_verdict(code: bytes, target: AnyTarget) -> str | None:
    """The checker's verdict on a binary, or None if no checker knows the target."""
    key = cache.key_of("hazards", sha256(code), cache.package_key())
    if (verdict := cache.read("index", key)) is None:
        if (report := check_hazards(code, target)) is None:
            return None
        if report.findings:
            raise VerificationError(report.refusal())
        cache.write("index", key, verdict := report.verdict.encode())
    return verdict.decode()


def _source_hash(program: Function) -> str:
    """Hash the files that a program's lines come from. Refuses `tz.print`, which a bundle cannot run."""
    files = set()
    for op in (op for function in program.with_kernels() for op in function.body.walk()):
        if op.name == "print":
            raise CompileError("a bundle cannot print; remove tz.print", op.location)
        where = op.location
        while where is not None:
            files.add(where.file)
            where = where.caller
    return sha256("".join(sorted(sha256(Path(file).read_bytes()) for file in files)).encode())


def _launch_table(kernels: Sequence[DeviceKernel], files: Sequence[str]) -> str:
    """The LLVM text of `terrazzo_launches`, which library.c reads. `files` is each kernel's `file`."""
    constants: list[str] = []

    def constant(text: str) -> str:
        constants.append(f"@launches.{len(constants)} = private constant {text}")
        return f"ptr @launches.{len(constants) - 1}"

    rows = []
    for kernel, file in zip(kernels, files, strict=True):
        kernel.check_parameters()
        binary = kernel.binary
        sites = [
            f"{{i64, ptr}} {{i64 {status}, {constant(string_text(text))}}}"
            for status, text in kernel.failures
        ]
        counts = kernel.parameters | kernel.tensor_maps << 32  # two int32
        numbers = counts, kernel.threads, *kernel.cluster, binary.dynamic_shared_bytes, len(sites)
        fields = [constant(string_text(text)) for text in (file, binary.symbol)]
        fields += [
            *(f"i64 {each}" for each in numbers),
            constant(f"[{len(sites)} x {{i64, ptr}}] [{', '.join(sites)}]"),
        ]
        rows.append(f"{_LAUNCH_ROW} {{{', '.join(fields)}}}")
    array = f"[{len(rows)} x {_LAUNCH_ROW}]"
    table = f"{{i64, {array}}} {{i64 {len(rows)}, {array} [{', '.join(rows)}]}}"
    return "\n".join(["", *constants, f"@terrazzo_launches = constant {table}"])
