"""The calling convention of host/abi.py in LLVM's terms, and what differs between CPU architectures."""

from terrazzo.host.abi import DEVICE_FAILED as DEVICE_FAILED  # TEMPORARY
from terrazzo.host.abi import ENTRY_SYMBOL as ENTRY_SYMBOL  # TEMPORARY
from terrazzo.host.abi import MESSAGE_BYTES as MESSAGE_BYTES  # TEMPORARY: the re-export
from terrazzo.host.abi import Context as Context  # TEMPORARY: the re-export
from terrazzo.targets.llvm.codegen import Machine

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


def prelude(machine: Machine) -> str:
    """Return the declarations that every CPU module starts with."""
    widths = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
    # With 64-byte registers a tile's copy is so short a loop that a call of memcpy takes longer.
    copies = ' "no-builtin-memcpy"' if "avx512f" in machine.features else ""
    attributes = f"attributes #0 = {{nounwind {widths}{copies}}}"
    return "\n".join([CONTEXT_TYPE, attributes, _FLOAT_MODES[machine.architecture]])
