"""What a compiled kernel takes of a chip, and how many of its waves fit."""

from dataclasses import dataclass

from terrazzo.targets.gpu.target import GpuTarget

# By feature: the scalar registers that a SIMD's waves share, and the driver's own shared memory.
_SCALAR_REGISTERS = {"cdna": 800}
_RESERVED_SHARED_BYTES = {"sm_90": 1024}
_MAX_WORKGROUPS = {"sm_90": 32}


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


def occupancy(target: GpuTarget, threads: int, resources: Resources, shared_bytes: int) -> Occupancy:
    """Only whole workgroups count, since a unit starts all of a workgroup's waves or none."""

    def fact(table: dict[str, int]) -> int:
        return max((value for feature, value in table.items() if feature in target.features), default=0)

    unit, waves = target.unit, -(-threads // target.wave_size)
    registers = max(1, -(-resources.vector_registers // unit.register_granule)) * unit.register_granule
    waves_per_simd = {"wave slots": unit.waves_per_simd, "registers": unit.registers_per_lane // registers}
    if fact(_SCALAR_REGISTERS) and resources.scalar_registers:
        waves_per_simd["scalar registers"] = fact(_SCALAR_REGISTERS) // resources.scalar_registers
    limits = {name: most * unit.simds // waves for name, most in waves_per_simd.items()}
    if shared_bytes:
        limits["shared memory"] = unit.shared_bytes // (shared_bytes + fact(_RESERVED_SHARED_BYTES))
    if fact(_MAX_WORKGROUPS):
        limits["workgroup slots"] = fact(_MAX_WORKGROUPS)
    limit, workgroups = min(limits.items(), key=lambda item: item[1])
    return Occupancy(workgroups, workgroups * waves / unit.simds, limit)
