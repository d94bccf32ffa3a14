import random
import struct
import subprocess
import sys
import zlib

import pytest
from amd_assembly import CHIPS, WAVE_SIZES, ZIG, assemble, kernel_text, link

import terrazzo as tz
from terrazzo.verify.amd.isa.code_object import read_code_object, read_code_objects


def bundled(objects):
    """By the layout in Clang's "Offload Bundler" manual, with the empty host entry that HIP adds."""
    entries = {"host-x86_64-unknown-linux-gnu-": b""}
    entries |= {f"hipv4-amdgcn-amd-amdhsa--{chip}": binary for chip, binary in objects.items()}
    header, body = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(entries)), b""
    for name, binary in entries.items():
        header += struct.pack("<QQQ", 4096 + len(body), len(binary), len(name)) + name.encode()
        body += binary
    return header.ljust(4096, b"\0") + body


def compressed(bundle, version, method):
    if method == "zlib":
        data = zlib.compress(bundle)
    else:
        data = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        data = data.compress(bundle)
    sizes = {
        1: struct.pack("<I", len(bundle)),
        2: struct.pack("<II", 24 + len(data), len(bundle)),
        3: struct.pack("<QQ", 32 + len(data), len(bundle)),
    }
    return b"CCOB" + struct.pack("<HH", version, method == "zstd") + sizes[version] + bytes(8) + data


@pytest.fixture(scope="module")
def bundle():
    return bundled({chip: assemble("v_mov_b32 v1, 1", chip) for chip in ("gfx942", "gfx1250")})


@pytest.mark.parametrize("chip", CHIPS)
def test_the_descriptor_and_the_metadata_are_what_the_source_declared(chip):
    agprs = 16 if WAVE_SIZES[chip] == 64 else 0
    directives = {"kernarg_size": 24, "user_sgpr_dispatch_ptr": 1, "system_sgpr_workgroup_id_z": 0}
    options = {"arguments": "* 4 *", "lds": 4096, "vgprs": 48, "agprs": agprs, "directives": directives}
    found = read_code_object(assemble("", chip, "scale", prologue=False, **options))
    kernel, descriptor = found.kernel("scale"), found.kernel().descriptor
    assert (kernel.chip, descriptor.wave_size, len(kernel.code)) == (chip, WAVE_SIZES[chip], 4)
    assert (descriptor.vgprs, descriptor.agprs, descriptor.lds_bytes) == (48, agprs, 4096)
    assert descriptor.user_sgprs == (("dispatch_ptr", 2), ("kernarg_segment_ptr", 2))
    assert (descriptor.user_sgpr_count, descriptor.kernarg_bytes) == (4, 24)
    assert (descriptor.workgroup_ids, descriptor.workitem_dimensions) == ((True, True, False), 3)
    assert [(a.offset, a.size) for a in kernel.arguments] == [(0, 8), (8, 4), (16, 8)]
    assert found.read(kernel.address, 4) == kernel.code
    assert [s.executable for s in found.segments if 0 <= kernel.address - s.address < s.size] == [True]


def test_a_kernel_without_a_size_ends_at_the_next():
    text = kernel_text("s_nop 1", "gfx942", "first") + kernel_text("s_nop 2", "gfx942", "second")
    found = read_code_object(link(text.replace(".size", "; "), "gfx942"))
    first, second = found.kernels
    assert (first.address + len(first.code), len(second.code), first.metadata) == (second.address, 8, {})
    with pytest.raises(ValueError, match=r"'third'.* first, second"):
        found.kernel("third")


def test_a_bundle_gives_one_code_object_for_each_chip(bundle):
    assert [found.chip for found in read_code_objects(bundle)] == ["gfx942", "gfx1250"]
    assert read_code_object(bundle, "gfx1250").kernel().descriptor.wave_size == 32
    with pytest.raises(ValueError, match="found code objects for gfx942, gfx1250"):
        read_code_object(bundle)


@pytest.mark.parametrize("method", ["zlib", "zstd"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_compressed_bundles(bundle, version, method):
    data = compressed(bundle, version, method)
    assert read_code_objects(data) == read_code_objects(bundle)
    with pytest.raises(ValueError, match=r"truncated|damaged"):
        read_code_objects(data[:-40])


def test_bundles_inside_a_host_object(bundle, tmp_path):
    (tmp_path / "fat").write_bytes(bundle.ljust(1 << 15, b"\0") + compressed(bundle, 3, "zlib"))
    (tmp_path / "host.s").write_text('.section .hip_fatbin,"a"\n.incbin "fat"\n')
    subprocess.run([ZIG, "clang", "-target", "x86_64-linux", "-c", "host.s"], cwd=tmp_path, check=True)
    assert [found.chip for found in read_code_objects(tmp_path / "host.o")] == ["gfx942", "gfx1250"] * 2


def test_foreign_files_are_refused_by_name(tmp_path):
    gfx90a = bytearray(assemble("", "gfx942"))
    gfx90a[48] = 0x3F
    x86 = bytearray(assemble("", "gfx942"))
    x86[18] = 62
    refusals = {
        b"": "it is empty",
        b"#!/bin/sh\n": "not an AMD code object",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer",
        bytes(gfx90a): "gfx90a is not supported: the chips are gfx942",
        bytes(x86): "for EM_X86_64, with no HIP kernels",
        link(kernel_text("", "gfx942"), "gfx942", linked=False): "not linked: run ld.lld -shared",
        bundled({}): "holds no AMD code object",
        b"CCOB" + struct.pack("<HHQQQ", 3, 0, 32, 1 << 40, 0): "the limit is",
    }
    for data, reason in refusals.items():
        (path := tmp_path / "kernel.co").write_bytes(data)
        with pytest.raises(ValueError, match=f"kernel.co: .*{reason}"):
            read_code_objects(path)
    with pytest.raises(ValueError, match="not a file"):
        read_code_objects(tmp_path)
    with pytest.raises(TypeError, match="its path or its bytes, not by int"):
        read_code_objects(3)


def test_every_truncation_is_refused(bundle):
    for whole in (assemble("v_mov_b32 v1, 1", "gfx950"), bundle):
        for size in [*range(24, 80), *range(80, len(whole), 61), len(whole) - 1]:
            with pytest.raises(ValueError, match="truncated"):
                read_code_objects(whole[:size])


def test_damaged_files_are_checked_or_refused(bundle):
    rng, outcomes = random.Random(0), set()
    body = "ds_write_b32 v0, v1\ns_barrier\nds_read_b32 v1, v0\ns_cbranch_scc0 kernel"
    originals = [
        assemble(body, "gfx942", arguments="* 4", threads=256),
        bundle,
        compressed(bundle, 3, "zlib"),
    ]
    for _ in range(300):
        damaged = bytearray(rng.choices(originals, (4, 2, 1))[0])
        in_use = [at for at, byte in enumerate(damaged) if byte]
        for _ in range(rng.choice((1, 2, 8))):
            damaged[min(rng.choice(in_use) + rng.randrange(4), len(damaged) - 1)] = rng.choice(
                (0, 255, rng.randrange(256))
            )
        try:
            outcomes.add(tz.verify.check_code_object(bytes(damaged)).verdict)
        except ValueError:
            outcomes.add("refused")
    assert outcomes >= {"refused", "findings", "clean"}


def test_the_extra_is_loaded_on_use_and_named_when_missing():
    script = """
import sys, terrazzo as tz
assert not {"elftools", "msgpack", "rapidfuzz"} & set(sys.modules)
sys.modules["msgpack"] = None
tz.verify.check_code_object
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'ImportError: msgpack is missing: run pip install ".[gpu]"' in result.stderr
