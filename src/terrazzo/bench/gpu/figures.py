"""The problem, and what is read off each contender's kernel."""

import json
from dataclasses import asdict, dataclass
from typing import NamedTuple

from terrazzo.bench.report import Goal
from terrazzo.targets.gpu.instruction_mix import InstructionMix
from terrazzo.targets.gpu.resources import Resources

# M, N and K. Sizes are run-time values for both contenders: these pick our configuration, and Triton's hints.
PROBLEM = (4096, 4096, 7168)


class Facts(NamedTuple):
    shape: tuple[int, int, int]  # of the FP8 matrix instruction that counts are normalised to
    flydsl: float | None = None  # its instructions for each such one; see docs/benchmarks.md
    is_fnuz: bool = False
    has_tensor_copies: bool = False


FACTS = {
    "gfx942": Facts((16, 16, 32), 3.5, is_fnuz=True),
    "gfx950": Facts((16, 16, 128), 11.0),
    "gfx1250": Facts((16, 16, 128), 17.8, has_tensor_copies=True),
    "gfx1201": Facts((16, 16, 16)),
    "sm_90": Facts((16, 8, 32), has_tensor_copies=True),
}


@dataclass(frozen=True)
class Figures:
    target: str
    contender: str
    configuration: str
    resources: Resources
    shared_bytes: int
    main_loop: InstructionMix
    per_matrix_instruction: float
    kernel_seconds: float
    # These two are known only of ours.
    operator_seconds: float | None = None
    bank_conflict_cycles: int | None = None

    @property
    def spills(self) -> int:
        return self.resources.spilled_registers + self.resources.spilled_scalar_registers


def normalised(loop: InstructionMix | None, target: str) -> tuple[InstructionMix, float]:
    ratio = loop.per_matrix_instruction(FACTS[target].shape) if loop else None
    if loop is None or ratio is None:
        raise RuntimeError(f"a GEMM for {target} has no loop with matrix instructions")
    return loop, ratio


@dataclass(frozen=True)
class Report:
    versions: dict[str, str]
    figures: list[Figures]
    goals: list[Goal]
    skipped: list[str]

    def to_json(self) -> str:
        return json.dumps({"static": True, "problem": PROBLEM, **asdict(self)}, indent=2)
