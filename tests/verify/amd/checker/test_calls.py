"""Calls are followed: what is in flight at a call reaches the callee, and what it leaves comes back."""

import subprocess

import pytest
from amd_assembly import CHIPS, ZIG, kernel_text, link
from tiers import slow

import terrazzo as tz
from terrazzo.verify.amd.isa.code_object import read_code_object
from terrazzo.verify.amd.isa.disassembler import decode

LOAD, USE, WAIT = "ds_read_b32 v1, v0;", "v_mov_b32 v2, v1;", "s_waitcnt 0;"
ADDRESS = "s_getpc_b64 s[4:5]; s_add_u32 s4, s4, {0}@rel32@lo+4; s_addc_u32 s5, s5, {0}@rel32@hi+12;"
CALL, RETURN = "s_swappc_b64 s[30:31], s[4:5];", "s_setpc_b64 s[30:31];"
F, G = ADDRESS.format("f"), ADDRESS.format("g")

# The kernel, the functions f and g, and the count of missing waits.
CASES = {
    "into the callee": (LOAD + F + CALL, USE + RETURN, RETURN, 1),
    "out of the callee": (F + CALL + USE, LOAD + RETURN, RETURN, 1),
    "the callee waits": (LOAD + F + CALL + USE, WAIT + RETURN, USE + RETURN, 0),
    "a return leads to its own call": (F + CALL + USE + LOAD + CALL + WAIT, RETURN, USE + RETURN, 0),
    "one finding for two calls": (F + CALL + CALL, LOAD + USE + RETURN, RETURN, 1),
    "a tail call": (F + CALL + USE, G + "s_setpc_b64 s[4:5];", LOAD + RETURN, 1),
    "recursion": (F + CALL + WAIT, f"s_cbranch_scc0 a; {CALL} {USE} a: {LOAD} {RETURN}", RETURN, 1),
    "a pointer may lead to any function": (LOAD + CALL, WAIT + RETURN, USE + RETURN, 1),
    "a target that depends on the path": (
        f"{F} s_cbranch_scc0 a; {G} a: {CALL} {USE}",
        RETURN,
        LOAD + RETURN,
        1,
    ),
    "a subroutine in the kernel": (
        f"s_call_b64 s[8:9], a; {USE} s_endpgm; a: {LOAD} s_setpc_b64 s[8:9];",
        RETURN,
        RETURN,
        1,
    ),
}


def report_of(body, **functions):
    text = kernel_text(body, "gfx942") + ".text\n"
    text += "".join(f".type {name},@function\n{name}: {code}\n" for name, code in functions.items())
    return tz.verify.check_code_object(link(text.replace(";", "\n"), "gfx942"))


@pytest.mark.parametrize("name", CASES)
def test_calls(name):
    body, f, g, count = CASES[name]
    report = report_of(body, f=f, g=g)
    assert ([finding.rule.name for finding in report.findings], report.undecided) == (
        ["load-in-flight"] * count,
        (),
    )


def test_calls_that_multiply_without_end_are_undecided(monkeypatch):
    monkeypatch.setattr("terrazzo.verify.amd.checker.flow._MOST_COPIED", 1000)
    twice = {f"f{n}": (ADDRESS.format(f"f{n + 1}") + CALL) * 2 + RETURN for n in range(40)}
    report = report_of(ADDRESS.format("f0") + CALL, **twice, f40=RETURN)
    assert "calls run over" in report.undecided[0].reason


SOURCE = """
#define FUNCTION static __attribute__((noinline)) int
FUNCTION fetch(const int *x, int at) { return x[at] * 3; }
FUNCTION walk(const int *x, int at) { return at < 2 ? fetch(x, at) : walk(x, x[at]) ^ walk(x, at - 2) * 5; }
FUNCTION twice(const int *x, int at) { return fetch(x, at) + fetch(x, at + 9); }
int (*const table[])(const int *, int) = {fetch, walk, twice};
__attribute__((amdgpu_kernel, visibility("protected"))) void kernel(int *x, int n) {
    for (int i = 0; i < n; i++) x[i] = twice(x, i) + walk(x, n) + table[x[0]](x, i);
}
"""


@slow
@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("chip", CHIPS)
def test_clangs_calls_are_clean_until_a_callee_loses_its_waits(chip, level, tmp_path):
    (tmp_path / "k.c").write_text(SOURCE)
    compiler = ["clang", "-target", "amdgcn-amd-amdhsa", f"-mcpu={chip}", "-nogpulib", level, "-c", "k.c"]
    for command in ([*compiler, "-o", "k.o"], ["ld.lld", "-shared", "k.o", "-o", "k.co"]):
        subprocess.run([ZIG, *command], cwd=tmp_path, check=True)
    binary, ignore = (
        (tmp_path / "k.co").read_bytes(),
        ["entry-prologue"],
    )  # This clang is older than the rule.
    assert (report := tz.verify.check_code_object(binary, ignore=ignore)).clean, str(report)

    found = read_code_object(binary)
    extent = found.functions["fetch"]
    code = found.read(extent.start, len(extent))
    broken = b"".join(
        bytes.fromhex("000080bf") if each.opcode.startswith("s_wait") else found.read(each.address, each.size)
        for each in decode(code, chip, extent.start)
    )
    findings = tz.verify.check_code_object(binary.replace(code, broken), ignore=ignore).findings
    assert any(finding.second.address in extent for finding in findings)


@pytest.mark.parametrize(
    ("size", "message"), [(".size f, -256", "damaged"), (".fill 1 << 22, 4\n.size f, .-f", "the limit is")]
)
def test_a_function_of_too_great_a_size_is_refused(size, message):
    function = f".text\n.type f,@function\nf:\ns_setpc_b64 s[30:31]\n{size}\n"
    binary = link(kernel_text("s_swappc_b64 s[30:31], s[6:7]", "gfx942") + function, "gfx942")
    with pytest.raises(ValueError, match=message):
        tz.verify.check_code_object(binary)
