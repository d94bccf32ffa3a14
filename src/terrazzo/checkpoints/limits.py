"""The documented limits on a checkpoint's size. Each is checked before the work that it bounds."""

import math
import re
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 16 << 20
MAX_JSON_BYTES = 128 << 20
MAX_JSON_VALUES = 4_000_000
MAX_CONFIG_DEPTH = 32
MAX_FILE_TENSORS = 250_000
MAX_TENSORS = 1_000_000
MAX_SHARDS = 10_000
MAX_GROUPS = 64
MAX_BUFFER_BYTES = 1 << 30

# transformers makes a Python object for each of these as it reads a config, or builds the model.
_MAX_COUNTS = {
    re.compile(r"(.*_)?(layers?|depths?)|(num|n)_(.*_)?(layers?|blocks)(_.*)?"): 1_000,
    re.compile(r"(.*_)?experts"): 65_536,
    re.compile(r"num_(labels|classes)"): 100_000,
}


def check_limit(count: int, limit: int, subject: object, unit: str) -> None:
    if count > limit:
        raise ValueError(f"{subject} has {count:,} {unit}; the limit is {limit:,}")


def check_config(value: Any, file: Path, keys: tuple[str, ...] = (), depth: int = 0) -> None:
    """Refuse deep nesting, NaN, and too many layers, experts or labels, at any level of a config."""
    if isinstance(value, dict | list) and depth == MAX_CONFIG_DEPTH:
        raise ValueError(f"{file}: {keys[0]} nests more than {MAX_CONFIG_DEPTH} deep, which is the limit")
    if isinstance(value, dict):
        for key, item in value.items():
            check_config(item, file, (*keys, key), depth + 1)
    elif isinstance(value, list):
        for item in value:
            check_config(item, file, keys, depth + 1)
    elif isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{file}: {'.'.join(keys)} is NaN; it should be a number")
    elif isinstance(value, int | float):
        for pattern, limit in _MAX_COUNTS.items():
            if value > limit and len(keys[-1]) < 100 and pattern.fullmatch(keys[-1]):
                raise ValueError(f"{file}: {'.'.join(keys)} is {value:,}; the limit is {limit:,}")
