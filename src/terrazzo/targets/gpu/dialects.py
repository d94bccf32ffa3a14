"""How to read each kind of GPU assembly: its branches, and the class of each instruction."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

CLASSES = ("matrix", "vector", "scalar", "shared", "global", "waits", "nops")


@dataclass(frozen=True, eq=False)
class Dialect:
    """Each pattern but `ignored` is matched against the start of an instruction."""

    name: str
    ignored: str  # comments and addresses
    branch: str  # its group is the label
    no_return: str  # control does not reach the next instruction
    classes: tuple[tuple[str, str], ...]  # the first that matches an opcode; the rest is "vector"
    shape: Callable[[str], tuple[int, int, int]]  # of one wave's share of a matrix instruction

    @cache  # noqa: B019  (there are three dialects)
    def class_of(self, opcode: str) -> str:
        return next((name for name, pattern in self.classes if re.match(pattern, opcode)), "vector")


def _numbers(pattern: str, opcode: str) -> tuple[int, int, int]:
    found = re.search(pattern, opcode)
    m, n, k = map(int, found.groups()) if found else (0, 0, 0)
    return m, n, k


def _ptx_shape(opcode: str) -> tuple[int, int, int]:
    m, n, k = _numbers(r"m(\d+)n(\d+)k(\d+)", opcode)
    return min(m, 16), n, k  # four warps share the 64 rows of a wgmma


def _sass_shape(opcode: str) -> tuple[int, int, int]:
    if "GMMA" in opcode:
        return 16, *_numbers(r"(\d+)x(\d+)x(\d+)", opcode)[1:]
    return _numbers(r"\.(16|8)(8)(\d+)", opcode)


AMD = Dialect(
    name="AMD",
    ignored=r";.*",
    # A far jump adds the distance to a label, as in `s_add_u32 s0, s0, (.LBB0_9-.Lpost_getpc0)&4294967295`.
    branch=r"s_(?:c?branch|add).*?(\.LBB\w+)",
    no_return=r"s_branch|s_endpgm|s_set_?pc|s_add_pc",
    classes=(
        ("matrix", r"v_(mfma|smfmac|wmma|swmmac)"),
        ("nops", r"[sv]_nop|s_delay_alu"),
        ("waits", r"s_wait|s_barrier"),
        ("shared", r"ds_"),
        ("global", r"(global|buffer|flat|scratch|tensor|cluster)_|s_(buffer_)?load"),
        ("scalar", r"s_"),
    ),
    shape=lambda opcode: _numbers(r"(\d+)x(\d+)x(\d+)", opcode),
)
PTX = Dialect(
    name="PTX",
    ignored=r"//.*",
    branch=r"(?:@\S+\s+)?bra\S*\s+([^\s;]+)",
    no_return=r"(bra|ret|exit)\b",
    classes=(
        ("matrix", r"mma\.|wgmma\.mma"),
        ("waits", r"bar\.|barrier|mbarrier|membar|fence|wgmma|cp\.async\S*(wait|commit)"),
        ("global", r"cp\.async|(ld|st|atom|red)\S*\.(global|local)"),
        ("shared", r"(ld|st|atom|red)\S*\.shared|ldmatrix|stmatrix|shfl"),
        ("scalar", r"bra|ret|exit"),
    ),
    shape=_ptx_shape,
)
SASS = Dialect(
    name="SASS",
    ignored=r"//.*|/\*.*?\*/",
    branch=r"(?:@\S+\s+)?BRA\b.*`\((\S+)\)",
    no_return=r"BRA\s+`|EXIT\s*;|RET",
    classes=(
        ("matrix", r"[A-Z]G?MMA"),
        ("nops", r"NOP"),
        ("waits", r"BAR|DEPBAR|LDGDEPBAR|WARPGROUP|WARPSYNC|SYNCS|MEMBAR|FENCE|BSYNC|BSSY"),
        ("global", r"LDG|STG|LDL|STL|ATOMG|RED\b|REDG|UTMA|UBLK"),
        ("shared", r"LDS|STS|ATOMS|SHFL"),
        ("scalar", r"U|R2UR|S2UR|BRA|EXIT"),
    ),
    shape=_sass_shape,
)
