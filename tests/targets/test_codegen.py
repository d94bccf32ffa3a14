"""Whatever stops LLVM is a CompileError, and the next compilation works."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from targets.orphans import assert_worker_ends

import terrazzo as tz
from terrazzo.host.provider import use_target
from terrazzo.targets.cpu.host import host_paths
from terrazzo.targets.llvm import codegen

MACHINE = host_paths()["generic"].machine
# Each is of its architecture, but beyond the generic path.
LACKED = {
    "x86_64": "%r = call <4 x float> @llvm.x86.avx512.rcp14.ps.128(<4 x float> %0, <4 x float> %0, i8 -1)",
    "aarch64": """%h = bitcast <4 x float> %0 to <8 x bfloat>
        %r = call <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(
            <4 x float> %0, <8 x bfloat> %h, <8 x bfloat> %h)""",
}
BROKEN = {
    "unknown intrinsic": "%r = call <4 x float> @llvm.no.such.thing(<4 x float> %0)",
    "lacked intrinsic": LACKED[MACHINE.architecture],
    "undeclared function": "%r = call <4 x float> @missing(<4 x float> %0)",
    "undefined symbol": """%r = call <4 x float> @terrazzo_missing(<4 x float> %0)
        ret <4 x float> %r
    }
    declare <4 x float> @terrazzo_missing(<4 x float>)
    define internal <4 x float> @unused(<4 x float> %r) {""",
    "bad syntax": "%r = this is no instruction",
    "wrong type": "%r = fadd <2 x float> %0, %0",
    "unverifiable": "%r = fadd <4 x float> %r, %0",
    "inline assembly": '%r = fadd <4 x float> %0, %0\ncall void asm sideeffect "nonsense", ""()',
}


@tz.function
def unchanged(x):
    return x


@tz.kernel
def apply(x: tz.Tensor, atom: tz.Const[tz.Atom]):
    x[tz.lanes(0, 4)] = atom(x[tz.lanes(0, 4)])


def applied(llvm):
    x = np.ones(4, np.float32)
    with use_target(host_paths()["generic"]):
        apply[1](x, tz.Atom("trial", ((tz.float32, 4),), (tz.float32, 4), unchanged, llvm))
    return x.tolist()


def compiles(name="marker"):
    text = f"define i32 @{name}() {{\n ret i32 7\n}}"
    return name.encode() in codegen.generate(text, MACHINE, "assembly")


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_atom(case):
    with pytest.raises(tz.CompileError, match=r"LLVM could not compile this for \S+: \S|needs a symbol"):
        applied(f"{BROKEN[case]}\nret <4 x float> %r")
    assert compiles()


def test_a_sound_atom_after_a_fatal_error():
    with pytest.raises(tz.CompileError):
        applied(f"{BROKEN['lacked intrinsic']}\nret <4 x float> %r")
    assert applied("%r = fadd <4 x float> %0, %0\nret <4 x float> %r") == [2] * 4


def test_a_worker_that_was_killed_between_requests():
    process = codegen.start().process
    process.kill()
    process.wait()
    assert compiles()


def kill_workers_when_asked(monkeypatch, times):
    ask, lives = codegen._Worker.ask, iter(range(times))

    def kill_then_ask(worker, request):
        if next(lives, None) is not None:
            worker.process.kill()
        return ask(worker, request)

    monkeypatch.setattr(codegen._Worker, "ask", kill_then_ask)


def test_a_worker_that_is_killed_during_a_request(monkeypatch):
    kill_workers_when_asked(monkeypatch, 1)
    assert compiles()


def test_workers_that_are_killed_again_and_again(monkeypatch):
    kill_workers_when_asked(monkeypatch, 2)
    with pytest.raises(tz.CompileError, match="status -9"):
        compiles()
    assert compiles()


def test_an_interrupt_leaves_no_reply_for_the_next_request(monkeypatch):
    def interrupt(pipe):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(codegen.marshal, "load", interrupt)
        compiles("first")
    assert compiles("second")


def test_a_worker_that_cannot_start(monkeypatch):
    codegen._stop()
    with monkeypatch.context() as patch, pytest.raises(tz.CompileError, match="cannot start"):
        patch.setattr(sys, "executable", os.devnull)
        compiles()
    assert compiles()


def test_threads_get_their_own_replies():
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(compiles, [f"marker_{number}_" for number in range(12)]))


@tz.kernel
def count_down(x, out, repeats: int, steps: tz.Const[int]):
    for _ in range(repeats):
        t = x[0]
        for i in tz.unrolled(steps):
            if t > i:
                t = t - 1.0
        out[0] = t


@tz.kernel
def iterate(x, out, steps: tz.Const[int]):
    t = x[0]
    for _ in tz.unrolled(steps):
        t = t * t - t
    out[0] = t


@pytest.mark.parametrize("steps", [20, 200])
def test_a_long_chain_that_reuses_each_value_compiles(steps):
    x, out = np.float32([100, -1]), np.zeros((2, 1), np.float32)
    count_down[1](x, out[0], 2, steps)
    iterate[1](x[1:], out[1], 2 * steps)
    assert out.tolist() == [[max(100 - steps, 50)], [2]]


@tz.kernel
def iterate_each(x, out, steps: tz.Const[int]):
    for i in range(x.shape[0]):
        t = x.unchecked()[i]
        for _ in tz.unrolled(steps):
            t = t * t - t
        out.unchecked()[i] = t


def test_such_a_chain_is_left_to_the_vectoriser_if_it_varies():
    x, out = np.float32([-1, 0, 1, 2] * 25), np.zeros(100, np.float32)
    iterate_each[1](x, out, 60)
    assert out.tolist() == [2, 0, 0, 2] * 25
    # The loop over workgroups is marked in both.
    assert count_down.report()(x, out, 2, 60).llvm_ir.count(", !llvm.loop ") == 2
    assert iterate_each.report()(x, out, 60).llvm_ir.count(", !llvm.loop ") == 1


def endless_module():
    """A loop on which LLVM's vectoriser takes 2**60 steps."""
    steps = "".join(f"%t{n + 1} = fmul float %t{n}, %t{n}\n" for n in range(60))
    return f"""define void @endless(ptr %x, ptr %out, i64 %n) {{
        entry: br label %loop
        loop: %i = phi i64 [0, %entry], [%next, %loop]
        %t0 = load float, ptr %x
        {steps} store float %t60, ptr %out
        %next = add i64 %i, 1
        %more = icmp slt i64 %next, %n
        br i1 %more, label %loop, label %done
        done: ret void
    }}"""


def test_llvm_is_stopped_at_the_time_limit(monkeypatch):
    monkeypatch.setenv("TERRAZZO_COMPILE_SECONDS", "1")
    with pytest.raises(tz.CompileError, match=r"did not finish \d+ lines .* in 1 s; use smaller tiles"):
        codegen.generate(endless_module(), MACHINE)
    assert compiles()


def test_a_bad_time_limit(monkeypatch):
    monkeypatch.setenv("TERRAZZO_COMPILE_SECONDS", "soon")
    with pytest.raises(ValueError, match="TERRAZZO_COMPILE_SECONDS is 'soon'"):
        compiles()


def test_a_busy_worker_ends_when_python_is_killed(tmp_path):
    body = f"""
        from terrazzo.targets.llvm import codegen
        from terrazzo.targets.cpu.host import host_target

        worker = codegen.start().process
        codegen.marshal.load = lambda pipe: die_before(worker)
        codegen.generate({endless_module()!r}, host_target().machine)
    """
    assert_worker_ends(tmp_path, body)
