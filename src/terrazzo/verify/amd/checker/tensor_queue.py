"""gfx1250's limit on the tensor copies that a wave may have in flight."""

from collections.abc import Iterable

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.findings import Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.isa.waits import wait_text

__all__ = ["check_tensor_queue"]

_RULE = Rule("tensor-queue-full", "LLVM, GCNHazardRecognizer::fixTDM")
_MOST = 10  # When another is issued.


def check_tensor_queue(program: Program) -> Iterable[Finding]:
    findings: dict[int, Finding] = {}

    def run(block: range, state: tuple[int, int]) -> tuple[int, int]:
        count, latest = state
        for index in block:
            effects = program.effects[index]
            count = min([count, *(left for counter, left in effects.waits if counter == "tensorcnt")])
            if effects.kind & kinds.TENSOR:
                if count > _MOST:
                    message = f"more than {_MOST} tensor copies may be in flight when another is issued"
                    fix = f"insert `{wait_text('tensorcnt', _MOST)}` before the second"
                    pair = program.instructions[latest], program.instructions[index]
                    findings[index] = Finding(_RULE, *pair, message, fix)
                count, latest = min(count, _MOST) + 1, index
        return count, latest

    if program.chip.has_tensor_dma:
        program.solve((0, 0), run, max)
    return findings.values()
