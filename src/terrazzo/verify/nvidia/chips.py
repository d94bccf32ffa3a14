"""What the emulator knows of NVIDIA's chips, from the PTX ISA and the CUDA programming guide."""

import functools
import re
from typing import NamedTuple

CHIPS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
# KiB of shared memory that one CTA may have, from each architecture on.
_SHARED_KIB = {0: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}

_HOPPER, _DATACENTRE, _CONSUMER = (9,), (10, 11), (12,)
_BLACKWELL = _DATACENTRE + _CONSUMER
# Opcodes, and the first architecture that has them, or the families whose `a` and `f` targets alone do.
_REQUIREMENTS: tuple[tuple[str, int | tuple[int, ...]], ...] = (
    (r"^wgmma", _HOPPER),
    (r"^tcgen05|\.cta_group::|^redux.*\.f32", _DATACENTRE),
    (r"^mma.*\.(kind::|block_scale)", _CONSUMER),
    (r"^(setmaxnreg|tensormap)", _HOPPER + _BLACKWELL),
    (r"^cvt.*\.(e2m1|e2m3|e3m2|ue8m0|rs\b|bf16x2\.e\dm\d)|^(ld|st)matrix.*\.b8", _BLACKWELL),
    (r"\.f32x2|^(add|sub|fma).*\.f32\.b?f16|^(ld|st)\..*\.(v8\..32|v4\..64)|^clusterlaunch|::gather4", 100),
    (r"^(elect|stmatrix|mapa|getctarank|griddepcontrol|cp\.\S*bulk|fence\.proxy\.async)|cluster", 90),
    (r"^mbarrier.*(_tx|try_wait)|^(atom|red)\..*\.(bf16|v\d)|^(add|sub|mul|setp?|ex2|tanh)\..*bf16", 90),
    (r"\.[su]16x2|^mma.*m16n8.*\.f64", 90),
    (r"\.(e4m3|e5m2)", 89),
    (r"\.xorsign", 86),
    (r"^(cp\.async|mbarrier|redux|createpolicy)|\.(bf16|tf32|NaN|m16n8k(16|32|64))|^(min|max).*f16", 80),
    (r"^(ldmatrix|movmatrix|tanh)|\.m16n8k8", 75),
)


class Target(NamedTuple):
    """The architecture of a module's `.target`."""

    number: int
    suffix: str

    @property
    def name(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB[max(first for first in _SHARED_KIB if first <= self.number)] << 10


@functools.lru_cache(maxsize=4096)
def needed_target(opcode: str, target: Target) -> str | None:
    """Names the targets that have `opcode`, if `target` does not."""
    for pattern, needed in _REQUIREMENTS:
        if not re.search(pattern, opcode):
            continue
        if isinstance(needed, int):
            if target.number < needed:
                return f"sm_{needed} or later"
        elif not target.suffix or target.number // 10 not in needed:
            return " or ".join(f"sm_{family}0a" for family in needed)
    return None
