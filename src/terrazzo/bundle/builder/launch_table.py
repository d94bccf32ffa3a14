"""Describes a GPU program's kernels as LLVM constants, which bundle/native/library.c reads."""

from collections.abc import Sequence

from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.targets.llvm.emitter import string_text

_KERNEL = "{ptr, ptr, i64, i64, i64, i64, i64, i64, i64, ptr}"


def launch_table(kernels: Sequence[DeviceKernel], files: Sequence[str]) -> str:
    """Return the LLVM text of `terrazzo_launches`. `files` names each kernel's binary."""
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
        numbers = kernel.parameters, kernel.threads, *kernel.cluster, binary.dynamic_shared_bytes, len(sites)
        fields = [constant(string_text(text)) for text in (file, binary.symbol)]
        fields += [
            *(f"i64 {each}" for each in numbers),
            constant(f"[{len(sites)} x {{i64, ptr}}] [{', '.join(sites)}]"),
        ]
        rows.append(f"{_KERNEL} {{{', '.join(fields)}}}")
    array = f"[{len(rows)} x {_KERNEL}]"
    table = f"@terrazzo_launches = constant {{i64, {array}}} {{i64 {len(rows)}, {array} [{', '.join(rows)}]}}"
    return "\n".join(["", *constants, table])
