"""Places a kernel's shared and private memory."""

from terrazzo.ir.nodes import Function, Op
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target

ALIGNMENT = 64
MAX_SCRATCH_BYTES = 64 << 20
# Small arrays go on the stack, where LLVM can turn them into registers. The budget suits any thread's stack.
_SMALL_BYTES = 1024
_STACK_BYTES = 16 << 10

# Each array starts in the first bank, as swizzles expect.
SHARED_ALIGNMENT = 256
MAX_PRIVATE_BYTES = 64 << 10


class SharedMemoryError(CompileError):
    """A kernel needs more shared memory than its chip has."""


def plan_memory(function: Function, target: Target) -> None:
    if target.is_gpu and function.kind == "kernel":
        _plan_for_gpu(function, target)
    else:
        _plan_for_cpu(function)


def allocated_bytes(op: Op, alignment: int) -> int:
    size: int = op.attrs["size"] * op.result.type.dtype.itemsize
    return -(-size // alignment) * alignment


def alignment_of(alloc: Op) -> int:
    """The bytes of which a shared array's address is a multiple."""
    return int(alloc.attrs.get("align", SHARED_ALIGNMENT))


def _placing_order(alloc: Op) -> tuple[bool, int]:
    """Lasting arrays come first, the most aligned of them first, and then each role's transient ones."""
    if "transient" not in alloc.attrs:
        return False, -alignment_of(alloc)
    return True, alloc.attrs["role"].number if "role" in alloc.attrs else 0


def _plan_for_gpu(function: Function, target: Target) -> None:
    """Give each shared allocation an `offset`. A role's transient ones all overlap, after the others."""
    allocations = [op for op in function.body.walk() if op.name == "alloc"]
    lasting = total = private = 0
    pipelined: dict[object, Op] = {}
    role = None
    for op in sorted(allocations, key=_placing_order):
        if op.result.type.space == "private":
            private += allocated_bytes(op, 4)
            if private > MAX_PRIVATE_BYTES:
                raise CompileError(
                    f"private memory takes {private:,} bytes; a GPU's thread can have {MAX_PRIVATE_BYTES:,}",
                    op.location,
                )
            continue
        kind = op.attrs["size"], op.attrs.get("role")
        if "pipelined" in op.attrs and (first := pipelined.setdefault(kind, op)) is not op:
            op.attrs["offset"] = first.attrs["offset"]
            continue
        if "transient" in op.attrs and role != (role := op.attrs.get("role")):
            lasting = total
        op.attrs["offset"] = start = lasting + -lasting % alignment_of(op)
        total = max(total, start + allocated_bytes(op, 16))
        if total > target.shared_bytes:
            needed_for = ", with what converts this tile's layout" if "transient" in op.attrs else ""
            raise SharedMemoryError(
                f"shared memory (LDS) takes {total:,} bytes{needed_for}; {target.name} has "
                f"{target.shared_bytes:,}; use smaller tiles or fewer stages",
                op.location,
            )
        if "transient" not in op.attrs:
            lasting = start + allocated_bytes(op, 16)
    total = max(total, *(op.attrs.get("least_shared_bytes", 0) for op in function.body.walk()))
    function.report.update(shared_bytes=total, scratch_bytes=total)


def _plan_for_cpu(function: Function) -> None:
    """Give each large allocation an `offset` in one block, whose size the report gets as "scratch_bytes"."""
    on_stack = in_block = 0
    for op in function.body.walk():
        if op.name != "alloc":
            continue
        size = allocated_bytes(op, ALIGNMENT)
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
