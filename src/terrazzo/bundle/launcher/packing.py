"""Stand-ins for what packing weights takes from NumPy and from the CPU paths."""

import mmap
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from terrazzo.formats.dtypes import DType
from terrazzo.host.provider import current_target

_HUGE_PAGE = 2 << 20


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def aligned_bytes(size: int) -> Any:
    """PyTorch aligns to a cache line. Large weights are read faster from huge pages."""
    if size < _HUGE_PAGE:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return memory[start : start + size]


class Paths:
    """Weights in a bundle are only ever packed for the path that it runs."""

    def __getitem__(self, name: str) -> SimpleNamespace:
        found: SimpleNamespace = current_target()
        return found


paths = Paths()


def host_paths() -> dict[str, None]:
    return {"generic": None}
