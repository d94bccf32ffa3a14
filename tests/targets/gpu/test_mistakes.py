"""Mistakes in GPU kernels are errors at their source lines."""

import numpy as np
import pytest
from lang.generated import kernel_of

import terrazzo as tz

FRAGMENTS = """
atom = tz.target().atom("v_mfma_f32_16x16x4_f32")
lane = tz.lanes(tz.lane_id(), 1)
"""
MISTAKES = {
    "a copy between tiles of different sizes": (
        "tz.shared((64, 32), x.dtype)[tz.span(0, 64), tz.span(0, 32)] = x[tz.span(0, 64), tz.span(0, 64)]",
        "does not fit",
    ),
    "an f16 tensor through an f32 atom": (
        FRAGMENTS + "atom(x[0, lane], x[1, lane], tz.splat(0.0, 4))",
        "takes vector<1 float32>.*not a run-time vector<1 float16>",
    ),
    "a constant index out of range": ("tz.shared((4, 8), x.dtype)[2, 8] = 0", "index 8 is outside axis 1"),
    "A and B in different K orders": (
        """
tz.set_workgroup(64)
whole = x[tz.span(0, 16), tz.span(0, 16)]
a = tz.convert(whole, tz.Layout(((16, 4), 4), ((16, 4), 1)))
b = tz.convert(whole, tz.Layout(((16, 4), 4), ((1, 16), 64)))
tz.dot(a, b)""",
        "different K orders",
    ),
    "too much LDS": ("tz.shared((256, 129), x.dtype)[0, 0] = 0", "takes 66,048 bytes; gfx942 has 65,536"),
    "too many threads": ("tz.set_workgroup(2048)", "has 64 to 1024 threads"),
    "a workgroup that is set late": ("x[0, tz.thread_id()] = 0\ntz.set_workgroup(64)", "first statement"),
    "a cluster on a chip with none": ("tz.set_workgroup(64, (2, 2))", "at most 1 workgroups"),
    "an atom of another chip": ("tz.target().atom('tensor_load_to_lds')", "gfx942 has no atom"),
    "too large a tile": ("x[tz.span(0, 1024), tz.span(0, 1024)] = 0", "each thread would hold 4,096"),
    "too much private memory": ("tz.private(40000, x.dtype)[tz.thread_id()] = 0", "private memory takes"),
    "a tile in private memory": ("tz.private(256, x.dtype)[tz.span(0, 256)] = 0", "use tz.shared"),
    "an atomic in private memory": ("tz.atomic_add(tz.private(1, tz.int32), 0, 1)", "use tz.shared"),
    "an unknown barrier": ("tz.barrier(memory='global')", "should be 'all' or 'shared'"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_refused_at_its_line(mistake, tmp_path):
    body, message = MISTAKES[mistake]
    with tz.simulate("gfx942"), pytest.raises(tz.CompileError, match=message) as caught:
        kernel_of(tmp_path, "x", body)[1](np.zeros((64, 64), np.float16))
    assert caught.value.location.text == body.splitlines()[-1]


def test_a_missing_barrier_is_found_in_the_simulator(tmp_path):
    body = """
        stage, whole = tz.shared((64, 64), x.dtype), tz.span(0, 64)
        stage[whole, whole] = x[whole, whole]
        out[whole, whole] = stage[whole, whole].T
    """
    x, out = np.zeros((2, 64, 64), np.float16)
    with tz.simulate("gfx942"), pytest.raises(tz.verify.SimulationError, match=r"stage\[whole, whole\]\.T"):
        kernel_of(tmp_path, "x, out", body)[1](x, out)


def test_threads_that_a_cpu_lacks(tmp_path):
    run = kernel_of(tmp_path, "x", "tz.set_workgroup(64)\nx[tz.thread_id()] = 1")
    with pytest.raises(tz.CompileError, match="needs the 64 threads"):
        run[1](np.zeros(64))


def test_what_no_gpu_binary_can_do(tmp_path):
    line = "x[0] = tz.exp(x[0])"
    with pytest.raises(tz.CompileError, match="GPU") as caught:
        kernel_of(tmp_path, "x", line).report("gfx950")(np.zeros(4)).llvm_ir  # noqa: B018
    assert caught.value.location.text == line


@pytest.mark.parametrize(
    ("chip", "dtype", "size", "warns"),
    [
        ("sm_90", np.float32, 32, True),
        ("sm_90", np.float32, 8, False),
        ("sm_90", np.float16, 32, False),
        ("gfx942", np.float32, 32, False),
        ("gfx1250", np.int8, 32, False),
    ],
)
def test_a_large_dot_that_misses_the_matrix_unit_says_so(chip, dtype, size, warns, caplog, monkeypatch):
    @tz.kernel
    def square(x):
        i = tz.span(0, size)
        x[i, i] = x[i, i] @ x[i, i]

    monkeypatch.setattr("terrazzo.diagnostics._warned", set())
    assert square.report(chip)(np.zeros((size, size), dtype)).tile_ir
    assert ("tz.dot of float32 runs on the vector units of sm_90" in caplog.text) == warns
    assert ("needs m, n and k of at least (16, 16, 64)" in caplog.text) == (dtype is np.int8)
