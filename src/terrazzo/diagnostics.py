"""Messages for the user: warnings that are logged once, and text made safe for a terminal."""

import logging
import re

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
