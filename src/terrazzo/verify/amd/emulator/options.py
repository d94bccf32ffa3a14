"""The options of an emulated run, and their checks."""

from typing import Any, NamedTuple

import numpy as np

MAX_INSTRUCTIONS = 50_000_000


def whole_number(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} is {value!r:.80}; it should be an int")
    if value < least:
        raise ValueError(f"{name} is {value}; it should be at least {least}")
    return int(value)


class Options(NamedTuple):
    races: bool
    max_instructions: int  # For one workgroup, or one cluster.

    @classmethod
    def of(cls, races: Any, max_instructions: Any) -> "Options":
        if not isinstance(races, bool):
            raise TypeError(f"races is {races!r:.80}; it should be True or False")
        return cls(races, min(whole_number(max_instructions, "max_instructions", 1), 1 << 62))
