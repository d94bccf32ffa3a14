"""The calling convention of compiled programs. native/runtime.h declares it for C.

A program is `int32 f(context *, const uint64 *slots)`. Each parameter takes the low bytes of one slot;
a tensor is a pointer, then its sizes, then its strides in elements.
A program returns 0, or 1 + an index into `ERRORS` with the text in the context's `message`.
Where a device runs the kernels, the program sets `status` to DEVICE_FAILED before it calls `workers`,
`allocate` or `launch`, and returns that unless the service has cleared it.
"""

import ctypes

ENTRY_SYMBOL = "terrazzo_program"
MESSAGE_BYTES = 1024
# A kernel that fails on a GPU leaves the number of its failure, and its message's values, in this many words.
ERROR_RECORD_WORDS = 32
ERRORS: tuple[type[Exception], ...] = (ValueError, IndexError, ZeroDivisionError, AssertionError, MemoryError)
# Statuses that only the runtime gives.
DEVICE_FAILED, PYTHON_FAILED, NOT_QUEUED, FORKED = -1, -2, -3, -4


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
