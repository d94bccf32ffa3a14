"""What a compiled kernel takes of a chip, and how many of its waves fit."""

from dataclasses import dataclass

from terrazzo.targets.gpu.target import GpuTarget


@dataclass(frozen=True)
class Resources:
    """Registers are 32 bits wide, and private memory is counted for one thread."""

    vector_registers: int  # the accumulators among them
    accumulator_registers: int
    scalar_registers: int | None  # ptxas does not say
    spilled_registers: int  # vector registers, to private memory; ptxas counts the words stored
    spilled_scalar_registers: int  # to lanes of vector registers
    private_bytes: int


@dataclass(frozen=True)
class Occupancy:
    workgroups_per_unit: int
    waves_per_simd: float
    limited_by: str


def occupancy(target: GpuTarget, threads: int, vector_registers: int, shared_bytes: int) -> Occupancy:
    """Only whole workgroups count, since a unit starts all of a workgroup's waves or none."""
    unit, waves = target.unit, -(-threads // target.wave_size)
    granules = max(1, -(-vector_registers // unit.register_granule))
    limits = {
        "wave slots": unit.waves_per_simd * unit.simds // waves,
        "registers": unit.registers_per_lane // (granules * unit.register_granule) * unit.simds // waves,
    }
    if shared_bytes:
        limits["shared memory"] = unit.shared_bytes // shared_bytes
    limit, workgroups = min(limits.items(), key=lambda item: item[1])
    return Occupancy(workgroups, workgroups * waves / unit.simds, limit)
