"""Finds the user's line that made a call."""

import sys
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parents[2] / "_")[:-1]


def call_site() -> str:
    """The innermost line that is neither ours, nor PyTorch's, nor a context manager's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not frame.f_code.co_filename.startswith(_PACKAGE) and package not in ("torch", "contextlib"):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
