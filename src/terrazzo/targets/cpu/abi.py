"""The native interface of a program, and what differs between CPU architectures.

A program is `int32 f(context *, const uint64 *arguments)`. Each parameter takes the low bytes of one slot;
a tensor is a pointer, then its sizes, then its strides in elements.
It returns 0, or 1 + an index into `ir.spec.ERRORS` with the text in the context's `message`.
Where a device runs the kernels, the program sets `status` to DEVICE_FAILED before it calls `workers`,
`allocate` or `launch`, and returns that unless the service has cleared it.
"""

import ctypes

from terrazzo.targets.llvm.codegen import Machine

ENTRY_SYMBOL = "terrazzo_program"
MESSAGE_BYTES = 1024
DEVICE_FAILED = -1


class Context(ctypes.Structure):
    """All that a program knows of its caller, who may keep more state after these fields."""

    _fields_ = (
        ("parallel_for", ctypes.c_void_p),  # (context, task, data, count); task(context, data, begin, end)
        ("workers", ctypes.c_void_p),  # (context) -> int64
        ("allocate", ctypes.c_void_p),  # (context, bytes, name) -> memory aligned to 64 bytes, or null
        ("release", ctypes.c_void_p),  # (context): frees all that was allocated
        ("print", ctypes.c_void_p),  # (context, JSON list of text and [dtype, shape, format], values)
        ("launch", ctypes.c_void_p),  # (context, kernel's number, slots of the grid and the arguments)
        ("stream", ctypes.c_void_p),  # where a device's launches are queued; null on the CPU
        ("status", ctypes.c_int64),
        ("message", ctypes.c_char * MESSAGE_BYTES),
    )


CONTEXT_TYPE = f"%context = type {{ptr, ptr, ptr, ptr, ptr, ptr, ptr, i64, [{MESSAGE_BYTES} x i8]}}"
CONTEXT_FIELDS = [field[0] for field in Context._fields_]

# Kernels run with IEEE defaults whatever the thread has set, such as flush-to-zero: otherwise subnormals
# would be lost, and results would depend on which thread took which workgroup.
_FLOAT_MODES = {
    "x86_64": """
define internal i64 @swap_float_mode(i64 %mode) alwaysinline #0 {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %old = load i32, ptr %slot
  %new = trunc i64 %mode to i32
  store i32 %new, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  %wide = zext i32 %old to i64
  ret i64 %wide
}""",
    "aarch64": """
define internal i64 @swap_float_mode(i64 %mode) alwaysinline #0 {
entry:
  %old = call i64 @llvm.aarch64.get.fpcr()
  %same = icmp eq i64 %old, %mode
  br i1 %same, label %done, label %set
set:
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  br label %done
done:
  ret i64 %old
}""",
}
DEFAULT_FLOAT_MODE = {"x86_64": 0x1F80, "aarch64": 0}
SPIN_HINT = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.isb(i32 15)"}


def prelude(machine: Machine) -> str:
    """What every CPU module starts with."""
    widths = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
    # With 64-byte registers a tile's copy is so short a loop that a call of memcpy takes longer.
    copies = ' "no-builtin-memcpy"' if "avx512f" in machine.features else ""
    attributes = f"attributes #0 = {{nounwind {widths}{copies}}}"
    return "\n".join([CONTEXT_TYPE, attributes, _FLOAT_MODES[machine.architecture]])
