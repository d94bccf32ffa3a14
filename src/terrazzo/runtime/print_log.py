"""The host's end of `tz.print` on a GPU: formats the log that `targets.gpu.target` describes."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from itertools import accumulate

from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.jit.printing import shown_text
from terrazzo.targets.gpu.target import PRINT_LOG_BYTES, print_entry

_word = ctypes.c_uint64.from_address


def show_print_log(address: int, kernels: Iterable[DeviceKernel]) -> None:
    """Print what these kernels have written to the log at `address`, and empty it. They must have ended."""
    if not (wanted := _word(address).value):
        return
    ops = (op for kernel in kernels if kernel.prints for op in kernel.function.body.walk())
    entries = {each.tag: each for each in (print_entry(op) for op in ops if op.name == "print")}
    at, size, texts = address + 8, min(wanted, PRINT_LOG_BYTES - 8), []
    # An entry that did not fit has left its tag zero.
    while at < address + 8 + size and (entry := entries.get(_word(at).value)):
        _, *fields, at = accumulate(entry.sizes, initial=at)
        texts.append(shown_text(entry.parts, fields))
    ctypes.memset(address, 0, 8 + size)
    print("".join(texts), end="", flush=True)
    if wanted > size:
        print(
            f"terrazzo: tz.print dropped the rest of its output: it took {wanted:,} bytes of values, and a "
            f"GPU's log holds {PRINT_LOG_BYTES:,}; print from fewer threads or workgroups",
            file=sys.stderr,
        )
