"""Raises the failures that queued work left behind."""

from collections.abc import Sequence


def raise_first(failures: Sequence[BaseException]) -> None:
    """Raise the first failure, if there is one, with the others as its notes."""
    if failures:
        first, *others = failures
        for other in others:
            first.add_note(
                "\n".join([f"Also {type(other).__name__}: {other}", *getattr(other, "__notes__", ())])
            )
        raise first
