"""Messages for the user: warnings logged once, text made safe for a terminal, and the nearest choice."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TypeVar

_T = TypeVar("_T")

_logger = logging.getLogger("terrazzo")
_warned: set[str] = set()
# Control codes but newline and tab, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` with control characters, other than newlines and tabs, written as escapes."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn_once(message: str, *args: object) -> None:
    """Log `message % args` as a warning of the `terrazzo` logger, unless this process already has."""
    text = message % args if args else message
    if text not in _warned:
        _warned.add(text)
        _logger.warning("%s", printable(text))


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around imports of an extra's packages: the error for a missing one says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'run pip install ".[{extra}]" in the Terrazzo checkout'
        raise ModuleNotFoundError(f"{error.name} is missing: {remedy}", name=error.name) from None


def choose(given: _T, choices: Collection[object], key: str) -> _T:
    """Return `given` if it is one of `choices`. Else raise a ValueError that blames `key`, with a hint."""
    if any(type(each) is type(given) and each == given for each in choices):
        return given
    if not choices:
        raise ValueError(f"{key} has {given!r:.80}; there are none to choose from")
    spelled = {_spelled(each).lower(): _spelled(each) for each in choices}
    nearest = spelled[get_close_matches(_spelled(given).lower(), spelled, 1, 0)[0]]
    listed = ", ".join(spelled.values())
    raise ValueError(f"{key} has {given!r:.80}; did you mean {nearest}? The choices are {listed}")


def _spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)[:200]
