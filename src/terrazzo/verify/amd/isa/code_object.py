"""Reads AMD code objects: linked ELF files, alone, in offload bundles or inside a host library."""

import contextlib
import functools
import io
import os
import stat
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from terrazzo.verify.amd.isa.chips import CHIPS, Chip, chip_named, name_of_machine
from terrazzo.verify.amd.isa.offload_bundle import MAX_BYTES, is_bundle, unbundle

try:
    import msgpack
    from elftools.elf.constants import P_FLAGS, SH_FLAGS
    from elftools.elf.elffile import ELFFile
except ModuleNotFoundError as error:
    raise ImportError(f'{error.name} is missing: run pip install ".[gpu]" in the Terrazzo checkout') from None

__all__ = [
    "DESCRIPTOR_BYTES",
    "Argument",
    "CodeObject",
    "Descriptor",
    "Kernel",
    "Segment",
    "Source",
    "parse_descriptor",
    "read_code_object",
    "read_code_objects",
]

Source = str | os.PathLike[str] | bytes

_LAYOUT = struct.Struct("<III4xq20xIIIHH4x")
DESCRIPTOR_BYTES = _LAYOUT.size
_PRELOAD_PROLOGUE_BYTES = 256

# In the order of their enabling bits, which is also their order in the registers; each with its width.
_USER_SGPRS = (
    ("private_segment_buffer", 4),
    ("dispatch_ptr", 2),
    ("queue_ptr", 2),
    ("kernarg_segment_ptr", 2),
    ("dispatch_id", 2),
    ("flat_scratch_init", 2),
    ("private_segment_size", 1),
)


@dataclass(frozen=True)
class Descriptor:
    lds_bytes: int  # Static only: a launch may add more.
    scratch_bytes: int  # For each lane.
    kernarg_bytes: int
    entry_offset: int
    wave_size: int
    vgprs: int  # Allocated, so rounded up to the chip's granule.
    agprs: int
    sgprs: int  # Allocated, VCC and the other reserved pairs included.
    user_sgprs: tuple[tuple[str, int], ...]  # The enabled ones from s0 up, as (name, width).
    user_sgpr_count: int
    preloaded_kernargs: range  # Dwords of the kernarg segment that follow `user_sgprs` in the registers.
    skipped_bytes: int  # At the entry, by firmware that preloads those: the code there would load them.
    workgroup_ids: tuple[bool, bool, bool]
    workitem_dimensions: int
    rsrc1: int
    rsrc2: int
    rsrc3: int
    properties: int

    @property
    def has_dynamic_stack(self) -> bool:
        return bool(_bits(self.properties, 11, 1))


def parse_descriptor(data: bytes, chip: Chip) -> Descriptor:
    lds, scratch, kernarg, entry, rsrc3, rsrc1, rsrc2, properties, preload = _LAYOUT.unpack(data)
    wave_size = 32 if _bits(properties, 10, 1) else 64
    if wave_size not in chip.vgpr_granules:
        (wave_size,) = chip.vgpr_granules  # The chip has one size, and ignores the bit.
    allocated = (_bits(rsrc1, 0, 6) + 1) * chip.vgpr_granules[wave_size]
    vgprs = min(allocated, (_bits(rsrc3, 0, 6) + 1) * 4) if chip.has_agprs else allocated
    first_preloaded = _bits(preload, 7, 9)
    return Descriptor(
        lds_bytes=lds,
        scratch_bytes=scratch,
        kernarg_bytes=kernarg,
        entry_offset=entry,
        wave_size=wave_size,
        vgprs=vgprs,
        agprs=allocated - vgprs,
        sgprs=(_bits(rsrc1, 6, 4) + 1) * 8 if chip.generation == 9 else 128,
        user_sgprs=tuple(sgprs for bit, sgprs in enumerate(_USER_SGPRS) if _bits(properties, bit, 1)),
        user_sgpr_count=_bits(rsrc2, 1, 6 if chip.has_vgpr_banks else 5),
        preloaded_kernargs=range(first_preloaded, first_preloaded + _bits(preload, 0, 7)),
        skipped_bytes=_PRELOAD_PROLOGUE_BYTES if _bits(preload, 0, 7) and chip.generation == 9 else 0,
        workgroup_ids=(bool(_bits(rsrc2, 7, 1)), bool(_bits(rsrc2, 8, 1)), bool(_bits(rsrc2, 9, 1))),
        workitem_dimensions=_bits(rsrc2, 11, 2) + 1,
        rsrc1=rsrc1,
        rsrc2=rsrc2,
        rsrc3=rsrc3,
        properties=properties,
    )


def _bits(word: int, first: int, count: int) -> int:
    return word >> first & (1 << count) - 1


_METADATA_NOTE = 32
_MACHINE_AT, _FLAGS_AT = 18, 48
_AMDGPU = (224).to_bytes(2, "little")


@dataclass(frozen=True)
class Segment:
    """An ELF segment, loaded at `address`: `data`, then zeros up to `size`."""

    address: int
    size: int
    data: bytes = field(repr=False)
    executable: bool
    writable: bool


class Relocation(NamedTuple):
    """A word that the loader fills in, such as an entry of a table of functions."""

    address: int
    kind: int  # R_AMDGPU_*.
    addend: int
    symbol: str
    target: int | None  # The symbol's address in the code object, or None if it is not defined there.
    is_weak: bool


@dataclass(frozen=True)
class Argument:
    name: str
    offset: int
    size: int
    kind: str  # The metadata's `.value_kind`: global_buffer, by_value, hidden_block_count_x...


@dataclass(frozen=True)
class Kernel:
    name: str
    chip: str
    address: int  # Of the first instruction.
    code: bytes = field(repr=False)  # To the end of its symbol, or else to the next function.
    descriptor: Descriptor
    descriptor_address: int
    arguments: tuple[Argument, ...] = field(repr=False)
    metadata: Mapping[str, Any] = field(repr=False)  # Its entry in `amdhsa.kernels`, or empty.


@dataclass(frozen=True)
class CodeObject:
    chip: str
    kernels: tuple[Kernel, ...]
    segments: tuple[Segment, ...]
    functions: Mapping[str, range]  # The addresses of each function, kernels included.
    data: Mapping[str, bytes] = field(repr=False)  # The data sections, without the descriptors.
    relocations: tuple[Relocation, ...] = field(default=(), repr=False)

    def kernel(self, name: str | None = None) -> Kernel:
        """The kernel called `name`; without a name, the only kernel."""
        matches = [kernel for kernel in self.kernels if name in (None, kernel.name)]
        if len(matches) != 1:
            names = ", ".join(kernel.name for kernel in self.kernels) or "none"
            raise ValueError(f"kernel_name is {name!r}, but the code object's kernels are: {names}")
        return matches[0]

    @property
    def callees(self) -> dict[str, range]:
        """The addresses of the functions that are not kernels."""
        entries = {kernel.address for kernel in self.kernels}
        return {name: extent for name, extent in self.functions.items() if extent.start not in entries}

    def read(self, address: int, size: int) -> bytes:
        return _read(self.segments, address, size)


def read_code_objects(source: Source) -> list[CodeObject]:
    """Every code object for a supported chip in a file, given by its path or its bytes."""
    try:
        images = _images(_contents(source))
        chips = [name_of_machine(int.from_bytes(image[_FLAGS_AT:][:4], "little")) for image in images]
        if not set(chips) & set(CHIPS):
            chip_named(", ".join(dict.fromkeys(chips)))
        return [_parse(image, chip) for image, chip in zip(images, chips, strict=True) if chip in CHIPS]
    except ValueError as error:
        if isinstance(source, bytes):
            raise
        raise ValueError(f"{os.fspath(source)}: {error}") from None


def read_code_object(source: Source, chip: str | None = None) -> CodeObject:
    """The file's one code object; `chip` picks among those of a bundle."""
    objects = read_code_objects(source)
    matches = [found for found in objects if chip in (None, found.chip)]
    if len(matches) != 1:
        wanted = f"one for {chip}" if chip else "one"
        chips = ", ".join(found.chip for found in objects)
        raise ValueError(f"expected {wanted}, but found code objects for {chips}")
    return matches[0]


def _contents(source: Source) -> bytes:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a code object is given by its path or its bytes, not by {type(source).__name__}")
    status = os.stat(source)
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
        raise ValueError("not a file")
    if status.st_size > MAX_BYTES:
        raise ValueError(f"the file has {status.st_size} bytes; the limit is {MAX_BYTES}")
    with open(source, "rb") as file:
        return file.read()


@contextlib.contextmanager
def _refusing_damage(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # On damaged input the parsers raise nearly every kind.
        raise ValueError(f"the {part} is truncated or damaged ({error or type(error).__name__})") from None


def _images(data: bytes) -> list[bytes]:
    if is_bundle(data):
        images = list(unbundle(data))
    elif not data.startswith(b"\x7fELF"):
        hint = "it is a Git LFS pointer" if data.startswith(b"version https://git-lfs") else "no ELF header"
        raise ValueError(f"not an AMD code object or offload bundle: {hint if data else 'it is empty'}")
    elif data.startswith(_AMDGPU, _MACHINE_AT):
        images = [data]
    else:
        with _refusing_damage("ELF file"):
            elf = ELFFile(io.BytesIO(data))
            section = elf.get_section_by_name(".hip_fatbin")
        if section is None:
            raise ValueError(
                f"not an AMD code object: an ELF file for {elf['e_machine']}, with no HIP kernels"
            )
        images = list(unbundle(data[section["sh_offset"] :][: section["sh_size"]]))
    images = [image for image in images if image.startswith(_AMDGPU, _MACHINE_AT)]
    if not images:
        raise ValueError("the offload bundle holds no AMD code object")
    if min(map(len, images)) < 64:
        raise ValueError("the ELF file is truncated: its header is incomplete")
    return images


def _parse(image: bytes, chip: str) -> CodeObject:
    with _refusing_damage("ELF file"):
        elf = ELFFile(io.BytesIO(image))
        if elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"] > len(image):
            raise EOFError(f"its section table lies past its {len(image)} bytes")
        segments = tuple(_segment(image, header) for header in elf.iter_segments("PT_LOAD"))
        functions, descriptors = _symbols(elf)
        data = _data(elf, image, descriptors.values())
        relocations = tuple(_relocations(elf))
        notes = [
            note["n_descdata"]
            for segment in elf.iter_segments("PT_NOTE")
            for note in segment.iter_notes()  # type: ignore[attr-defined]
            if note["n_name"] == "AMDGPU" and note["n_type"] == _METADATA_NOTE
        ]
    if elf["e_type"] != "ET_DYN":
        raise ValueError("the code object is not linked: run ld.lld -shared on it")
    with _refusing_damage("kernel metadata"):
        entries = [entry for note in notes for entry in msgpack.unpackb(note).get("amdhsa.kernels", ())]
        metadata = {entry[".symbol"]: entry for entry in entries}
        arguments = {
            symbol: tuple(map(_argument, entry.get(".args", ()))) for symbol, entry in metadata.items()
        }

    by_address = {extent.start: extent for extent in functions.values()}
    kernels = []
    for symbol, address in descriptors.items():
        descriptor = parse_descriptor(_read(segments, address, DESCRIPTOR_BYTES), CHIPS[chip])
        name, entry = symbol.removesuffix(".kd"), address + descriptor.entry_offset
        if entry not in by_address:
            raise ValueError(f"the descriptor of {name} points to {entry:#x}, where no function starts")
        code = _read(segments, entry, by_address[entry].stop - entry)
        described = arguments.get(symbol, ()), metadata.get(symbol, {})
        kernels.append(Kernel(name, chip, entry, code, descriptor, address, *described))
    kernels.sort(key=lambda kernel: kernel.address)
    return CodeObject(chip, tuple(kernels), segments, functions, data, relocations)


def _segment(image: bytes, header: Any) -> Segment:
    data = image[header["p_offset"] : header["p_offset"] + header["p_filesz"]]
    if len(data) != header["p_filesz"] or not len(data) <= header["p_memsz"] <= MAX_BYTES:
        raise EOFError(f"the segment at {header['p_vaddr']:#x} does not fit")
    executable, writable = (bool(header["p_flags"] & flag) for flag in (P_FLAGS.PF_X, P_FLAGS.PF_W))
    return Segment(header["p_vaddr"], header["p_memsz"], data, executable, writable)


def _symbols(elf: Any) -> tuple[dict[str, range], dict[str, int]]:
    """The functions' extents, and the descriptors' addresses."""
    tables = [*elf.iter_sections("SHT_DYNSYM"), *elf.iter_sections("SHT_SYMTAB")]
    if not tables:
        raise LookupError("it has no symbol table")
    symbols = {
        symbol.name: symbol
        for table in tables
        for symbol in table.iter_symbols()
        if isinstance(symbol["st_shndx"], int)
    }
    descriptors = {name: symbol["st_value"] for name, symbol in symbols.items() if name.endswith(".kd")}
    code = {
        name: symbol
        for name, symbol in symbols.items()
        if symbol["st_info"]["type"] == "STT_FUNC" or f"{name}.kd" in descriptors
    }
    functions = {}
    for name, symbol in code.items():
        start, end = symbol["st_value"], symbol["st_value"] + symbol["st_size"]
        if start == end:  # Hand-written kernels seldom state their size.
            section = elf.get_section(symbol["st_shndx"])
            later = (other["st_value"] for other in code.values() if other["st_value"] > start)
            end = min([section["sh_addr"] + section["sh_size"], *later])
        functions[name] = range(start, end)
    return functions, descriptors


def _data(elf: Any, image: bytes, descriptors: Collection[int]) -> dict[str, bytes]:
    sections = {}
    for section in elf.iter_sections("SHT_PROGBITS"):
        if section["sh_flags"] & (SH_FLAGS.SHF_ALLOC | SH_FLAGS.SHF_EXECINSTR) == SH_FLAGS.SHF_ALLOC:
            contents = bytearray(image[section["sh_offset"] : section["sh_offset"] + section["sh_size"]])
            for start in sorted((address - section["sh_addr"] for address in descriptors), reverse=True):
                if start >= 0:
                    del contents[start : start + DESCRIPTOR_BYTES]
            sections[section.name] = bytes(contents)
    return sections


def _relocations(elf: Any) -> Iterator[Relocation]:
    for section in elf.iter_sections("SHT_RELA"):
        if section["sh_flags"] & SH_FLAGS.SHF_ALLOC:  # The linker has applied the others.
            symbol_at = functools.cache(elf.get_section(section["sh_link"]).get_symbol)
            for address, kind, index, addend in struct.iter_unpack("<QIIq", section.data()):
                symbol = symbol_at(index)
                target = None if symbol["st_shndx"] == "SHN_UNDEF" else symbol["st_value"]
                is_weak = symbol["st_info"]["bind"] == "STB_WEAK"
                yield Relocation(address, kind, addend, symbol.name, target, is_weak)


def _argument(entry: Mapping[str, Any]) -> Argument:
    name, kind = str(entry.get(".name", "")), str(entry[".value_kind"])
    return Argument(name, int(entry[".offset"]), int(entry[".size"]), kind)


def _read(segments: tuple[Segment, ...], address: int, size: int) -> bytes:
    for segment in segments:
        start = address - segment.address
        if 0 <= start <= start + size <= len(segment.data):
            return segment.data[start : start + size]
    raise ValueError(f"the code object is damaged: it holds no {size} bytes at {address:#x}")
