"""Buffers, atomics, copies to LDS, tensor DMA, scratch and flat addresses."""

import numpy as np
import pytest
from amd_assembly import CHIPS, WAVE_SIZES
from verify.amd.emulator.support import compile_llvm, compute, fault, run

import terrazzo as tz

every_chip = pytest.mark.parametrize("chip", CHIPS)


def scalars(first, *values):
    return "".join(f"s_mov_b32 s{first + at}, {value}\n" for at, value in enumerate(values))


def descriptor(chip, size):
    """In s[20:23], for the tensor at s[12:13]."""
    if chip == "gfx1250":
        return scalars(20, "s12", 0, size >> 7, 0) + f"s_or_b32 s21, s13, {(size & 127) << 25}\n"
    return scalars(20, "s12", "s13", size, 0x31027000 if WAVE_SIZES[chip] == 32 else 0x27000)


@every_chip
def test_a_buffer_reads_zero_and_drops_stores_past_its_size(chip):
    data, lanes = np.arange(1, 21, dtype=np.uint32), WAVE_SIZES[chip]
    body = f"""
        {descriptor(chip, 64)}
        s_mov_b32 s24, 8
        buffer_load_b32 v80, v1, s[20:23], s24 offen offset:4
        buffer_store_b32 v0, v1, s[20:23], s24 offen
    """
    (got,) = compute(body, chip, [np.zeros(lanes)], tensors=[data])
    np.testing.assert_array_equal(got, np.pad(np.arange(4, 17), (0, lanes - 13)))
    np.testing.assert_array_equal(data, [1, 2, *range(14), 17, 18, 19, 20])


@pytest.mark.parametrize(("chip", "kept"), [("gfx942", 3), ("gfx1201", 3), ("gfx1250", 2)])
def test_a_vector_is_cut_at_the_end_of_a_buffer(chip, kept):
    body = f"{descriptor(chip, 28)}s_mov_b32 s24, 0\nbuffer_load_b128 v[80:83], v10, s[20:23], s24 offen"
    got = compute(body, chip, [16 * np.arange(WAVE_SIZES[chip])], 4, [np.arange(1, 8, dtype=np.uint32)]).T
    assert got[:3].tolist() == [[1, 2, 3, 4], [5, 6, 7][:kept] + [0] * (4 - kept), [0] * 4]


def test_an_indexed_buffer_counts_records():
    body = scalars(20, "s12", 0, 3, 0x27000) + "s_or_b32 s21, s13, 0x80000\n"
    body += "buffer_load_dword v80, v0, s[20:23], 0 idxen offset:4"
    (got,) = compute(body, "gfx942", [np.zeros(64)], tensors=[np.arange(6, dtype=np.uint32)])
    assert got[:5].tolist() == [1, 3, 5, 0, 0]


def test_a_descriptor_that_is_larger_than_its_tensor_does_not_hide_an_overrun():
    memory, load = np.zeros(8, np.uint32), "buffer_load_dword v3, v1, s[20:23], 0 offen"
    assert "offset 32 in args[2]" in str(
        fault(descriptor("gfx950", 4096) + load, "gfx950", *[memory.copy()] * 2, memory)
    )
    unbound = scalars(20, "s8", "s9", 32, 0) + load
    assert "unbound" in str(fault(unbound, "gfx950", memory))


@pytest.mark.parametrize(("chip", "opcode", "size"), [("gfx942", "dword", 4), ("gfx950", "dwordx4", 16)])
def test_a_buffer_load_to_lds_lays_lanes_side_by_side(chip, opcode, size):
    data = np.arange(1, 257, dtype=np.uint32).reshape(-1, size // 4)[:64]
    body = f"""
        {descriptor(chip, 60 * size)}
        s_mov_b32 m0, 32
        buffer_load_{opcode} v10, s[20:23], 0 offen lds
        s_waitcnt vmcnt(0)
        ds_read_{"b32 v80" if size == 4 else "b128 v[80:83]"}, v11 offset:32
    """
    got = compute(body, chip, [size * np.arange(64)[::-1], size * np.arange(64)], size // 4, [data], lds=2048)
    np.testing.assert_array_equal(got.T, np.pad(data[:60], ((0, 4), (0, 0)))[::-1])


def test_narrow_loads_extend_and_keep_the_other_half():
    data = np.array([0x8281, 0x0403], np.uint16)
    loads = ["i8 v80", "u16 v81", "i16 v82", "d16_hi_i8 v83", "d16_u8 v84"]
    body = "\n".join(f"global_load_{load}, v10, s[12:13]" for load in loads)
    got = compute(body, "gfx1201", [np.zeros(32)], 5, [data])[:, 0]
    assert got.tolist() == [0xFFFFFF81, 0x8281, 0xFFFF8281, 0xFF810007, 0x81]


def test_gfx1250_scales_a_signed_offset():
    body = "s_add_nc_u64 s[12:13], s[12:13], 64\nglobal_load_b32 v80, v10, s[12:13] scale_offset"
    (got,) = compute(body, "gfx1250", [np.arange(-16, 16)], tensors=[np.arange(32, dtype=np.uint32)])
    np.testing.assert_array_equal(got, np.arange(32))


@pytest.mark.parametrize(
    ("chip", "opcode", "bits", "addresses"),
    [
        ("gfx950", "ds_read_b64_tr_b16", 16, lambda lane: (lane >> 2, lane & 3)),
        ("gfx950", "ds_read_b64_tr_b8", 8, lambda lane: (lane >> 1, lane & 1)),
        ("gfx1250", "ds_load_tr8_b64", 8, lambda lane: (lane >> 3 << 2 | lane & 3, lane >> 2 & 1)),
    ],
)
def test_transposing_loads_give_each_lane_a_column(chip, opcode, bits, addresses):
    lanes, rows = WAVE_SIZES[chip], 64 // bits
    matrix = np.random.default_rng(0).integers(0, 1 << bits, (lanes // 16 * rows, 16)).astype(f"u{bits // 8}")
    row, part = addresses(np.arange(lanes))
    body = f"ds_store_b64 v12, v[10:11]\n{opcode} v[80:81], v13"
    sources = [*matrix.view(np.uint32).reshape(lanes, 2).T, 8 * np.arange(lanes), row * 2 * bits + part * 8]
    got = np.ascontiguousarray(compute(body, chip, sources, 2, lds=512).T).view(matrix.dtype)
    np.testing.assert_array_equal(got, matrix.reshape(-1, rows, 16).swapaxes(1, 2).reshape(lanes, rows))


ATOMICS = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "umin": np.minimum,
    "umax": np.maximum,
    "xchg": lambda old, new: new,
    "uinc_wrap": lambda old, limit: 0 if old >= limit else old + 1,
    "fadd": np.add,
    "fmax": np.fmax,
    "cmpxchg": lambda old, new: new if old == 1 else old,
}
ATOMIC_CASES = [(name, bits) for name in ATOMICS for bits in (32, 64)]


def atomics_kernel(space):
    """64 threads share 4 cells in each case. With LDS, the cells are copied in and out."""
    lines = ["%thread = call i32 @llvm.amdgcn.workitem.id.x()", "%cell = and i32 %thread, 3"]
    order = 'syncscope("agent") monotonic'
    for at, (name, bits) in enumerate(ATOMIC_CASES):
        type = {32: "float", 64: "double"}[bits] if name[0] == "f" else f"i{bits}"
        pointer = f"ptr addrspace({space}) %p{at}"
        lines += [
            f"%home{at} = getelementptr [4 x i64], ptr addrspace(1) %cells, i32 {at}, i32 %cell",
            f"%own{at} = getelementptr [64 x i64], ptr addrspace(1) %values, i32 {at}, i32 %thread",
            f"%value{at} = load {type}, ptr addrspace(1) %own{at}",
            f"%p{at} = getelementptr i64, ptr addrspace({space}) "
            + (f"%home{at}, i32 0" if space == 1 else "@lds, i32 %cell"),
        ]
        if space == 3:
            lines += [
                f"%first{at} = load {type}, ptr addrspace(1) %home{at}",
                f"store {type} %first{at}, {pointer}",
            ]
        if name == "cmpxchg":
            lines.append(f"%pair{at} = cmpxchg {pointer}, {type} 1, {type} %value{at} {order} monotonic")
            lines.append(f"%old{at} = extractvalue {{{type}, i1}} %pair{at}, 0")
        else:
            hints = "!amdgpu.no.fine.grained.memory !0, !amdgpu.ignore.denormal.mode !0"
            lines.append(f"%old{at} = atomicrmw {name} {pointer}, {type} %value{at} {order}, {hints}")
        lines.append(f"store {type} %old{at}, ptr addrspace(1) %own{at}")
        if space == 3:
            lines += [
                f"%last{at} = load volatile {type}, {pointer}",
                f"store {type} %last{at}, ptr addrspace(1) %home{at}",
            ]
    header = "define amdgpu_kernel void @kernel(ptr addrspace(1) %cells, ptr addrspace(1) %values) {"
    return "\n".join(["@lds = addrspace(3) global [4 x i64] undef", header, *lines, "ret void\n}\n!0 = !{}"])


@every_chip
@pytest.mark.parametrize("space", [1, 3], ids=["global", "lds"])
def test_lanes_take_turns_at_an_atomic(chip, space):
    rng, lanes, cases = np.random.default_rng(0), WAVE_SIZES[chip], len(ATOMIC_CASES)
    cells, values = np.zeros((cases, 4), np.uint64), np.zeros((cases, 64), np.uint64)
    views = []
    for at, (name, bits) in enumerate(ATOMIC_CASES):
        dtype = f"{name[0] if name[0] in 'fu' else 'i'}{bits // 8}"
        cell, value = (each[at].view(dtype)[:: 64 // bits] for each in (cells, values))
        cell[:], value[:] = 1, rng.integers(-9, 9, 64).astype(dtype)
        views.append((name, cell, value[:lanes], cell.copy(), value[:lanes].copy()))
    tz.verify.run_code_object(compile_llvm(atomics_kernel(space), chip), "kernel", 1, lanes, [cells, values])
    for name, cell, returned, expected, operands in views:
        for lane, operand in enumerate(operands):
            assert returned[lane] == expected[lane % 4], name
            expected[lane % 4] = ATOMICS[name](expected[lane % 4], operand)
        np.testing.assert_array_equal(cell, expected, name)


PRIVATE_AND_FLAT = """
@lds = addrspace(3) global [64 x i32] undef
@table = internal addrspace(4) constant [4 x i32] [i32 500, i32 600, i32 700, i32 800]
define internal i32 @fetch(ptr %from) noinline {
  %value = load volatile i32, ptr %from
  ret i32 %value
}
define amdgpu_kernel void @kernel(ptr addrspace(1) %out, i32 %place) {
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %array = alloca [300 x i32], addrspace(5)
  %private = getelementptr i32, ptr addrspace(5) %array, i32 %place
  %shared = getelementptr i32, ptr addrspace(3) @lds, i32 %thread
  %global = getelementptr i32, ptr addrspace(1) %out, i32 %thread
  %constant = getelementptr i32, ptr addrspace(4) @table, i32 %place
  %plus100 = add i32 %thread, 100
  %plus200 = add i32 %thread, 200
  store i32 %plus100, ptr addrspace(5) %private
  store i32 %plus200, ptr addrspace(3) %shared
  %a = addrspacecast ptr addrspace(5) %private to ptr
  %b = addrspacecast ptr addrspace(3) %shared to ptr
  %c = addrspacecast ptr addrspace(1) %global to ptr
  %d = addrspacecast ptr addrspace(4) %constant to ptr
  %odd = trunc i32 %thread to i1
  %half = lshr i32 %thread, 1
  %late = trunc i32 %half to i1
  %ab = select i1 %odd, ptr %b, ptr %a
  %cd = select i1 %odd, ptr %d, ptr %c
  %any = select i1 %late, ptr %cd, ptr %ab
  %value = call i32 @fetch(ptr %any)
  store i32 %value, ptr addrspace(1) %global
  ret void
}"""


@every_chip
def test_a_called_function_reaches_every_space_through_one_flat_load(chip):
    out, thread = np.full(64, -1, np.int32), np.arange(64)
    binary = compile_llvm(PRIVATE_AND_FLAT, chip)
    tz.verify.run_code_object(binary, "kernel", 1, 64, [out, np.int32(2)])
    np.testing.assert_array_equal(out, np.choose(thread % 4, [thread + 100, thread + 200, -1, 700]))


def tile_descriptor(extents, tile, stride, flags=0, mode=1):
    """Of two dimensions of 16-bit elements, at s[8:9] and LDS address 16."""
    fields = (
        flags
        | 1 << 16
        | extents[0] << 48
        | extents[1] << 80
        | tile[0] << 112
        | tile[1] << 128
        | stride << 160
    )
    words = [fields >> 32 * at & 0xFFFFFFFF for at in range(8)]
    return scalars(20, mode, 16, "s8", 0, *words) + "s_or_b32 s23, s9, 0x80000000\n"


def lds_after(body, source, size=1024, **options):
    """As 16-bit elements. It starts as all ones."""
    out = np.zeros(size // 2, np.uint16)
    every_word = [4 * 32 * at for at in range(size // 128)]
    lines = ["v_mov_b32 v2, -1", *(f"ds_store_b32 v1, v2 offset:{at}" for at in every_word), body]
    for at in every_word:
        lines += [f"s_wait_tensorcnt 0\nds_load_b32 v2, v1 offset:{at}\ns_wait_dscnt 0"]
        lines += [f"global_store_b32 v1, v2, s[10:11] offset:{at}"]
    run("\n".join(lines), "gfx1250", source, out, lds=size, **options)
    return out


@pytest.mark.parametrize(("columns", "interval_log", "pad_words"), [(16, 2, 4), (13, 1, 1), (24, 0, 2)])
def test_tensor_dma_pads_and_fills_with_zeros(columns, interval_log, pad_words):
    source = np.arange(1, 5 * 20 + 1, dtype=np.uint16).reshape(5, 20)[:, :11]
    flags = 1 << 20 | interval_log << 22 | pad_words - 1 << 25
    got = lds_after(
        tile_descriptor((11, 5), (columns, 7), 20, flags) + "tensor_load_to_lds s[20:23], s[24:31]", source
    )
    expected, at = np.full(512, 0xFFFF), np.arange(7 * columns)
    expected[8 + at + at // (4 << interval_log) * 2 * pad_words] = np.pad(
        source, ((0, 2), (0, columns - 11))
    ).ravel()
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("mode", "indices"), [(0xC0000001, (4, 0, 9, 2, 1)), (0x80000001, (4, 9 | 2 << 16, 1))]
)
def test_tensor_dma_gathers_rows(mode, indices):
    source = np.arange(1, 41, dtype=np.uint16).reshape(5, 8)
    body = tile_descriptor((8, 5), (8, 5), 8, mode=mode) + scalars(32, *indices, *[0] * (8 - len(indices)))
    got = lds_after(f"{body}tensor_load_to_lds s[20:23], s[24:31], s[32:35], s[36:39]", source)
    np.testing.assert_array_equal(got[8:48], np.pad(source, ((0, 5), (0, 0)))[[4, 0, 9, 2, 1]].ravel())
    assert (got[48:] == 0xFFFF).all()


def test_tensor_dma_is_checked():
    source, load = np.zeros((4, 8), np.uint16), "tensor_load_to_lds s[20:23], s[24:31]"

    def message(*fields, **options):
        return str(fault(tile_descriptor(*fields) + load, "gfx1250", source, lds=256, **options))

    assert "offset 64 in args[0]" in message((8, 5), (8, 5), 8)
    assert "of LDS, which has 256" in message((8, 4), (8, 16), 8)
    assert "larger than LDS" in message((8, 4), (65535, 65535), 8)
    in_pairs = {"grid": 2, "launch": {"cluster": 2}}
    assert "workgroup (1, 0, 0)" in message((8, 4), (8, 4), 8, 0b01, **in_pairs)
    assert "multicast mask 0x7" in message((8, 4), (8, 4), 8, 0b111, **in_pairs)
    assert run(
        tile_descriptor((8, 4), (8, 4), 8, 0b11) + load, "gfx1250", source, lds=256, **in_pairs
    ).instructions
