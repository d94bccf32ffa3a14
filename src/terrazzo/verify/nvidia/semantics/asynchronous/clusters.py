"""A cluster's barrier and addresses, the fences between proxies, and `setmaxnreg`."""

import math

from terrazzo.verify.emulation.steps import Lanes, Unsupported
from terrazzo.verify.nvidia.native import control, ordering, resources, state
from terrazzo.verify.nvidia.operands import Address, Operands
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.special_registers import cluster_size
from terrazzo.verify.nvidia.syntax import Malformed

_OFFSET_MASK = (1 << state.RANK_SHIFT) - 1
_CLUSTER_ARRIVE = 3  # A meeting, after those of `control`.
_SM_REGISTERS = 65536


def check_ranks(ranks: Lanes) -> None:
    is_wrong = (ranks == 0) | ranks >> cluster_size(ranks.steps)
    ranks.steps.fail_if(is_wrong, "wild address", "the CTAs {:#b} are not some of the cluster's", ranks)


def in_cta(address: Address, rank: Lanes) -> Address:
    return address._replace(value=address.value & _OFFSET_MASK | rank << state.RANK_SHIFT)


@instruction("barrier.cluster.arrive")
def _arrive(op: Operands) -> None:
    op.take("aligned")
    op.steps.do(control.meet, op.steps.all, _CLUSTER_ARRIVE)
    fault = op.steps.fault("barrier", "the warp arrives again without a barrier.cluster.wait")
    op.steps.do(resources.arrive_at_cluster, int(op.take("release", "relaxed") != "relaxed"), fault)


@instruction("barrier.cluster.wait")
def _wait(op: Operands) -> None:
    op.take("aligned")
    op.take("acquire")
    op.converge(-1)
    op.steps.do(resources.wait_for_cluster)


@instruction("mapa")
def _map_address(op: Operands) -> None:
    op.take("shared::cluster")
    type, (d, a, b) = op.type("u32 u64"), op.operands(3)
    address, rank = op.bits(a, type), op.read(b, "u32")
    is_outside = (rank >= cluster_size(op.steps)) & op.active
    op.steps.fail_if(is_outside, "wild address", "the cluster has no CTA of rank {}", rank)
    mapped = in_cta(Address(address.word(0), state.CLUSTER_SHARED), rank).value
    op.write(d, type, mapped if type == "u32" else op.steps.join(mapped, address.word(1)))


@instruction("getctarank")
def _rank_of(op: Operands) -> None:
    op.take("shared::cluster")
    type, (d, a) = op.type("u32 u64"), op.operands(2)
    op.write(d, "u32", op.bits(a, type).word(0) >> state.RANK_SHIFT)


@instruction("fence.mbarrier_init")
def _fence_inits(op: Operands) -> None:
    op.need("release")
    op.need("cluster")
    op.steps.do(ordering.acquire_memory, state.NARROW_SCOPE, 1)


@instruction("fence.proxy.async")
def _fence_proxies(op: Operands) -> None:
    space = op.take("global", "shared::cta", "shared::cluster")
    for view, is_fenced in (state.SHARED_VIEW, space != "global"), (state.GLOBAL_VIEW, "shared" not in space):
        if is_fenced:
            op.steps.do(ordering.fence_proxy, view)


@instruction("fence.proxy.tensormap::generic")
def _fence_tensor_maps(op: Operands) -> None:
    op.need("cta", "cluster", "gpu", "sys")
    if op.need("release", "acquire") == "acquire":
        op.address(op.operands(2)[0], "")
        op.steps.do(ordering.fence_proxy, state.GLOBAL_VIEW)


def _first_registers(op: Operands) -> int:
    """The registers that each thread starts with. With a `setmaxnreg`, ptxas takes all that it may."""
    directives = op.storage.kernel.directives
    limits = [*directives.get("maxnreg", ())]
    if block := directives.get("reqntid") or directives.get("maxntid"):
        threads = math.prod(block) + -math.prod(block) % 128
        limits.append(_SM_REGISTERS // max(threads * directives.get("minnctapersm", (1,))[0], 1) // 8 * 8)
    if not limits:
        raise Unsupported("the kernel needs .maxnreg, .maxntid or .reqntid, to fix its first registers")
    return min(-(-min(limits) // 8) * 8, 256)


@instruction("setmaxnreg")
def _set_registers(op: Operands) -> None:
    op.whole_warp()
    op.type("u32")
    grows, count = op.need("inc", "dec") == "inc", op.immediate(op.operands(1)[0])
    if count % 8 or not 24 <= count <= 256:
        raise Malformed(f"{count} registers are not a multiple of 8 from 24 to 256")
    fault = op.steps.fault(
        "registers", f"the warp has {{}} {'more' if grows else 'fewer'} than {count} already"
    )
    op.steps.do(resources.set_registers, count - _first_registers(op), 1 if grows else -1, fault)
