"""The 64 bytes that tell the hardware how to start a kernel ("Kernel Descriptor" in LLVM's AMDGPUUsage)."""

import struct
from dataclasses import dataclass

from terrazzo.verify.amd.isa.chips import Chip

__all__ = ["DESCRIPTOR_BYTES", "Descriptor", "parse_descriptor"]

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
