"""The PTX of warp roles, clusters, mbarriers and TMA."""

from __future__ import annotations

from math import prod

from terrazzo.ir.nodes import Op, Var
from terrazzo.targets.gpu.emitter import GpuEmitter

_REGISTERS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "ptr": "l"}
_FAILURE_NANOSECONDS = 1_000_000


class WarpEmitter(GpuEmitter):
    """The part of NVIDIA's emitter that tells a workgroup's waves apart, and makes them meet."""

    def uses(self, *names: str) -> bool:
        return any(op.name in names for op in self.kernel.body.walk())

    def ptx(self, text: str, *operands: str) -> None:
        """Emit an instruction that may touch memory. Each operand is an LLVM type and a value."""
        constraints = ",".join([*(_REGISTERS[each.split()[0]] for each in operands), "~{memory}"])
        self.do(f'call void asm sideeffect "{text};", "{constraints}"({", ".join(operands)}) #0')

    def shared_address(self, pointer: Var) -> str:
        return f"i32 {self.let(f'ptrtoint {self.typed(pointer)} to i32')}"

    def tensor_map_parameter(self, name: str) -> str:
        return f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" {name}'

    def attributes(self) -> str:
        """The kernel's LLVM attributes that give its size."""
        text = f'"nvvm.reqntid"="{self.kernel.threads}" "nvvm.minctasm"="1"'
        if prod(self.kernel.cluster) > 1:
            text += f' "nvvm.cluster_dim"="{",".join(map(str, self.kernel.cluster))}"'
        return text + f' "nvvm.maxnreg"="{self.registers_at_launch()}"' * self.uses("set_registers")

    def registers_at_launch(self) -> int:
        return self.target.with_workgroup(self.kernel.threads).registers_at_launch()

    # Roles

    def enter(self) -> None:
        self.thread = self.index_from("nvvm.read.ptx.sreg.tid.x", self.kernel.threads)
        self.wave = self.let(f"udiv i64 {self.thread}, {self.target.wave_size}")
        if any(op.name == "elect" or "role" in op.attrs for op in self.kernel.body.walk()):
            # After a shuffle, ptxas knows that branches on it are uniform, and uses its uniform registers.
            word = self.shuffle_word(self.let(f"trunc i64 {self.wave} to i32"), "0")
            self.wave = self.let(f"zext i32 {word} to i64")

    def within_role(self, op: Op, index: str, threads_each: int) -> str:
        if (team := op.attrs.get("role")) is None:
            return index
        shifted = self.let(f"sub i64 {index}, {team.first // threads_each}")
        return self.let(f"and i64 {shifted}, {team.threads // threads_each - 1}")

    def emit_thread_id(self, op: Op) -> str:
        return self.within_role(op, self.thread, 1)

    def emit_wave_id(self, op: Op) -> str:
        return self.within_role(op, self.wave, self.target.wave_size)

    def elected_lane(self) -> str:
        pair = self.let("call {i32, i1} @llvm.nvvm.elect.sync(i32 -1)")
        return self.let(f"extractvalue {{i32, i1}} {pair}, 1")

    def emit_elect(self, op: Op) -> str:
        is_first = self.let(f"icmp eq i64 {self.emit_wave_id(op)}, 0")
        return self.let(f"and i1 {is_first}, {self.elected_lane()}")

    def emit_set_registers(self, op: Op) -> None:
        change = "inc" if op.attrs["count"] > self.registers_at_launch() else "dec"
        self.ptx(f"setmaxnreg.{change}.sync.aligned.u32 {op.attrs['count']}")

    def emit_barrier(self, op: Op) -> None:
        """In a workgroup, a split barrier's wait is a full barrier, and its arrive is nothing."""
        phase, team = op.attrs["phase"], op.attrs.get("role")
        if op.attrs["scope"] == "cluster":
            for half in ("arrive", "wait") if phase == "both" else (phase,):
                order = ".relaxed" * (half == "arrive" and "is_relaxed" in op.attrs)
                self.do(f"call void @llvm.nvvm.barrier.cluster.{half}{order}()")
        elif phase != "arrive":
            form = "all(i32 0)" if team is None else f"count(i32 {team.number}, i32 {team.threads})"
            self.do(f"call void @llvm.nvvm.barrier.cta.sync.aligned.{form}")

    def end_failure(self, failure: Op) -> None:
        """Others would wait for ever for a thread that only exits, so report, and then stop the kernel."""
        ops = self.kernel.body.walk()
        if any(
            "role" in op.attrs or (op.name == "mbarrier_wait" and "is_uniform" not in op.attrs) for op in ops
        ):
            self.ptx(f"fence.sc.sys; nanosleep.u32 {_FAILURE_NANOSECONDS}; trap")
        super().end_failure(failure)

    # Mbarriers

    def emit_mbarrier_init(self, op: Op) -> None:
        first = self.shared_address(op.operands[0])
        for number in range(op.attrs["count"]):
            self.ptx(f"mbarrier.init.shared::cta.b64 [$0+{8 * number}], {op.attrs['arrivals']}", first)
        self.ptx("fence.mbarrier_init.release.cluster")
        self.emit_proxy_fence(op)

    def emit_mbarrier_expect(self, op: Op) -> None:
        form = "expect_tx.relaxed.cta.shared::cta.b64"
        if "arrives" in op.attrs:
            form = "arrive.expect_tx.shared::cta.b64 _,"
        self.ptx(f"mbarrier.{form} [$0], {op.attrs['bytes']}", self.shared_address(op.operands[0]))

    def emit_mbarrier_track(self, op: Op) -> None:
        self.ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0]", self.shared_address(op.operands[0]))

    def emit_mbarrier_arrive(self, op: Op) -> None:
        """One lane arrives for its wave; in a cluster, one lane at each workgroup."""
        address = self.shared_address(op.operands[0])
        self.do("call void @llvm.nvvm.bar.warp.sync(i32 -1)")
        lane = self.let(f"and i32 {self.let(f'trunc i64 {self.thread} to i32')}, {self.target.wave_size - 1}")
        size, space = (prod(self.kernel.cluster), "cluster") if op.attrs["scope"] == "cluster" else (1, "cta")
        if size > 1:
            rank = self.let(f"urem i32 {lane}, {size}")
            mapped = f'call i32 asm "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r"({address}, i32 {rank})'
            address = f"i32 {self.let(mapped)}"
        arrives = self.let(f"icmp ult i32 {lane}, {size}")
        self.ptx(f"@$0 mbarrier.arrive.shared::{space}.b64 _, [$1]", f"i1 {arrives}", address)

    def emit_mbarrier_wait(self, op: Op) -> None:
        again, done = self.fresh("again"), self.fresh("done")
        operands = f"{self.shared_address(op.operands[0])}, {self.typed(op.operands[1])}"
        self.do(f"br label %{again}")
        self.start(again)
        text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
        passed = self.let(f'call i1 asm sideeffect "{text}", "=b,r,r,~{{memory}}"({operands}) #0')
        self.do(f"br i1 {passed}, label %{done}, label %{again}")
        self.start(done)

    # TMA

    def tensor_copy(self, text: str, handle: Var, indices: list[Var], *others: str) -> None:
        """Emit a copy, in whose text TILE stands for the map and the indices, and $0 on for `others`."""
        numbers = [f"${len(others) + n}" for n in range(1 + len(indices))]
        tile = f"[{numbers[0]}, {{{', '.join(numbers[1:])}}}]"
        operands = *others, f"ptr {self.values[handle]}", *map(self.typed, reversed(indices))
        self.ptx(f"cp.async.bulk.tensor.{len(indices)}d.{text.replace('TILE', tile)}", *operands)

    def emit_tma_load(self, op: Op) -> None:
        handle, place, barrier, mask, *indices = op.operands
        operands, text = [*map(self.shared_address, (place, barrier))], " [$0], TILE, [$1]"
        if op.attrs["is_multicast"]:
            operands.append(f"i16 {self.let(f'trunc {self.typed(mask)} to i16')}")
            text = f".multicast::cluster{text}, $2"
        # On sm_120 the cluster's form calls a routine of the driver. sm_90's PTX has no other.
        space = "cluster" if op.attrs["is_multicast"] or "sm_90" in self.target.features else "cta"
        self.tensor_copy(
            f"shared::{space}.global.mbarrier::complete_tx::bytes{text}", handle, indices, *operands
        )

    def emit_tma_store(self, op: Op) -> None:
        handle, place, *indices = op.operands
        self.tensor_copy(
            "global.shared::cta.bulk_group TILE, [$0]", handle, indices, self.shared_address(place)
        )

    def emit_commit_stores(self, op: Op) -> None:
        self.ptx("cp.async.bulk.commit_group")

    def emit_await_stores(self, op: Op) -> None:
        self.ptx(f"cp.async.bulk.wait_group.read {op.attrs['pending']}")

    def emit_proxy_fence(self, op: Op) -> None:
        self.ptx("fence.proxy.async" + ".shared::cta" * (op.attrs.get("memory") != "all"))
