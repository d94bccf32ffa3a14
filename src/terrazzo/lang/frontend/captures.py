"""Which Python objects a kernel may read at compile time.

A kernel is compiled again when something that it read has changed. That can be seen for plain containers
and for attributes, but not for state that an object hides behind its own operators.
"""

from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from terrazzo.lang.core.errors import CompileError

_TRANSPARENT = (int, float, str, bytes, tuple, list, dict, range, frozenset, type, Enum)
_OPERATORS = ("len", "getitem", "iter", "contains", "bool", "index", "float", "add", "mul", "lt")


def is_ours(value: object) -> bool:
    module = getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] == "terrazzo"


@cache
def hides_state(kind: type) -> bool:
    if issubclass(kind, _TRANSPARENT) or is_ours(kind) or kind.__module__ == "builtins":
        return kind in (set, bytearray, memoryview)
    if kind is SimpleNamespace:
        return False
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in map("__{}__".format, _OPERATORS))


def captured(value: Any) -> Any:
    """The value as a kernel sees it. NumPy's scalars become Python's."""
    if isinstance(value, np.generic):
        return value.item()
    kind: type = type(value)
    if hides_state(kind):
        raise CompileError(
            f"a kernel cannot capture a {kind.__name__}, since a change to it would go unseen; "
            "pass it as an argument, or make it a tuple"
        )
    return value
