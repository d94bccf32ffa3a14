"""Messages for the user: warnings that are logged once, and text made safe for a terminal."""

import logging

_logger = logging.getLogger("terrazzo")
_warned: set[str] = set()


def printable(text: str) -> str:
    """Return `text` with control characters, other than newlines and tabs, written as escapes."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def warn_once(message: str, *args: object) -> None:
    """Log `message % args` as a warning of the `terrazzo` logger, unless this process already has."""
    text = printable(message % args if args else message)
    if text not in _warned:
        _warned.add(text)
        _logger.warning("%s", text)
