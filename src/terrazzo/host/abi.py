"""The calling convention of compiled programs. native/runtime.h declares it for C.

A program is `int32 f(context *, const uint64 *slots)`. Each parameter takes the low bytes of one slot;
a tensor is a pointer, then its sizes, then its strides in elements.
A program returns 0, or 1 + an index into `ERRORS` with the text in the context's `message`.
Where a device runs the kernels, the program sets `status` to DEVICE_FAILED before it calls `workers`,
`allocate` or `launch`, and returns that unless the service has cleared it.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

_T = TypeVar("_T")

ENTRY_SYMBOL = "terrazzo_program"
MESSAGE_BYTES = 1024
# A kernel that fails on a GPU leaves the number of its failure, and its message's values, in this many words.
ERROR_RECORD_WORDS = 32
ERRORS: tuple[type[Exception], ...] = (ValueError, IndexError, ZeroDivisionError, AssertionError, MemoryError)
# Statuses that only the runtime gives.
DEVICE_FAILED, PYTHON_FAILED, NOT_QUEUED, FORKED = -1, -2, -3, -4
MAX_MAP_RANK = 5


@dataclass(frozen=True)
class TensorMapSlots:
    """A tensor map in a launch's last slots, as tensor_map_slots in native/launch.h. Axes go outwards."""

    COUNT: ClassVar[int] = 16  # with one to spare

    address: int
    itemsize: int
    rank: int
    swizzle: int  # its span in bytes, or 0
    columns: int  # of the box
    rows: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second axis on

    @classmethod
    def of(cls, slots: Sequence[int]) -> "TensorMapSlots":
        address, itemsize, rank, swizzle, columns, rows, *axes = slots
        sizes, strides = axes[:rank], axes[MAX_MAP_RANK:][: rank - 1]
        return cls(address, itemsize, rank, swizzle, columns, rows, tuple(sizes), tuple(strides))

    @classmethod
    def split(cls, slots: Sequence[_T], maps: int) -> tuple[Sequence[_T], list[Sequence[_T]]]:
        """Split a kernel's slots into its plain arguments, and the slots of each of its maps."""
        first = len(slots) - maps * cls.COUNT
        return slots[:first], [slots[at : at + cls.COUNT] for at in range(first, len(slots), cls.COUNT)]


class Context(ctypes.Structure):
    """The table of services that a program's caller passes. The caller may append private state."""

    _fields_ = (
        ("parallel_for", ctypes.c_void_p),  # (context, task, data, count); task(context, data, begin, end)
        ("workers", ctypes.c_void_p),  # (context) -> int64
        ("allocate", ctypes.c_void_p),  # (context, bytes, name) -> memory aligned to 64 bytes, or null
        ("release", ctypes.c_void_p),  # (context): frees all that was allocated
        ("print", ctypes.c_void_p),  # (context, JSON list of text and [dtype, shape, format], values)
        ("launch", ctypes.c_void_p),  # (context, kernel's number, slots of the grid and the arguments)
        ("stream", ctypes.c_void_p),  # the stream that the program runs on, or null
        ("status", ctypes.c_int64),
        ("message", ctypes.c_char * MESSAGE_BYTES),
    )


# A program, called with its context's address and its packed slots. The call releases the GIL.
Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p)


def error_of(status: int, message: bytes) -> Exception:
    """Return the exception that a failed program's status and message stand for."""
    if status == NOT_QUEUED:
        return MemoryError("there is no memory or no thread for a stream's work")
    if status == FORKED:
        return RuntimeError("this process was forked while the stream had work, which only its parent runs")
    kind = ERRORS[status - 1] if 0 < status <= len(ERRORS) else RuntimeError
    return kind(message.decode(errors="replace"))
