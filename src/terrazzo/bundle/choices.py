"""Refuses a name that is not among the choices, and points to the nearest."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import TypeVar

_T = TypeVar("_T")


def choose(given: _T, choices: Collection[object], key: str) -> _T:
    if any(type(each) is type(given) and each == given for each in choices):
        return given
    spelled = {_spelled(each).lower(): _spelled(each) for each in choices}
    nearest = get_close_matches(_spelled(given).lower(), spelled, 1, 0)
    advice = (
        f"did you mean {spelled[nearest[0]]}? The choices are {', '.join(spelled.values())}"
        if nearest
        else ""
    )
    raise ValueError(f"{key} has {given!r:.80}; {advice or 'there are none to choose from'}")


def _spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)[:200]
