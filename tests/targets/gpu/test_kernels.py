"""Kernels on every GPU target, against NumPy."""

import math
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tiers
from gpu_support import AMD_CHIPS, BEST_WAYS, WAYS, emulated, running
from isa_vectors import each_case
from lang.generated import numpy_dtype

import terrazzo as tz
from terrazzo.targets.registry import CHIPS

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["02_softmax", "03_matmul", "04_attention", "05_layouts", "01_vector_add"])
def test_examples_run_unchanged(name, way, tmp_path):
    """Each checks its own result. What follows that check is about other targets."""
    script = tmp_path / "example.py"
    script.write_text((ROOT / f"examples/{name}.py").read_text().partition("\nfor ")[0])
    with running(way):
        assert runpy.run_path(str(script))["out"].any()


@tz.kernel
def multiply(a, b, out, shape: tz.Const[tuple], scales=None):
    rows, columns, depth = [tz.span(0, size) for size in shape]
    factors = None if scales is None else (scales[0, rows], scales[1, columns])
    out[rows, columns] = tz.dot(a[rows, depth], b[columns, depth].T, scales=factors)


DTYPES = (tz.bfloat16, tz.float16, tz.float32, tz.int8, tz.float8_e4m3fn, tz.float8_e4m3fnuz, tz.float8_e5m2)


@pytest.mark.parametrize("way", BEST_WAYS)
def test_dot_of_each_dtype(way):
    rng = np.random.default_rng(0)
    for dtype, shape in zip(DTYPES, [(32, 64, 64), (64, 16, 128)] * 4, strict=False):
        a, b = (rng.integers(-8, 9, (size, shape[2])).astype(numpy_dtype(dtype)) for size in shape[:2])
        out = np.zeros(shape[:2], np.float32)
        with running(way):
            multiply[1](a, b, out, shape)
        np.testing.assert_array_equal(out, a.astype(np.float64) @ b.astype(np.float64).T, err_msg=str(dtype))


@pytest.mark.parametrize("way", [None, *BEST_WAYS])
@pytest.mark.parametrize(
    ("dtype", "scale_dtype"),
    [(tz.float8_e4m3fn, tz.float8_e8m0fnu), (tz.bfloat16, tz.float32), (tz.int8, tz.bfloat16)],
    ids=str,
)
def test_dot_with_scales(way, dtype, scale_dtype):
    rng, out = np.random.default_rng(0), np.zeros((32, 64), np.float32)
    a, b = (rng.integers(-8, 9, (size, 256)).astype(numpy_dtype(dtype)) for size in out.shape)
    scales = (2.0 ** rng.integers(-9, 9, (2, 64))).astype(numpy_dtype(scale_dtype))
    with running(way):
        multiply[1](a, b, out, (32, 64, 256), scales)
    a, b, scales = (each.astype(np.float64) for each in (a, b, scales))
    np.testing.assert_array_equal(out, a @ b.T * scales[0, :32, None] * scales[1])


@tz.kernel
def multiply_mx(a, a_scales, b, b_scales, out):
    rows, columns = tz.span(0, 32), tz.span(0, 64)
    (x, x_scales), (w, w_scales) = [
        (
            codes[lines, tz.span(0, 256 >> (codes.dtype is tz.uint8))],
            scales[lines, tz.span(0, 8 if scales.dtype is tz.float8_e8m0fnu else 16)],
        )
        for codes, scales, lines in ((a, a_scales, rows), (b, b_scales, columns))
    ]
    out[rows, columns] = tz.dot_mx(x, x_scales, w.T, w_scales)


def mx_operand(rng, lines, scheme):
    """Codes, scales, and the values that they stand for."""
    is_fp8, is_nvfp4 = scheme == "mxfp8", scheme == "nvfp4"
    values = rng.uniform(-7, 7, (lines, 256)).astype(
        ml_dtypes.float8_e4m3fn if is_fp8 else ml_dtypes.float4_e2m1fn
    )
    scales = 2.0 ** rng.integers(-3, 4, (lines, 8 << is_nvfp4))
    scales = (
        (scales * rng.uniform(1, 2, scales.shape)).astype(ml_dtypes.float8_e4m3fn)
        if is_nvfp4
        else scales.astype(ml_dtypes.float8_e8m0fnu)
    )
    codes = values if is_fp8 else values.view(np.uint8)[:, ::2] | values.view(np.uint8)[:, 1::2] << 4
    return codes, scales, values.astype(np.float64) * scales.astype(np.float64).repeat(32 >> is_nvfp4, 1)


MX_WAYS = [
    None,
    "emulated gfx950",
    "emulated gfx1250",
    "simulated sm_90",
    "simulated sm_120",
    "emulated sm_120",
]


@pytest.mark.parametrize(
    ("way", "schemes"),
    [
        *((way, each) for way in MX_WAYS for each in ("mxfp8 mxfp8", "mxfp4 mxfp4", "mxfp8 mxfp4")),
        (None, "nvfp4 mxfp8"),
        *(pytest.param(way, "nvfp4 nvfp4", marks=tiers.slow) for way in MX_WAYS),
    ],
)
def test_dot_mx(way, schemes):
    rng, out = np.random.default_rng(0), np.zeros((32, 64), np.float32)
    (*a, exact_a), (*b, exact_b) = (
        mx_operand(rng, *each) for each in zip(out.shape, schemes.split(), strict=True)
    )
    with running(way):
        multiply_mx[1](*a, *b, out)
    np.testing.assert_allclose(out, exact_a @ exact_b.T, atol=0.02)


@pytest.mark.parametrize("way", ["simulated sm_120", "emulated sm_120"])
def test_a_negative_nvfp4_scale_does_not_lose_its_sign_unseen(way):
    rng, out = np.random.default_rng(0), np.zeros((32, 64), np.float32)
    a, b = (mx_operand(rng, lines, "nvfp4")[:2] for lines in out.shape)
    a[1][9, 5] *= -1
    with running(way):
        multiply_mx[1](*a, *b, out)
    assert np.isnan(out[9]).all() and np.isnan(out).sum() == 64


@tz.kernel
def convert_all(x, out):
    elements = tz.span(tz.program_id(0) * 2048, 2048)
    out[elements] = x[elements].to(out.dtype)


@pytest.mark.parametrize("way", BEST_WAYS)
def test_conversions_that_have_atoms(way):
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    bits = np.arange(0, 1 << 32, 0x138000, dtype=np.uint32)  # ties, subnormals and NaN among them
    for x, dtype in (
        *((codes, each) for each in (np.float32, np.float16, ml_dtypes.bfloat16)),
        (bits.view(np.float32), ml_dtypes.bfloat16),
    ):
        out = np.zeros(len(x), dtype)
        with running(way):
            convert_all[tz.cdiv(len(x), 2048)](x, out)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(out.astype(np.float32), x.astype(dtype).astype(np.float32))


@tz.kernel
def multiply_to_half(x, out):
    out[tz.span(0, 4)] = x[tz.span(0, 4)] * x[3]


@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_a_product_keeps_the_sign_of_zero_as_float16(chip):
    out = np.ones(4, np.float16)
    with emulated(chip):
        multiply_to_half[1](np.float32([-0.0, 0, -1, 2]), out)
    assert out.tobytes() == np.float16([-0.0, 0, -2, 4]).tobytes()


@tz.kernel
def cooperate(x, out, counter):
    tz.set_workgroup(128)
    thread = tz.thread_id()
    out[0, thread] = tz.wave_id() * tz.target().wave_size + tz.lane_id()
    out[1, thread] = tz.wave_shuffle(x[thread], tz.lane_id() + 1)
    out[2, thread] = tz.wave_shuffle(x[thread].to(tz.int8), 3)
    out[3, thread] = tz.shuffle(x[tz.lanes(thread, 3)], 127 - thread)[1]
    own, staged = tz.private(256, x.dtype), tz.shared(128, x.dtype)
    for index in range(8):
        own[index] = x[thread] * index
    staged[thread] = own[thread % 8]
    tz.set_priority(1)
    tz.barrier_arrive()
    tz.atomic_add(counter, 0, x[thread])
    tz.schedule_group("global_read", 1)
    tz.schedule_fence("scalar")
    tz.barrier_wait()
    out[4, thread] = staged[thread ^ 127]


@pytest.mark.parametrize("way", WAYS)
def test_threads_cooperate(way):
    x = np.random.default_rng(0).integers(-100, 100, 129)
    out, counter, threads = np.zeros((5, 128), np.int64), np.zeros(1, np.int64), np.arange(128)
    with running(way):
        cooperate[1](x, out, counter)
    waves = x[:128].reshape(-1, CHIPS[way.split()[1]].wave_size)
    shuffled = np.roll(waves, -1, 1).ravel(), waves[:, 3].repeat(waves.shape[1]), x[:0:-1]
    np.testing.assert_array_equal(out, [threads, *shuffled, (x[:128] * (threads % 8))[::-1]])
    assert counter[0] == x[:128].sum()


@tz.kernel
def one_program(x, same, counter):
    few, many = tz.span(0, 16), tz.span(0, 1024)
    x[few] = x[few] + 1
    same[few] = x[few] * 3
    for _ in range(2):
        x[many] = x[many + 1] - x[5]
        x[0] += x[1000]
    x[1] = tz.atomic_add(counter, 0, 7)
    x[2] = counter[0]


@pytest.mark.parametrize("way", ["simulated sm_90", "emulated gfx950"])
def test_a_kernel_that_never_asks_for_its_thread_runs_as_on_a_cpu(way):
    results = []
    for each in (None, way):
        x, counter = np.random.default_rng(0).integers(-99, 99, 1100), np.full(1, 4)
        with running(each):
            one_program[1](x, x, counter)
        results.append([*x, *counter])
    assert results[0] == results[1] and results[0][1:3] == [4, 11]


@tz.kernel
def meet_in_cluster(x, out):
    tz.set_workgroup(64, cluster=(2, 1, 2))
    own = tz.program_id(2), tz.program_id(1), tz.program_id(0), tz.thread_id()
    x[own] = own[0] * 1000 + own[1] * 100 + own[2] + own[3] * 10_000
    tz.barrier(scope="cluster")
    out[own] = x[own[0] ^ 1, own[1], own[2] ^ 1, 63 - own[3]]


@pytest.mark.parametrize("way", ["simulated gfx1250", "emulated gfx1250"])
def test_a_cluster_meets(way):
    x, out = np.zeros((2, 2, 3, 4, 64), np.int64)
    with running(way):
        meet_in_cluster[4, 3, 2](x, out)
    assert len(np.unique(x)) == x.size
    np.testing.assert_array_equal(out, x[::-1, :, [1, 0, 3, 2], ::-1])


@tz.kernel
def divide(a, b, out):
    elements = tz.span(0, 256)
    out[elements] = a[elements] % b[elements]


@pytest.mark.parametrize("way", ["emulated gfx942", "simulated sm_90"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_remainders_are_exact(way, dtype):
    values = [
        0.0,
        -0.0,
        0.1,
        -3.0,
        7.5,
        1e-40,
        -1e30,
        3e38,
        1e9,
        2.0,
        6.0,
        -1e-20,
        5e5,
        math.inf,
        -math.inf,
        math.nan,
    ]
    a, b = (each.ravel() for each in np.meshgrid(*[np.array(values, dtype)] * 2))
    out = np.empty_like(a)
    with running(way):
        divide[1](a, b, out)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, a % b)


@tz.kernel
def run_atom(a, b, c, a_scale, b_scale, out, name: tz.Const[str], lanes: tz.Const[int]):
    tz.set_workgroup(lanes)
    atom, place = tz.target().atom(name), (tz.program_id(0), tz.thread_id())
    operands = [
        source[*place, tz.lanes(0, count * dtype.itemsize // 4)].bitcast(dtype)
        for source, (dtype, count) in zip((a, b, c, a_scale, b_scale), atom.operands, strict=False)
    ]
    out[*place, tz.lanes(0, atom.result[1])] = atom(*operands).bitcast(tz.uint32)


@each_case
def test_atoms_become_the_instructions_of_the_isa_vectors(name, source):
    case, (chip, _, instruction) = source(name), name.partition("_")
    out = np.zeros_like(case["d"])
    with emulated(chip):
        operands = map(case.get, ("a", "b", "c", "scale_a", "scale_b"))
        run_atom[len(out)](*operands, out, instruction, out.shape[1])
    np.testing.assert_array_equal(out, case["d"])


@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_each_matrix_atoms_body_agrees_with_its_instruction(chip):
    """The emulator shares no lane tables with the atoms."""
    rng, lanes = np.random.default_rng(0), CHIPS[chip].wave_size
    for atom in (each for each in CHIPS[chip].atoms if isinstance(each, tz.MatrixAtom)):
        operands = [
            rng.choice(
                [0.5, 1, 4] if dtype.is_power_of_two else [*range(0 if dtype is tz.uint8 else -4, 5)],
                (1, lanes, count),
            )
            .astype(numpy_dtype(dtype))
            .view(np.uint32)
            for dtype, count in atom.operands
        ]
        if "rdna3" in atom.features:
            operands[0][:, 16:], operands[1][:, 16:] = operands[0][:, :16], operands[1][:, :16]
        results = np.zeros((2, *operands[2].shape), np.uint32)
        for out, how in zip(results, ("simulated", "emulated"), strict=True):
            with running(f"{how} {chip}"):
                run_atom[1](*(*operands, None, None)[:5], out, atom.name, lanes)
        assert results.any()
        np.testing.assert_array_equal(*results.view(numpy_dtype(atom.result[0])), err_msg=atom.name)


@pytest.mark.parametrize("chip", AMD_CHIPS)
@pytest.mark.parametrize("memory", ["shared", "all"])
def test_a_load_that_is_used_late_stays_before_its_barrier(chip, memory):
    @tz.kernel
    def hand_over(out, clears: int, keeps: int):
        tz.set_workgroup(128)
        thread, slots = tz.thread_id(), tz.shared(256, tz.int32).unchecked()
        slots[thread], slots[thread + 128] = thread, thread + 128
        tz.barrier()
        taken = slots[thread + 64]
        tz.barrier(memory=memory)
        if clears:
            slots[thread] = 0
        if keeps:
            out.unchecked()[thread] = taken

    out = np.zeros(128, np.int32)
    with emulated(chip):
        hand_over[1](out, 1, 1)
    np.testing.assert_array_equal(out, np.arange(64, 192))
