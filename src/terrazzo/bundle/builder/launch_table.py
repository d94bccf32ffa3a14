"""What a GPU program's library says of its kernels, as LLVM constants. native/gpu.c reads them."""

from collections.abc import Sequence

from terrazzo.formats.dtypes import DTYPES
from terrazzo.host.failures import Failure
from terrazzo.ir.spec import ERRORS
from terrazzo.runtime.device_kernels import DeviceKernel, Outline
from terrazzo.targets.llvm.text import string_text

MAX_PARAMETERS = 508
_STATUSES = {error.__name__: number for number, error in enumerate(ERRORS, 1)}
_KERNEL = "{ptr, ptr, i64, i64, i64, i64, i64, i64, i64, ptr}"


def launch_table(kernels: Sequence[DeviceKernel], files: Sequence[str]) -> str:
    constants: list[str] = []

    def constant(text: str) -> str:
        constants.append(f"@launches.{len(constants)} = private constant {text}")
        return f"ptr @launches.{len(constants) - 1}"

    def site(failure: Failure) -> str:
        return f"{{i64, ptr}} {{i64 {_STATUSES[failure.error]}, {constant(string_text(_message(failure)))}}}"

    rows = []
    for kernel, file in zip(kernels, files, strict=True):
        if kernel.parameters > MAX_PARAMETERS:
            raise ValueError(
                f"the arguments of {kernel.name} take {kernel.parameters} words; "
                f"on a GPU they should take at most {MAX_PARAMETERS}"
            )
        binary, sites = kernel.binary, [site(each) for each in Outline.of(kernel.function).failures]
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


def _message(failure: Failure) -> str:
    marks = (f"\1{DTYPES[name].kind[0]}{DTYPES[name].itemsize}" for name in failure.dtypes)
    return "".join(next(marks) if part is None else part.replace("\1", "?") for part in failure.parts)
