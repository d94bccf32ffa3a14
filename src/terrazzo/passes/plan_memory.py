"""Places a kernel's shared and private memory."""

from terrazzo.ir.nodes import Function
from terrazzo.lang.errors import CompileError

ALIGNMENT = 64
MAX_SCRATCH_BYTES = 64 << 20
# Small arrays go on the stack, where LLVM can turn them into registers. The budget suits any thread's stack.
_SMALL_BYTES = 1024
_STACK_BYTES = 16 << 10


def plan_memory(function: Function) -> None:
    """Gives each large allocation an `offset` in one block, whose size the report gets as "scratch_bytes"."""
    on_stack = in_block = 0
    for op in function.body.walk():
        if op.name != "alloc":
            continue
        size = -(-op.attrs["size"] * op.result.type.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        if size <= _SMALL_BYTES and on_stack + size <= _STACK_BYTES:
            on_stack += size
            continue
        op.attrs["offset"] = in_block
        in_block += size
        if in_block > MAX_SCRATCH_BYTES:
            raise CompileError(
                f"tiles, shared and private memory take more than {MAX_SCRATCH_BYTES >> 20} MiB a workgroup; "
                "use smaller blocks, or tz.workspace",
                op.location,
            )
    function.report["scratch_bytes"] = in_block
