"""The checker on AITER's hand-written kernels, and on fixes in its history."""

import subprocess

import pytest
from tiers import slow
from verify.amd.aiter.support import checkout

import terrazzo as tz

pytestmark = slow


@pytest.mark.parametrize(
    ("path", "address"), [("f8_block_scale_mi350_x32.co", 0x4AC4), ("fmha_v4_fwd/fwd_hd128_f4f4.co", 0xC538)]
)
def test_what_the_hardware_orders_raises_no_alarm(path, address):
    findings = tz.verify.check_code_object(checkout() / "hsa/gfx950" / path).findings
    assert address not in {finding.first.address for finding in findings}


@pytest.mark.parametrize(
    ("commit", "name", "edit", "rule"),
    [
        ("1cb57144bb", "*192x256.co", "s_barrier", "lds-race"),
        ("634398d582", "*KSplit_128x512.co", "s_barrier", "lds-access-in-flight"),
        ("f1077c48c7", "*/fwd_hd192_hd128_bf16.co", "s_waitcnt", "load-in-flight"),
    ],
)
def test_diff_names_what_a_fix_mended(commit, name, edit, rule):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=checkout(), capture_output=True).stdout

    if not (path := git("show", "--format=", "--name-only", commit, "--", name).decode().strip()):
        pytest.skip("the checkout of AITER lacks its history")
    (kernel,) = tz.verify.diff_code_objects(
        *(git("show", f"{commit}{at}:{path}") for at in ("~", ""))
    ).kernels
    named = {
        (kernel.edits[at].new.opcode, each.rule.name) for at, found in kernel.mends.items() for each in found
    }
    assert (edit, rule) in named
    assert (sum(map(len, kernel.mends.values())), kernel.gained) == (len(kernel.lost), [])
