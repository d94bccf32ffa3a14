import pytest

from terrazzo.runtime.streams.native import module_text
from terrazzo.targets.llvm import codegen
from terrazzo.targets.llvm.codegen import Machine


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-macosx14.0.0"])
def test_on_arm_tickets_are_released_and_acquired(triple):
    machine = Machine(triple, "generic")
    assembly = codegen.generate(module_text(machine), machine, "assembly").decode()
    has_reached = assembly.partition("terrazzo_has_reached:")[2]
    assert "ldar" in has_reached[:400] and "stlr" in assembly
    assert "__aarch64_" not in assembly  # out-of-line atomics, which only a static library has
