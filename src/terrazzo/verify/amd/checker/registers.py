"""Sets of registers, as the bits of one integer. A vector register has two bits, one for each half."""

import functools
import itertools

from terrazzo.verify.amd.isa import instructions as isa
from terrazzo.verify.amd.isa.instructions import Operand, Register

__all__ = [
    "AGPRS",
    "EXEC",
    "HARDWARE_REGISTERS",
    "M0",
    "SCC",
    "SGPRS",
    "VCC",
    "VECTORS",
    "VGPRS",
    "agprs_as_vgprs",
    "hardware_register",
    "mask_of",
    "names_of",
    "numbered",
    "numbers_in",
    "registers_from",
]

_FILES = {"s": (0, 1, 128), "v": (256, 2, 1024), "a": (2304, 2, 256)}  # First bit, bits each, registers.


def registers_from(file: str, first: int) -> int:
    """The set of register `first` of `file` and all above it."""
    start, bits, count = _FILES[file]
    return (1 << bits * max(0, count - first)) - 1 << start + bits * first


SGPRS, VGPRS, AGPRS = (registers_from(file, 0) for file in _FILES)
VECTORS = VGPRS | AGPRS
VCC, EXEC, M0 = 3 << isa.VCC, 3 << isa.EXEC, 1 << isa.M0
SCC = 1 << 128
HARDWARE_REGISTERS = (1 << 64) - 1 << 192

_NAMES = {VCC: "vcc", EXEC: "exec", M0: "m0", SCC: "scc"}


def hardware_register(number: int) -> int:
    return 1 << 192 + number


def agprs_as_vgprs(mask: int, vgprs: int) -> int:
    """The VGPR numbers that name the mask's AGPRs, in a kernel that declares so many VGPRs."""
    return mask >> _FILES["a"][0] << _FILES["v"][0] + 2 * vgprs & VGPRS


def both_halves(mask: int) -> int:
    """The mask, with the other half of each of its VGPRs."""
    return mask | ((mask | mask >> 1) & VGPRS // 3) * 3


def mask_of(operand: Operand) -> int:
    if not isinstance(operand, Register) or operand[:2] == ("s", isa.NULL):
        return 0
    start, bits, _ = _FILES[operand.file]
    ones = {"l": 1, "h": 2}[operand.half] if operand.half else (1 << bits * operand.width) - 1
    return ones << start + bits * operand.first


@functools.cache
def numbered(register: Register) -> int:
    """The number of a register's first dword, counting through all files. An SGPR keeps its own number."""
    start, bits, _ = _FILES[register.file]
    return _number_of_bit(start + bits * register.first)


@functools.lru_cache(maxsize=1 << 14)
def numbers_in(mask: int) -> frozenset[int]:
    numbers = set()
    while mask:
        numbers.add(_number_of_bit(bit := mask.bit_length() - 1))
        mask ^= 1 << bit
    return frozenset(numbers)


def _number_of_bit(bit: int) -> int:
    return min(bit, (bit + _FILES["v"][0]) // 2)


def names_of(mask: int) -> str:
    """The registers of `mask` in assembler syntax, such as `v[4:7], s2, vcc`."""
    names = []
    unnamed = mask & ~sum(_NAMES)
    for file, (start, bits, count) in _FILES.items():
        rest = (unnamed & registers_from(file, 0)) >> start
        lowest = ((rest & -rest).bit_length() - 1) // bits if rest else count
        numbers = [n for n in range(lowest, -(-rest.bit_length() // bits)) if rest >> bits * n & 2 * bits - 1]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            first, *others = (number for _, number in run)
            names.append(f"{file}[{first}:{others[-1]}]" if others else f"{file}{first}")
    names += [name for bits, name in _NAMES.items() if mask & bits]
    return ", ".join(names) or "the hardware register"
