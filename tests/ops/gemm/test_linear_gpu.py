"""`linear` on GPU targets: simulated, and for AMD emulated from its binaries, which have to check clean."""

import ml_dtypes
import numpy as np
import pytest
import tiers
from gemm_support import BF16, FP8, NAN_CODES, exact_values, random_operands, random_quantized, worst_row
from gpu_builds import ASSEMBLED_CHIPS
from gpu_support import BEST_WAYS, WAYS, emulated, running, watched
from vectors_support import with_vectors

import terrazzo as tz
from terrazzo.ops import linear
from terrazzo.ops.gemm.gpu.configs import BLOCK_SCALED, CONFIGS, Config
from terrazzo.ops.gemm.program import linear_program
from terrazzo.targets.registry import CHIPS

E8M0, FNUZ = ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fnuz


def with_e8m0(tensor):
    return tz.QuantizedTensor(tensor.data, tensor.scale.astype(E8M0), tensor.scheme)


def operands(tokens, rows, depth, seed=0):
    rng = np.random.default_rng(seed)
    return random_quantized(rng, (tokens, depth), "fp8-group128"), random_quantized(rng, (rows, depth))


def token_counts(chip):
    """One for each configuration, none a whole number of tiles."""
    limits = [config.max_m for config in CONFIGS[chip][:-1]]
    return [1, *(limit + 3 for limit in limits)]


def arguments_for(x, w, out, configs):
    return x, w, None, out, False, configs


@pytest.mark.parametrize("way", WAYS)
def test_every_configuration_with_ragged_edges(way):
    bias = np.random.default_rng(1).standard_normal(150).astype(np.float32)
    for tokens in token_counts(way.split()[1]):
        # The first is split along K, and the second is copied, since its rows are not whole chunks.
        for depth in (1168, 131) if tokens < 100 else (400,):
            x, w = operands(tokens, 150, depth)
            with running(way):
                result = linear(x, w, bias, out_dtype=np.float32)
            assert worst_row(result, x, w, bias) < 1e-5, (tokens, depth)


@pytest.mark.parametrize(
    ("chip", "config"),
    [
        pytest.param(chip, config, marks=() if (chip, number) == ("gfx942", 0) else tiers.slow)
        for chip, own in BLOCK_SCALED.items()
        for number, config in enumerate(own.dense)
    ],
)
def test_scales_in_shared_memory_over_several_refills(chip, config):
    """K has more blocks than a table, in splits that are no whole number of stages."""
    x, w = operands(min(config.block_m + 3, 30), 150, 128 * 74 + 16)
    config, out = config._replace(max_m=1 << 20), np.empty((len(x.data), 150), np.float32)
    if config.split_k_workgroups:
        config = config._replace(
            split_k_workgroups=2 * -(-150 // config.block_n) * -(-len(out) // config.block_m)
        )
    with emulated(chip):
        linear_program(*arguments_for(x, w.packed(), out, (config,)))
    assert worst_row(out, x, w) < 1e-5


def test_a_chip_without_configurations_takes_the_default(monkeypatch):
    monkeypatch.delitem(BLOCK_SCALED, "gfx942")
    monkeypatch.delitem(CONFIGS, "gfx942")  # its waves are 64 wide, and gfx1201's 32
    x, w = operands(19, 40, 256)
    with running("simulated gfx942"):
        assert worst_row(linear(x, w, out_dtype=np.float32), x, w) < 1e-5


@pytest.mark.parametrize("way", BEST_WAYS)
def test_e8m0_scales_and_preshuffled_weights(way):
    for tokens in token_counts(way.split()[1])[::2]:
        x, w = map(with_e8m0, operands(tokens, 200, 272))
        with running(way):
            result = linear(x, w.packed())
        assert result.dtype == BF16
        assert worst_row(result, x, w) < 4e-3


@pytest.mark.parametrize("chip", CHIPS)
def test_main_loops_have_no_bank_conflicts(chip):
    for tokens in token_counts(chip):
        x, w = map(with_e8m0, operands(tokens, 16, 128))
        plain = operands(tokens, 16, 128)
        with tz.simulate(chip) as run:
            linear(x, w.packed())
            linear(*plain, np.zeros(16, np.float32), out_dtype=np.float32)
        assert not run.bank_conflicts


MIXES = [
    (BF16, "fp8-block128"),
    (np.float16, "fp8-group128"),
    (np.float32, "fp8-block128"),
    (BF16, BF16),
    ("fp8-block128", np.float16),
    (np.float16, BF16),
]


@pytest.mark.parametrize(("number", "way"), list(enumerate(BEST_WAYS)))
def test_float_operands(number, way):
    rng = np.random.default_rng(number)
    for kinds in (MIXES[0], MIXES[1 + number % (len(MIXES) - 1)]):
        x, w = (
            random_quantized(rng, shape, kind)
            if isinstance(kind, str)
            else rng.standard_normal(shape).astype(kind)
            for shape, kind in zip(((37, 1100), (140, 1100)), kinds, strict=True)
        )
        with running(way):
            result = linear(x, w, out_dtype=np.float32)
        assert worst_row(result, x, w) < 1e-5, kinds


SCHEME_PAIRS = [
    ("emulated gfx942", "int8-row", "int8-row"),
    ("emulated gfx942", "fp8-row", "fp8-tensor"),
    ("emulated gfx950", "mxfp4", "mxfp4"),
    ("emulated gfx1250", "mxfp8", "mxfp8"),
    ("emulated gfx1201", "mxfp8", "mxfp4"),
    ("simulated sm_90", "nvfp4", "nvfp4"),
    *(("emulated sm_120", scheme, scheme) for scheme in ("mxfp8", "mxfp4", "nvfp4")),
    ("simulated gfx950", "int4-group128", "int4-group128"),
    pytest.param("simulated sm_90", "int4-group32", "int4-group32", marks=tiers.slow),
]


@pytest.mark.parametrize(("way", "x_scheme", "w_scheme"), SCHEME_PAIRS)
def test_other_schemes(way, x_scheme, w_scheme):
    rng = np.random.default_rng(0)
    x, w = random_quantized(rng, (13, 1072), x_scheme), random_quantized(rng, (140, 1072), w_scheme)
    with running(way):
        result = linear(x, w.packed() if "fp4" in w_scheme else w, out_dtype=np.float32)
    assert worst_row(result, x, w) < 1e-5


@pytest.mark.parametrize(
    ("way", "precision", "low", "high"),
    [("emulated sm_89", "exact", 0, 1e-5), ("emulated sm_89", "fast", 1e-5, 2e-3)],
)
def test_adas_fp8_instruction_serves_only_the_fast_precision(way, precision, low, high):
    x, w = operands(5, 40, 512)
    with running(way):
        assert low < worst_row(linear(x, w, out_dtype=np.float32, precision=precision), x, w) < high


@pytest.mark.parametrize("way", [*BEST_WAYS, "emulated sm_80"])
def test_every_code_is_exact_and_nan_reaches_its_row_and_column(way):
    """On gfx942 this proves the conversion to e4m3fnuz, in the loop and ahead of it."""
    codes = np.zeros((256, 128), np.uint8)
    codes[np.arange(256), np.arange(256) % 128] = np.arange(256)
    every = tz.QuantizedTensor(codes.view(FP8), np.ones((2, 1), np.float32), "fp8-block128")
    bias = np.zeros(256, np.float32)
    for tokens in (256, 3200 if "gfx942" in way else 1280):
        x = tz.QuantizedTensor(
            np.resize(codes, (tokens, 128)).view(FP8), np.ones((tokens, 1), np.float32), "fp8-group128"
        )
        with running(way):
            result = linear(x, every, bias, out_dtype=np.float32)
        assert np.isnan(result[NAN_CODES, :]).all() and np.isnan(result[:, NAN_CODES]).all()
        np.testing.assert_array_equal(result, exact_values(x) @ exact_values(every).T)


@pytest.mark.parametrize("way", ["emulated gfx942", "simulated gfx950"])
def test_fnuz_operands(way):
    x, w = operands(20, 130, 256)
    data = np.where(w.data.view(np.uint8) == 0x80, 0x7F, w.data.view(np.uint8)).view(FNUZ)
    w = tz.QuantizedTensor(data, w.scale, w.scheme)
    with running(way):
        assert worst_row(linear(x, w, out_dtype=np.float32), x, w) < 1e-5


def test_strided_misaligned_and_empty_operands():
    x, w = operands(9, 40, 257)
    views = {
        "misaligned": lambda data: data[:, 1:],
        "strided": lambda data: np.asfortranarray(data[:, 1:]),
        "reversed": lambda data: np.ascontiguousarray(data[:, 1:])[::-1],
        "empty": lambda data: data[:, :0],
    }
    for name, view in views.items():
        blocks = 0 if name == "empty" else 2
        a, b = (tz.QuantizedTensor(view(each.data), each.scale[:, :blocks], each.scheme) for each in (x, w))
        with tz.simulate("sm_90"):
            result = linear(a, b, out_dtype=np.float32)
        assert not result.any() if name == "empty" else worst_row(result, a, b) < 1e-5, name


@pytest.mark.parametrize("way", ["simulated gfx1250", "emulated gfx1250"])
def test_a_cluster_shares_its_loads(way):
    (x, w), out = operands(150, 300, 384), np.empty((150, 300), np.float32)
    with running(way):
        linear_program(*arguments_for(x, w, out, (Config(None, 64, 128, 128, 3, cluster=(2, 2)),)))
    assert worst_row(out, x, w) < 1e-5


def test_more_tokens_than_one_band():
    (x, w), out = operands(16 * 16 + 20, 16, 128), np.empty((16 * 16 + 20, 16), np.float32)
    with emulated("gfx1201"):
        linear_program(*arguments_for(x, w, out, (Config(None, 16, 32, 64, 2),)))
    assert worst_row(out, x, w) < 1e-5


@pytest.mark.parametrize("chip", ASSEMBLED_CHIPS)
def test_no_kernel_spills(chip):
    pytest.importorskip("ziglang" if CHIPS[chip].backend.driver == "amd" else "nvidia.cu13")
    (x, w), out = operands(1, 1, 1), np.empty((1, 1), BF16)
    for kernel in linear_program.report(chip)(*arguments_for(x, w, out, None)).kernels:
        assert kernel.binary.resources.private_bytes == 0, kernel


@pytest.mark.parametrize("way", BEST_WAYS)
@with_vectors
def test_aiter_vector(way, vectors):
    case = vectors("gemm_a8w8_blockscale")
    x = tz.QuantizedTensor(case["XQ"], case["x_scale"], "fp8-group128")
    w = tz.QuantizedTensor(case["WQ"], case["w_scale"], "fp8-block128")
    with running(way):
        result = linear(x, w, case["expected"][0] * 0, out_dtype=tz.float32)
    assert ((result - case["expected"]).norm(dim=1) / case["expected"].norm(dim=1)).max() < 1e-5


DECODED = [
    (BF16, "int4-group128"),
    (np.float16, "int4-group128"),
    (np.float16, "int4-group32"),
    (BF16, BF16),
    ("int8-row", "int8-row"),
    ("fp8-row", "fp8-tensor"),
    ("fp8-group128", "int4-group128"),
    (BF16, "fp8-group128"),
    (BF16, "int8-row"),
    (BF16, "mxfp4"),
    (np.float16, "mxfp8"),
    ("fp8-row", "nvfp4"),
    ("mxfp8", "fp8-block128"),
]


@tiers.slow
@pytest.mark.parametrize("chip", ["gfx1100", "gfx1200"])
@pytest.mark.parametrize(
    "kinds", DECODED, ids=lambda kinds: "-".join(getattr(x, "__name__", x) for x in kinds)
)
def test_rdnas_tiles_for_each_kind_of_operand(chip, kinds):
    """K ends in the first half of a block, and the smallest tile splits it."""
    binaries = []
    for tokens, depth in ((5, 1056), (70, 288), (300, 288), (1030, 160)):
        x, w = random_operands(*kinds, tokens, 140, depth)
        if kinds == DECODED[0]:  # without offsets, it takes the large tile
            w = tz.QuantizedTensor(w.data, w.scale, w.scheme)
        is_packed = isinstance(kinds[1], str) and (chip == "gfx1100") == (DECODED.index(kinds) % 2 == 0)
        with emulated(chip) as device, watched(device, binaries.append):
            result = linear(x, w.packed() if is_packed else w, out_dtype=np.float32)
        assert worst_row(result, x, w) < 1e-5, tokens
    assert not any(each.resources.spilled_registers for each in binaries)


@tiers.slow
def test_groups_narrower_than_an_mma_do_not_each_take_one():
    """A product for each group would make a kernel that takes many times as long to compile."""
    lengths = []
    for scheme in ("fp8-group8", "fp8-group1"):
        (x, w), binaries = random_operands(BF16, scheme, 5, 40, 144), []
        with emulated("gfx1100") as device, watched(device, binaries.append):
            assert worst_row(linear(x, w, out_dtype=np.float32), x, w) < 1e-5
        lengths.append(len(binaries[0].assembly))
    assert lengths[1] < 2 * lengths[0]
