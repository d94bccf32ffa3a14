"""`mma`, `wgmma` and `tcgen05.mma`, bit for bit: their fragments, descriptors, scales and rounding.

Each case is compared with a model of the rounding in NumPy, and where `mmasim` is installed, with that too.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from tiers import slow
from verify.nvidia import isa_layouts as layouts
from verify.nvidia.support import run

from terrazzo.verify.emulation.launches import aligned_zeros

N = 48
DTYPES = {"f32": np.float32, "tf32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
DTYPES |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e3m2": ml_dtypes.float6_e3m2fn}
DTYPES |= {"e2m3": ml_dtypes.float6_e2m3fn, "e2m1": ml_dtypes.float4_e2m1fn, "ue4m3": ml_dtypes.float8_e4m3fn}
DTYPES |= {"ue8m0": ml_dtypes.float8_e8m0fnu, "s8": np.int8, "u8": np.uint8, "s32": np.int32}
ARCHITECTURES = {80: "Ampere", 89: "Ada Lovelace", 90: "Hopper", 100: "Blackwell", 120: "RTX Blackwell"}


class Product(NamedTuple):
    """An instruction, and how its chip rounds: the products in a run, and the bits that it keeps of them."""

    name: str
    chip: int
    types: str  # Of D, A, B and any scales.
    k: int
    run: int
    kept: int
    kind: str = ""
    blocks: int = 0

    def __str__(self):
        return "-".join(map(str, (self.name, f"sm_{self.chip}", *self.types.split(), self.kind, self.blocks)))


PRODUCTS = [
    Product("mma", 80, "f32 bf16 bf16", 16, 8, 24),
    Product("mma", 80, "f16 f16 f16", 16, 8, 24),
    Product("mma", 80, "f32 tf32 tf32", 8, 4, 24),
    Product("mma", 89, "f32 e4m3 e5m2", 32, 16, 13),
    Product("mma", 90, "f32 f16 f16", 16, 16, 25),
    Product("mma", 120, "f32 e4m3 e4m3", 32, 32, 25),
    Product("mma", 120, "f32 e3m2 e2m1", 32, 32, 25, "f8f6f4"),
    Product("mma", 120, "f32 e4m3 e2m3 ue8m0", 32, 32, 25, "mxf8f6f4", 1),
    Product("mma", 120, "f32 e2m1 e2m1 ue8m0", 64, 64, 35, "mxf4", 2),
    Product("mma", 120, "f32 e2m1 e2m1 ue4m3", 64, 64, 35, "mxf4nvf4", 4),
    Product("wgmma", 90, "f32 bf16 bf16", 16, 16, 25),
    Product("wgmma", 90, "f16 f16 f16", 16, 16, 25),
    Product("wgmma", 90, "f32 tf32 tf32", 8, 8, 25),
    Product("wgmma", 90, "f32 e4m3 e4m3", 32, 32, 13),
    Product("wgmma", 90, "f16 e5m2 e4m3", 32, 32, 13),
    Product("tcgen05", 100, "f32 bf16 bf16", 16, 16, 25, "f16"),
    Product("tcgen05", 100, "f16 f16 f16", 16, 16, 25, "f16"),
    Product("tcgen05", 100, "f32 tf32 tf32", 8, 8, 25, "tf32"),
    Product("tcgen05", 100, "f32 e5m2 e3m2", 32, 32, 25, "f8f6f4"),
    Product("tcgen05", 100, "f32 e4m3 e2m1 ue8m0", 32, 32, 25, "mxf8f6f4", 1),
    Product("tcgen05", 100, "f32 e2m1 e2m1 ue8m0", 64, 64, 35, "mxf4", 2),
    Product("tcgen05", 100, "f32 e2m1 e2m1 ue4m3", 64, 64, 35, "mxf4nvf4", 4),
]


def operands(product, m, n):
    """C, A, B as (n, k), and any scales. Some values are zero, subnormal or not finite."""
    rng, k, made = np.random.default_rng(0), product.k, []
    shapes = (m, n), (m, k), (n, k), (m, product.blocks), (n, product.blocks)
    for at, (type, shape) in enumerate(
        zip((types := product.types.split()) + types[3:], shapes, strict=False)
    ):
        if type in ("s8", "u8", "s32"):
            made.append(rng.integers(-(2**31), 2**31, shape).astype(DTYPES[type]))
            continue
        info = ml_dtypes.finfo(DTYPES[type])
        values = rng.standard_normal(shape) * np.exp2(rng.integers(-5, 3, shape))
        if at < 3:
            values *= rng.random(shape) > 0.1
            values[1] *= float(info.smallest_normal)
            values[2, 0], values[3, 1] = (np.inf, np.nan) if info.bits >= 8 else (0, 0)
        made.append((values if at < 3 else abs(values)).astype(DTYPES[type]))
    return made


def exponents(values, dtype):
    return np.maximum(np.frexp(values)[1] - 1, ml_dtypes.finfo(dtype).minexp)


def modelled(product, c, a, b, *scales):
    """Aligns the terms of each run to their largest exponent, cuts them, and then cuts their sum."""
    if "tf32" in product.types:
        a, b = ((each.view(np.uint32) & 0xFFFFE000).view(np.float32) for each in (a, b))
    dtype, factors = c.dtype, []
    for at, each in enumerate((a, b)):
        value = each.astype(np.float64)
        exponent = exponents(value, each.dtype) * (product.k < 64)
        if scales:
            scale = scales[at].astype(np.float64).repeat(product.k // product.blocks, 1)
            value, exponent = value * scale, exponent + exponents(scale, scales[at].dtype)
        factors.append((value, exponent))
    terms, places = factors[0][0][:, None] * factors[1][0], factors[0][1][:, None] + factors[1][1]
    places, total = np.where(terms == 0, -500, places), c.astype(np.float64)
    for run_terms, run_places in zip(
        *(np.split(each, product.k // product.run, 2) for each in (terms, places)), strict=True
    ):
        zero = -139 if product.k == 64 else (-21 if dtype == np.float16 else -133) + (product.chip < 90)
        top = np.maximum(run_places.max(2), np.where(total == 0, zero, exponents(total, dtype)))
        unit = np.exp2(top - product.kept)
        groups = run_terms.reshape(*c.shape, -1, 16 if product.k == 64 else 1).sum(3)
        total = (np.trunc(groups / unit[..., None]).sum(2) + np.trunc(total / unit)) * unit
        if dtype == np.float32:
            unit = np.exp2(exponents(total, dtype) - float(min(product.kept, 23)))
            total = np.trunc(total / unit) * unit
        total = total.astype(dtype).astype(np.float64)
    return (total + 0.0).astype(dtype)


def simulated(product, c, a, b, *scales):
    sim, torch = pytest.importorskip("mmasim.nv_ptx.sim"), pytest.importorskip("torch")

    def tensor(array):
        name = array.dtype.name
        if name.startswith(("float6", "float4")):
            codes = array.view(np.uint8) << 2 * (name.startswith("float4") and product.k < 64)
            return torch.from_numpy(codes if product.k < 64 else codes[:, ::2] | codes[:, 1::2] << 4)
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))

    d, a_type, b_type, *scale = product.types.split()
    parts = [f"m{c.shape[0]}n{c.shape[1]}k{product.k}", product.kind and f"kind::{product.kind}"]
    parts += [
        scales and f"block{product.k // product.blocks}",
        d,
        a_type,
        b_type,
        d * (product.name == "mma"),
        *scale,
    ]
    name = {"mma": "MMA", "wgmma": "WGMMA", "tcgen05": "TCGen05MMA"}[product.name] + "BlockScale" * bool(
        scales
    )
    model = getattr(sim, name)(ARCHITECTURES[product.chip], ".".join(filter(None, parts)))
    arguments = [
        tensor(a),
        tensor(b).T,
        tensor(c),
        *((tensor(scales[0]), tensor(scales[1]).T) if scales else ()),
    ]
    return model(*arguments).numpy()


def bits_of(array):
    return array.itemsize * 8 if array.dtype.kind in "iu" else ml_dtypes.finfo(array.dtype).bits


def packed(array, bits):
    """Each row's bytes, with its elements `bits` apart."""
    digits = np.unpackbits(np.ascontiguousarray(array)[..., None].view(np.uint8), axis=-1, bitorder="little")
    return np.packbits(digits[..., :bits].reshape(*array.shape[:-1], -1), axis=-1, bitorder="little")


def in_registers(array, k):
    """Each row as words. FP4 among wider types is in the middle of a byte."""
    codes = array.view(np.uint8) << 2 if bits_of(array) == 4 and k < 64 else array
    return packed(codes, 256 // k).view(np.uint32)


def fragment(array, k):
    return in_registers(array.T.ravel()[layouts.factor_fragment(len(array), 256 // k)], k)


def in_shared(array, major, swizzle):
    """A tile in which `array` is the last step along K, and that step's descriptor at address 0."""
    if bits_of(array) < 8:  # Sixteen are packed, and padded to a chunk unless there are 64.
        chunks = packed(array.reshape(len(array), 2, -1), bits_of(array))
        array = np.pad(chunks, ((0, 0), (0, 0), (0, 16 - chunks.shape[2]))).reshape(len(array), 32)
    size, image = array.itemsize, np.zeros(layouts.TILE_ROWS * layouts.TILE_BYTES, np.uint8)
    places = layouts.shared_tile(major, swizzle, size)[: len(array), -array.shape[1] :]
    image.view(array.dtype)[places // size] = array
    return image, layouts.descriptor(major, swizzle, size, False) + int(places[0, 0]) // 16


def execute(body, registers, target, tiles=()):
    """Gives each thread a row of `registers` in %v, and the tiles' descriptors in %d0 and %d1."""
    threads, count = registers.shape
    registers = np.ascontiguousarray(registers, np.uint32)
    shared = aligned_zeros(65536)
    lines = [
        f".reg .b32 %v<{count}>; .shared .align 1024 .b8 tiles[65536];",
        f"mad.wide.u32 %at, %t, {4 * count}, %x0;",
    ]
    lines += [f"ld.b32 %v{at}, [%at+{4 * at}];" for at in range(count)]
    lines += ["setp.eq.u32 %p0, %t, 0; setp.lt.u32 %p1, %t, 32; setp.eq.u32 %p2, %t, %t;"]
    for at, (image, descriptor) in enumerate(tiles):
        shared[32768 * at :][:32768] = image
        lines += [f"mov.u64 %d{at}, tiles+{32768 * at}; shr.u64 %d{at}, %d{at}, 4;"]
        lines += [f"add.u64 %d{at}, %d{at}, {descriptor | ('100' in target) << 46};"]
    if tiles:
        lines += [
            """@%p0 mbarrier.init.shared.b64 [tile], 1; @%p0 mbarrier.init.shared.b64 [tile+8], 1; bar.sync 0;
            @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [tile], 65536;
            @%p0 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tiles], [%x1], 65536, [tile];
            filled: mbarrier.try_wait.parity.shared.b64 %p3, [tile], 0; @!%p3 bra filled;"""
        ]
    lines += [body, *(f"st.b32 [%at+{4 * at}], %v{at};" for at in range(count))]
    run("\n".join(lines), registers, shared, threads=threads, target=target)
    return registers


def vector(first, count):
    return f"{{{', '.join(f'%v{at}' for at in range(first, first + count))}}}"


def with_accumulator(c, others, launch):
    """Calls `launch` with the registers, and the number of them that hold C. Returns D."""
    places = layouts.accumulator_fragment(*c.shape)
    words = c.T.ravel()[places].view(np.uint32)
    after, d = launch(np.hstack([words, *others]), words.shape[1]), np.zeros(c.size, c.dtype)
    d[places] = after[:, : words.shape[1]].copy().view(c.dtype)
    return d.reshape(c.shape[::-1]).T


def by_mma(product, c, a, b, *scales):
    d, a_type, b_type, *scale = product.types.split()
    kind = f".kind::{product.kind}" * bool(
        product.kind
    ) + f".block_scale.scale_vec::{product.blocks}X" * bool(scales)
    opcode = ".".join([f"mma.sync.aligned.m16n8k{product.k}.row.col{kind}", d, a_type, b_type, d, *scale])
    byte = 4 - product.blocks
    words = [
        np.pad(each.view(np.uint8), ((0, 0), (byte, 0)))[layouts.scale_rows(len(each))] for each in scales
    ]

    def launch(registers, count):
        rest = f", %v{count + 6}, {{{byte}, 1}}, %v{count + 7}, {{{byte}, 3}}" * bool(scales)
        sums = vector(0, count)
        body = f"{opcode} {sums}, {vector(count, 4)}, {vector(count + 4, 2)}, {sums}{rest};"
        return execute(body, registers, f"sm_{product.chip}{'a' * (product.chip >= 90)}")

    factors = [fragment(each, product.k) for each in (a, b)]
    return with_accumulator(c, [*factors, *(each.view(np.uint32) for each in words)], launch)


def by_wgmma(product, c, a, b, majors=("K", "K"), swizzle=128, negates=False):
    """A's major is None if it is in registers."""
    tiles = [in_shared(each, major or "K", swizzle) for each, major in zip((a, b), majors, strict=True)]
    options = ["%p2", *[str(1 - 2 * negates), "1"] * ("s32" not in product.types)]
    options += [str(int(major == "MN")) for major in majors if major and product.k == 16]

    def launch(registers, count):
        body = f"""wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{N}k{product.k}.{".".join(product.types.split())}
            {vector(0, count)}, {"%d0" if majors[0] else vector(count, 4)}, %d1, {", ".join(options)};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
        return execute(body, registers, "sm_90a", tiles)

    return with_accumulator(c, [fragment(a, product.k)], launch)


def in_tensor_memory(body, columns, tiles=()):
    """Puts 64 columns at the address %r0, which is %r1 in the warp's lanes, and gives them after `body`."""
    text = f"""@%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [tile+16], 64; bar.sync 0;
    ld.shared.b32 %r0, [tile+16]; and.b32 %r1, %t, 96; mad.lo.u32 %r1, %r1, 65536, %r0;
    tcgen05.st.sync.aligned.32x32b.x64.b32 [%r1], {vector(0, 64)}; tcgen05.wait::st.sync.aligned; bar.sync 0;
    {body}
    tcgen05.ld.sync.aligned.32x32b.x64.b32 {vector(0, 64)}, [%r1]; tcgen05.wait::ld.sync.aligned; bar.sync 0;
    @%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r0, 64;"""
    return execute(text, columns, "sm_100a", tiles)


COMMIT = """@%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [tile+8];
done: mbarrier.try_wait.parity.shared.b64 %p3, [tile+8], 0; @!%p3 bra done;"""


def by_tcgen05(product, c, a, b, *scales, majors=("K", "K"), swizzle=128, negates=False):
    """A's major is None if it is in tensor memory. Its columns follow those of D and of the scales."""
    (d, a_type, b_type, *scale), lanes = product.types.split(), layouts.tensor_lanes(len(c))
    columns, byte = np.zeros((128, 64), np.uint32), 4 - product.blocks
    columns[lanes, :N], columns[lanes, 56:] = c.view(f"u{c.itemsize}"), in_registers(a, product.k)
    for first, each in zip((48, 52), scales, strict=False):
        lane, at = np.divmod(layouts.tensor_scales()[: len(each), :, byte:], 1 << 18)
        columns.view(np.uint8)[lane, 4 * first + at] = each.view(np.uint8)[:, None]
    sides = [(major or "K")[0] for major in majors]
    bits = layouts.instruction_descriptor(
        len(c), N, product.k < 64 and d, a_type, b_type, sides, negates, *scale
    )
    kind, rest = product.kind, ""
    if scales:
        kind, rest = f"{kind}.block_scale.block{product.k // product.blocks}", "[%r0+48], [%r0+52],"
        bits |= byte << 4 | byte << 29
    source = "%d0" if majors[0] else "[%r0+56]"
    body = f"@%p0 tcgen05.mma.cta_group::1.kind::{kind} [%r0], {source}, %d1, {bits}, {rest} %p2; {COMMIT}"
    tiles = [in_shared(each, major or "K", swizzle) for each, major in zip((a, b), majors, strict=True)]
    return in_tensor_memory(body, columns, tiles)[lanes, :N].astype(f"u{c.itemsize}").view(c.dtype)


WAYS = {"mma": (by_mma, 16, 8), "wgmma": (by_wgmma, 64, N), "tcgen05": (by_tcgen05, 128, N)}


def assert_same(found, expected):
    bits = f"u{found.itemsize}"
    assert np.isfinite(expected).mean() > 0.4
    np.testing.assert_array_equal(
        found.view(bits), np.where(np.isnan(expected), np.iinfo(bits).max >> 1, expected.view(bits))
    )


@pytest.fixture(autouse=True)
def quiet_floats():
    with np.errstate(invalid="ignore", over="ignore"):
        yield


@pytest.mark.parametrize("reference", [modelled, pytest.param(simulated, marks=slow, id="mmasim")])
@pytest.mark.parametrize("product", PRODUCTS, ids=str)
def test_rounding(product, reference):
    multiply, m, n = WAYS[product.name]
    arrays = operands(product, m, n)
    assert_same(multiply(product, *arrays), reference(product, *arrays))


@pytest.mark.parametrize("powers", [(-36, -36), (-70, -70), (-100, 100), (38, 38), (60, 55), (0, -120)])
@pytest.mark.parametrize("product", [PRODUCTS[0], PRODUCTS[10]], ids=str)
def test_rounding_far_from_one(product, powers):
    """Around where products stop being exact in float32, and where they leave its range."""
    (multiply, m, n), rng = WAYS[product.name], np.random.default_rng(1)
    shapes = (m, n), (m, product.k), (n, product.k)
    c, a, b = (
        (rng.standard_normal(shape) * 2.0**power * (rng.random(shape) > 0.3)).astype(DTYPES[type])
        for shape, power, type in zip(shapes, (sum(powers), *powers), product.types.split(), strict=True)
    )
    assert_same(multiply(product, c, a, b), modelled(product, c, a, b))


@pytest.mark.parametrize("product", [PRODUCTS[at] for at in (0, 2, 3, 4, 5, 7, 13, 19)], ids=str)
def test_rounding_of_finite_values_at_any_scale(product):
    """With no infinity or NaN, sums stay in 32-bit lanes, up to the ends of their range."""
    (multiply, m, n), rng, types = WAYS[product.name], np.random.default_rng(2), product.types.split()
    shapes = (m, n), (m, product.k), (n, product.k)
    for _ in range(12 if product.name == "mma" else 2):
        arrays = []
        for shape, type, limit in zip(shapes, types, (104, 42, 42), strict=False):
            info = ml_dtypes.finfo(DTYPES[type])
            powers = rng.integers(max(info.minexp - 2, -limit), min(info.maxexp - 1, limit), 2)
            values = rng.uniform(1, 2, shape) * np.exp2(rng.integers(min(powers), max(powers) + 1, shape))
            signs = rng.choice([-1, 0, 1], shape, p=rng.dirichlet([1, 1, 1]))
            arrays.append((values * signs).astype(DTYPES[type]))
        for rows in (m, n) if product.blocks else ():
            arrays.append(np.exp2(rng.integers(-20, 20, (rows, 1))).astype(DTYPES["ue8m0"]))
        assert_same(multiply(product, *arrays), modelled(product, *arrays))


@pytest.mark.parametrize("product", [PRODUCTS[4], PRODUCTS[5]], ids=str)
def test_the_largest_sum_of_a_run(product):
    dtype = DTYPES[product.types.split()[1]]
    a = np.full((16, product.k), 2 - float(ml_dtypes.finfo(dtype).eps), dtype)
    c, b = np.full((16, 8), 1.999, np.float32), a[:8].copy()
    a[::2], c[::2] = -a[::2], -c[::2]
    assert_same(by_mma(product, c, a, b), modelled(product, c, a, b))


@pytest.mark.parametrize("swizzle", layouts.SWIZZLES)
@pytest.mark.parametrize(
    ("product", "m", "majors"),
    [
        (Product("wgmma", 90, "f32 f16 f16", 16, 16, 25), 64, ("MN", "K")),
        (Product("wgmma", 90, "f32 f16 f16", 16, 16, 25), 64, ("K", "MN")),
        (Product("tcgen05", 100, "f32 f16 f16", 16, 16, 25, "f16"), 64, ("MN", "K")),
        (Product("tcgen05", 100, "f32 e4m3 e5m2", 32, 32, 25, "f8f6f4"), 128, ("K", "MN")),
    ],
    ids=str,
)
def test_every_swizzle_and_major(product, m, majors, swizzle):
    c, a, b = operands(product, m, N)
    found = WAYS[product.name][0](product, c, a, b, majors=majors, swizzle=swizzle, negates=True)
    assert_same(found, modelled(product, c, -a, b))


@pytest.mark.parametrize("product", [PRODUCTS[at] for at in (10, 12, 13, 15, 18, 21)], ids=str)
def test_a_from_registers_or_tensor_memory(product):
    arrays = operands(product, 128 if product.blocks else 64, N)
    assert_same(WAYS[product.name][0](product, *arrays, majors=(None, "K")), modelled(product, *arrays))


@pytest.mark.parametrize("name", ["wgmma", "tcgen05"])
def test_integers_wrap(name):
    product, (multiply, m, n) = Product(name, 0, "s32 u8 s8", 32, 32, 0, "i8"), WAYS[name]
    c, a, b = operands(product, m, n)
    c[0] = np.iinfo(np.int32).max
    np.testing.assert_array_equal(multiply(product, c, a, b), c + a.astype(np.int32) @ b.T.astype(np.int32))


@pytest.mark.parametrize(("m", "k"), [(8, 4), (16, 16)])
def test_float64_products(m, k):
    rng, (quad, in_quad) = np.random.default_rng(0), np.divmod(np.arange(32), 4)
    c, a, b = (rng.integers(-(2**20), 2**20, shape).astype(np.float64) for shape in ((m, 8), (m, k), (k, 8)))
    sums = [(top + quad, 2 * in_quad + odd) for top in range(0, m, 8) for odd in (0, 1)]
    rows = [a[top + quad, left + in_quad] for left in range(0, k, 4) for top in range(0, m, 8)]
    columns = [b[left + in_quad, quad] for left in range(0, k, 4)]
    values = np.stack([*(c[each] for each in sums), *rows, *columns], 1)
    names = [f"%d{at}" for at in range(values.shape[1])]
    d, x, y = (f"{{{', '.join(each)}}}" for each in np.split(names, [len(sums), len(sums) + len(rows)]))
    loads = "".join(f"ld.f64 {name}, [%at+{8 * at}];" for at, name in enumerate(names))
    stores = "".join(f"st.f64 [%at+{8 * at}], %d{at};" for at in range(len(sums)))
    product = f"mma.sync.aligned.m{m}n8k{k}.row.col.f64.f64.f64.f64 {d}, {x}, {y}, {d};"
    run(f"mad.wide.u32 %at, %t, {8 * len(names)}, %x0; {loads} {product} {stores}", values)
    np.testing.assert_array_equal(values.T[: len(sums)], [(c + a @ b)[each] for each in sums])


def test_fp8_wgmma_drops_what_is_13_bits_below_the_accumulator():
    ones, c = np.ones((128, 32), ml_dtypes.float8_e4m3fn), np.full((128, N), 2.0**14, np.float32)
    assert (by_wgmma(PRODUCTS[13], c[:64], ones[:64], ones[:N]) == 2.0**14).all()
    blackwell = Product("tcgen05", 100, "f32 e4m3 e4m3", 32, 32, 25, "f8f6f4")
    assert (by_tcgen05(blackwell, c, ones, ones[:N]) == 2.0**14 + 32).all()


@pytest.mark.parametrize("shape", ["32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"])
def test_each_shape_of_tensor_memory_access(shape):
    """Loads from the first columns, and stores those registers to later ones, in the same shape."""
    columns = np.random.default_rng(0).integers(0, 2**32, (128, 64), np.uint32)
    lane, column = np.divmod(layouts.tensor_fragment(shape), 1 << 16)
    count, split = lane.shape[1], ", 2" * (shape == "16x32bx2")
    first = 0 if shape == "32x32b" else 16
    body = f"""tcgen05.ld.sync.aligned.{shape}.x2.b32 {vector(0, count)}, [%r1+{first << 16}]{split};
    tcgen05.st.sync.aligned.{shape}.x2.b32 [%r1+16]{split}, {vector(0, count)};
    tcgen05.st.sync.aligned.32x32b.x{count}.b32 [%r1+32], {vector(0, count)};
    tcgen05.wait::st.sync.aligned;"""
    expected, lane = columns.copy(), lane + 32 * np.arange(4)[:, None, None]
    expected[lane, column + 16] = loaded = columns[lane + first, column]
    expected[:, 32 : 32 + count] = loaded.reshape(128, count)
    np.testing.assert_array_equal(in_tensor_memory(body, columns), expected)


def test_packing_takes_the_low_halves_of_two_columns():
    columns = np.random.default_rng(0).integers(0, 2**32, (128, 64), np.uint32)
    body = f"""tcgen05.ld.sync.aligned.32x32b.x2.pack::16b.b32 {vector(0, 2)}, [%r1];
    tcgen05.st.sync.aligned.32x32b.x2.b32 [%r1+4], {vector(0, 2)};
    tcgen05.st.sync.aligned.32x32b.x2.unpack::16b.b32 [%r1+8], {vector(0, 2)};
    tcgen05.wait::st.sync.aligned;"""
    after, halves = in_tensor_memory(body, columns.copy()).view(np.uint16), columns[:, :4].astype(np.uint16)
    np.testing.assert_array_equal(after[:, 8:12], halves)
    np.testing.assert_array_equal(after[:, 16:24:2], halves)


@pytest.mark.parametrize(
    ("form", "rows", "words"),
    [
        ("128x256b", np.arange(128), 8),
        ("64x128b.warpx2::02_13", np.r_[:64, :64], 4),
        ("64x128b.warpx2::01_23", np.r_[:32, :32, 32:64, 32:64], 4),
        ("32x128b.warpx4", np.arange(128) % 32, 4),
    ],
)
def test_copies_to_tensor_memory(form, rows, words):
    source = np.random.default_rng(0).integers(0, 2**32, (128, 8), np.uint32)
    body, tiles = f"@%p0 tcgen05.cp.cta_group::1.{form} [%r0], %d0; {COMMIT}", [in_shared(source, "K", 64)]
    expected = np.pad(source[rows, :words], ((0, 0), (0, 64 - words)))
    np.testing.assert_array_equal(in_tensor_memory(body, np.zeros((128, 64), np.uint32), tiles), expected)
