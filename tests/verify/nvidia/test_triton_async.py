"""Triton's PTX for TMA, wgmma and tcgen05 gives the right numbers, and its mutations are reported."""

import re

import pytest
from tiers import slow
from verify.nvidia.triton_async_kernels import CASES, case, run

import terrazzo as tz

pytestmark = slow


@pytest.mark.parametrize(
    ("name", "chip"), [(name, chip) for name in CASES for chip in CASES[name][0].split()]
)
def test_right_numbers(name, chip):
    launch = case(name, chip)
    assert re.search("wgmma|tcgen05.mma" if chip != "sm_120" else "bulk.tensor", launch.kernel.assembly)
    run(launch)
    assert launch.error() < launch.tolerance


def without(opcode):
    return rf"(@%p\d+ )?{re.escape(opcode)}[^;]*;", ""


NO_WAIT = r"mbarrier.try_wait[^;]*;", "mov.pred complete, 1;"
WRONG_PARITY = r"(mbarrier.try_wait[^;]*, )(%r\d+);", r".reg .b32 other; xor.b32 other, \2, 1; \1other;"
MUTATIONS = [
    ("tma", "sm_90", NO_WAIT, "missing wait"),
    ("tma", "sm_90", WRONG_PARITY, "deadlock.*phase 1 of the mbarrier"),
    ("tma", "sm_90", (r"(expect_tx.*)16384", r"\g<1>8192"), "missing wait|phase overrun"),
    ("tma", "sm_90", (r"(expect_tx.*)16384", r"\g<1>16400"), "deadlock.*lacks 0 arrivals and 16 bytes"),
    ("tma", "sm_90", (r"(mbarrier.init.*), 1;", r"\1, 2;"), "deadlock.*lacks 1 arrivals"),
    ("tma", "sm_90", without("mbarrier.init"), "mbarrier: there is no mbarrier"),
    ("tma", "sm_90", without("bar.sync"), "mbarrier|shared race|phase overrun"),
    ("tma", "sm_90", without("wgmma.fence"), "missing fence"),
    ("tma", "sm_90", without("wgmma.commit_group"), "missing wait|shared race"),
    ("tma", "sm_90", without("wgmma.wait_group.sync.aligned 0"), "missing wait: %r.*wgmma.wait_group 0"),
    ("tma", "sm_90", (r"(wgmma.wait_group\S*) 1", r"\1 2"), "missing wait: shared.*wgmma.wait_group 1"),
    ("tma", "sm_90", without("fence.proxy.async"), "missing proxy fence"),
    ("tma", "sm_120", NO_WAIT, "missing wait"),
    ("pointers", "sm_90", without("fence.proxy.async"), "missing proxy fence"),
    ("pointers", "sm_90", without("cp.async.wait_group"), "missing wait|shared race"),
    ("pointers", "sm_100", without("fence.proxy.async"), "missing proxy fence"),
    ("device_maps", "sm_90", without("fence.proxy.tensormap"), "missing proxy fence"),
    ("device_maps", "sm_90", without("tensormap.replace.tile.rank"), "descriptor.*1 axes"),
    ("attention", "sm_90", without("wgmma.wait_group"), "missing wait: %r"),
    ("attention", "sm_100", without("tcgen05.wait::st"), "tcgen05.wait::st"),
    ("attention", "sm_100", without("tcgen05.wait::ld"), "tcgen05.wait::ld"),
    ("tma", "sm_100", without("tcgen05.commit"), "deadlock"),
    ("tma", "sm_100", (r"tcgen05.commit\S*", "mbarrier.arrive.shared::cluster.b64 _,"), "tcgen05.commit"),
    ("tma", "sm_100", without("tcgen05.dealloc"), "tensor memory: the CTA exits"),
    ("nvfp4", "sm_100", (r"(tcgen05.alloc.*), 512", r"\1, 256"), "wild address.*allocated"),
    ("pairs", "sm_100", (r"cta_group::2.shared::cluster.global", "shared::cluster.global"), "different CTAs"),
    ("multicast", "sm_100", (r"(mbarrier.init.*), 2;", r"\1, 1;"), "phase overrun|missing wait|race"),
    ("tma_roles", "sm_100", WRONG_PARITY, "deadlock|missing wait|phase overrun|race"),
]


@pytest.mark.parametrize(("name", "chip", "mutation", "report"), MUTATIONS)
def test_a_mutation_is_reported(name, chip, mutation, report):
    launch = case(name, chip)
    text, count = re.subn(*mutation, launch.kernel.assembly)
    assert count
    with pytest.raises(tz.verify.EmulationError, match=report):
        run(launch, text)
