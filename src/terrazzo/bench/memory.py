"""Peak resident memory, which sees native allocations too."""

import ctypes
from pathlib import Path


class PeakMemory:
    """Watches from its creation on. Raises OSError on a system without Linux's resettable peak."""

    def __init__(self) -> None:
        # Freed memory that malloc keeps could be used again without raising the peak.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # proc(5): sets the peak to the present size
        self._start = _status_bytes("VmRSS")

    def extra(self) -> int:
        return max(0, _status_bytes("VmHWM") - self._start)


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) << 10
