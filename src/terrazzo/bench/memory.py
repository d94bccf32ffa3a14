"""Peak resident memory, which sees native allocations too."""

import ctypes
from pathlib import Path


class PeakMemory:
    """Watches from its creation on. Raises OSError on a system without Linux's resettable peak."""

    def __init__(self) -> None:
        self._start = resident_bytes()
        Path("/proc/self/clear_refs").write_text("5")  # proc(5): sets the peak to the present size

    def extra(self) -> int:
        return max(0, _status_bytes("VmHWM") - self._start)


def resident_bytes() -> int:
    """Without the freed memory that malloc keeps, which could be used again unseen."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return _status_bytes("VmRSS")


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) << 10
