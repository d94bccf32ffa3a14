"""The AMD chips whose binaries can be decoded, as their code objects name and describe them."""

from dataclasses import dataclass

__all__ = ["CHIPS", "Chip", "chip_named", "name_of_machine"]


@dataclass(frozen=True)
class Chip:
    name: str
    generation: int  # Of the instruction encodings: 9 or 12.
    lds_bytes: int
    vgpr_granules: dict[int, int]  # By wave size: the unit in which the descriptor counts VGPRs.
    has_agprs: bool = False
    has_vgpr_banks: bool = False
    has_tensor_dma: bool = False


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("gfx942", 9, 64 << 10, {64: 8}, has_agprs=True),
        Chip("gfx950", 9, 160 << 10, {64: 8}, has_agprs=True),
        Chip("gfx1201", 12, 64 << 10, {32: 8, 64: 4}),
        Chip("gfx1250", 12, 320 << 10, {32: 16}, has_vgpr_banks=True, has_tensor_dma=True),
    )
}

# EF_AMDGPU_MACH, from LLVM's AMDGPUUsage. Chips outside CHIPS are here so that a refusal can name them.
_MACHINES = {
    0x2C: "gfx900",
    0x2F: "gfx906",
    0x30: "gfx908",
    0x36: "gfx1030",
    0x3F: "gfx90a",
    0x41: "gfx1100",
    0x46: "gfx1101",
    0x47: "gfx1102",
    0x48: "gfx1200",
    0x49: "gfx1250",
    0x4A: "gfx1151",
    0x4C: "gfx942",
    0x4E: "gfx1201",
    0x4F: "gfx950",
}


def name_of_machine(elf_flags: int) -> str:
    return _MACHINES.get(elf_flags & 0xFF, f"AMD GPU {elf_flags & 0xFF:#x}")


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise ValueError(f"{name} is not supported: the chips are {', '.join(CHIPS)}")
    return CHIPS[name]
