"""Resolves calls and long jumps: the functions of a code object, and the code addresses that SGPRs hold."""

import functools
import re
from collections.abc import Sequence

from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.isa.code_object import CodeObject, Kernel
from terrazzo.verify.amd.isa.disassembler import decode
from terrazzo.verify.amd.isa.instructions import Constant, Instruction, Operand, Register

# By SGPR: the low word of an address that came from `s_getpc`. It is enough within a code object.
Addresses = dict[int, int]

_COPY = re.compile(r"s_(mov_b(32|64)|(add|sub)_(co_|nc_)?[iu](32|64))")


class Functions:
    """The code that a kernel may run, each function decoded when it is first needed."""

    def __init__(
        self, kernel: Kernel, instructions: Sequence[Instruction], code_object: CodeObject | None
    ) -> None:
        self._kernel, self._code_object = kernel, code_object
        self._extents = (
            sorted(set(code_object.callees.values()), key=lambda at: at.start) if code_object else []
        )
        self.decoded = {range(kernel.address, kernel.address + len(kernel.code)): instructions}
        self.positions = functools.cache(self._positions)

    @property
    def entries(self) -> list[int]:
        """The addresses of the functions that are not kernels."""
        return [extent.start for extent in self._extents]

    def around(self, address: int) -> range | None:
        """The extent of the function that has an instruction at `address`."""
        extent = next((extent for extent in (*self.decoded, *self._extents) if address in extent), None)
        if extent is not None and extent not in self.decoded and self._code_object:
            code, kernel = self._code_object.read(extent.start, extent.stop - extent.start), self._kernel
            self.decoded[extent] = decode(code, kernel.chip, extent.start, kernel.descriptor.wave_size)
        return extent if extent is not None and address in self.positions(extent) else None

    def _positions(self, extent: range) -> dict[int, int]:
        return {instruction.address: at for at, instruction in enumerate(self.decoded[extent])}


def held_in(operand: Operand, addresses: Addresses) -> int | None:
    return addresses.get(operand.first) if isinstance(operand, Register) and operand.file == "s" else None


def addresses_after(instruction: Instruction, effects: Effects, addresses: Addresses) -> Addresses:
    opcode, operands, value = instruction.opcode, instruction.operands, None
    if opcode.startswith(("s_getpc", "s_get_pc")):
        value = instruction.address + instruction.size
    elif not addresses:
        return addresses
    elif _COPY.fullmatch(opcode):
        value, amount = held_in(operands[1], addresses), operands[2] if len(operands) > 2 else Constant(0)
        if value is None or not isinstance(amount, Constant):
            value = None
        else:
            value += int(amount.value) * (-1 if opcode.startswith("s_sub") else 1)
    kept = {number: address for number, address in addresses.items() if not effects.writes >> number & 1}
    if value is not None and isinstance(operands[0], Register):
        kept[operands[0].first] = value & 0xFFFFFFFF
    return kept
