"""A kernel as an LLVM module for an NVIDIA GPU."""

from __future__ import annotations

from terrazzo.ir.nodes import Op
from terrazzo.passes.plan_memory import SHARED_ALIGNMENT
from terrazzo.targets.gpu.emitter import GpuEmitter


class NvidiaEmitter(GpuEmitter):
    device_scope, workgroup_scope, private_pointer = "device", "block", "ptr"

    def definition(self, symbol: str, parameters: str) -> str:
        """Shared memory is dynamic, since no more than 48 KiB may be static: the launch has to ask for it."""
        return f"""
@shared = external addrspace(3) global [0 x i8], align {SHARED_ALIGNMENT}
define ptx_kernel void @"{symbol}"({parameters}) #1 {{
{self.text()}
}}
attributes #0 = {{convergent nounwind}}
attributes #1 = {{convergent nounwind "nvvm.reqntid"="{self.kernel.threads}" "nvvm.minctasm"="1"}}
"""

    def emit_thread_id(self, op: Op) -> str:
        return self.index_from("nvvm.read.ptx.sreg.tid.x", self.kernel.threads)

    def emit_program_id(self, op: Op) -> str:
        return self.index_from(f"nvvm.read.ptx.sreg.ctaid.{'xyz'[op.attrs['axis']]}")

    def emit_wave_id(self, op: Op) -> str:
        return self.let(f"udiv i64 {self.emit_thread_id(op)}, {self.target.wave_size}")

    def shuffle_word(self, word: str, lane: str) -> str:
        return self.let(f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 {word}, i32 {lane}, i32 31)")

    def emit_atomic(self, op: Op) -> str:
        """LLVM 22 drops the ordering of all atomics but the compare-exchange (LLVM PR 179553)."""
        if op.attrs["combine"] == "compare_exchange":
            return super().emit_atomic(op)
        scope = self.atomic_scope(op.operands[0].type)
        self.do(f"fence {scope} acq_rel")
        old = super().emit_atomic(op)
        self.do(f"fence {scope} acq_rel")
        return old

    def emit_barrier(self, op: Op) -> None:
        """The whole barrier stands in for its second half."""
        if op.attrs["phase"] != "arrive":
            self.do("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")

    def emit_commit_copies(self, op: Op) -> None:
        self.do("call void @llvm.nvvm.cp.async.commit.group()")

    def emit_await_copies(self, op: Op) -> None:
        self.do(f"call void @llvm.nvvm.cp.async.wait.group(i32 {op.attrs['pending']})")

    def emit_hint(self, op: Op) -> None:
        """ptxas orders the instructions itself."""
