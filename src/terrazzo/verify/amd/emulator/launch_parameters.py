"""A launch's parameters, such as its grid and kernarg address, which each wave holds as extra registers."""

from collections.abc import Mapping

import numpy as np

from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.steps import WORDS, Lanes, Steps

_KINDS = dict.fromkeys(("image", "kernarg", "dispatch_packet"), "u64") | dict.fromkeys(
    (*(f"{name}_{axis}" for name in ("clusters", "cluster", "block") for axis in "xyz"), "cluster_size"),
    "u32",
)
_ROWS, _next = {}, state.LAUNCH_ROW
for _name, _kind in _KINDS.items():
    _ROWS[_name], _next = _next, _next + WORDS[_kind]
assert _next <= state.VECTOR_ROW


def launch_parameter(steps: Steps, name: str) -> Lanes:
    return Lanes(steps, _ROWS[name], _KINDS[name])


def fill_launch_parameters(files: np.ndarray, values: Mapping[str, int]) -> None:
    """Writes the launch's parameters to the register `files`, which are [wave, row, lane]."""
    for name, row in _ROWS.items():
        for at in range(WORDS[_KINDS[name]]):
            files[:, row + at] = values[name] >> 32 * at & 0xFFFFFFFF
