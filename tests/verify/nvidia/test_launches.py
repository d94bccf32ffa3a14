"""Reading PTX, and launching it: what is accepted, and how the rest is refused."""

import numpy as np
import pytest
from verify.nvidia.support import kernel, run

import terrazzo as tz


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("add.s32 %r0, %r1;", "takes 3 operands, not 2"),
        ("add.s32 %r0 %r1, %r2;", "%r1 stands where a comma"),
        ("add.s32 %r0, %r40, 1;", "%r40 is not a declared register"),
        ("add.s64 %d0, %r1, 1;", "%r1 is a .b32, where a .s64 is needed"),
        ("@%r0 exit;", "where a .pred is needed"),
        ("mov.b32 %r0, 0x;", "0x stands where"),
        ("ld.global.v4.b32 {%r0, %r1}, [%d0];", "2 elements, where 4"),
        ("ld.global.b32 %r0, [tile];", "tile is in .shared"),
        ("bra nowhere;", "not a label"),
        ("here: here: exit;", "declared twice"),
        (".texref image;", "does not know .texref"),
        ("mov.b32 %r0, " + "{" * 100 + ";", "limit of 64"),
        (".const .b8 big[9][99999999] = {{1}, {2}};", "more values than the limit"),
        ("{" * 100, "limit of 64"),
        ("\x1b[2J;", r"no instruction\n  \?\[2J"),
        ("elect.sync _|%p0, -1;", "needs sm_90 or later, and the file's .target is sm_80"),
        ("cvt.rn.f16x2.e4m3x2 %r0, %h0;", "needs sm_89 or later"),
        ("wgmma.fence.sync.aligned;", "needs sm_90a"),
    ],
)
def test_bad_text_is_refused_at_its_line(body, message):
    with pytest.raises(ValueError, match=f"(?s)^line 10 of the PTX: .*{message}"):
        run(body, target="sm_80")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "needs a .target"),
        (b"\x7fELF\0\1", "takes PTX"),
        (kernel("exit;").rstrip()[:-1], "ends inside a function"),
        (kernel("exit;").replace(b"address_size 64", b"address_size 32"), "address_size 64"),
        (kernel("call f;", outside=".func f { call f; }"), "line 4 .* no recursion"),
        (kernel("", outside=".entry other { }"), "has these kernels: other, kernel"),
    ],
)
def test_bad_files_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        tz.verify.run_ptx(text, None, 1, 1, [])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block": 1025}, ValueError, "the limit is 1024"),
        ({"grid": (1, 70_000)}, ValueError, "the limit is 65535"),
        ({"dynamic_shared": 228 << 10}, ValueError, "the limit is 232448"),
        ({"grid": 3, "cluster": 2}, ValueError, "whole number of clusters"),
        ({"args": []}, ValueError, "takes 1 arguments"),
        ({"args": [np.int32(1)]}, TypeError, "has 4 bytes, but kernel takes 8"),
        ({"args": [1]}, TypeError, "give it a width"),
        ({"path": kernel("").decode()}, ValueError, "pass it as bytes"),
    ],
)
def test_bad_launches_are_refused(changes, error, message):
    launch = {"path": kernel("", 1), "kernel_name": "kernel", "grid": 1, "block": 1, "args": [None]}
    with pytest.raises(error, match=message):
        tz.verify.run_ptx(**launch | changes)


def test_a_file_with_scopes_variables_and_calls(tmp_path):
    outside = """.file 1 "a//b;{.cu" /* } */
        .global .align 4 .s32 table[2][3] = {{1, -2}, {010, 0x10, 6}};
        .const .u64 second = generic(table) + 12;
        .func (.param .b32 result) twice(.param .b32 given) {
            .reg .b32 %r<2>; ld.param.b32 %r1, [given]; add.s32 %r1, %r1, %r1; st.param.b32 [result], %r1;
        }
        .section .debug_str { $text: .b8 1, 2 }"""
    body = """.loc 1 2 3
        ld.const.u64 %d0, [second]; mad.wide.u32 %d0, %t, 4, %d0; ld.b32 %r1, [%d0+-12];
        { .reg .pred p; again: setp.gt.s32 p, %r1, 9; @p sub.s32 %r1, %r1, 7; @p bra again; }
        { .reg .pred p; .param .b32 a; .param .b32 b; setp.lt.s32 p, %r1, 0; @p bra again;
          st.param.b32 [a], %r1; call.uni (b), twice, (a); ld.param.b32 %r1, [b]; again: }
        mad.wide.u32 %at, %t, 4, %x0; st.b32 [%at], %r1;"""
    (tmp_path / "a.ptx").write_bytes(kernel(body, 1, "sm_120f", outside))
    out = np.zeros(6, np.int32)
    assert tz.verify.run_ptx(tmp_path / "a.ptx", "kernel", 1, 6, [out])[:2] == ("sm_120f", "kernel")
    assert out.tolist() == [2, -2, 0, 16, 18, 12]


def test_every_thread_knows_its_place():
    grid, block, out = (4, 2, 3), (5, 3, 3), np.zeros(24 * 45, np.int32)
    axes = [f"%{name}.{axis}" for name in ("ctaid", "tid") for axis in "zyx"]
    lines = [f"mad.lo.u32 %r0, %r0, %n{each[1:]}, {each};" for each in axes]
    store = "mad.wide.u32 %at, %r0, 4, %x0; st.b32 [%at], %r0;"
    run("\n".join(["mov.b32 %r0, 0;", *lines, store]), out, grid=grid, threads=block, cluster=(2, 2))
    np.testing.assert_array_equal(out, np.arange(out.size))


def test_unset_registers_and_shared_memory_are_nan():
    out = np.zeros(2, np.float32)
    run("ld.shared.b32 %r0, [tile]; st.b32 [%x0], %r0; st.b32 [%x0+4], %r1;", out)
    assert np.isnan(out).all()


def test_a_table_of_pointers_reaches_only_the_buffers_that_are_listed():
    out = np.zeros(32, np.uint32)
    table = np.array([out.ctypes.data], np.uint64)
    body = "ld.global.u64 %d0, [%x0]; mad.wide.u32 %at, %t, 4, %d0; st.global.u32 [%at], %t;"
    with pytest.raises(tz.verify.EmulationError, match="wild address"):
        run(body, table)
    with pytest.raises(tz.verify.EmulationError, match=r"lane 31 .* offset 124 in buffers\['out'\]"):
        run(body, table, buffers={"out": out[:31]})
    run(body, table, buffers=[out])
    np.testing.assert_array_equal(out, np.arange(32))
