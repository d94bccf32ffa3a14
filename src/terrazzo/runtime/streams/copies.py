"""`tz.copy`."""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

from terrazzo.host.places import Place
from terrazzo.host.regions import Region, check_distinct_elements
from terrazzo.host.scopes import current_scope
from terrazzo.host.tensors import adopt, count_change, owners_of, region_of, versioned
from terrazzo.runtime.streams.dispatch import submit
from terrazzo.runtime.streams.native import native
from terrazzo.runtime.streams.work import Work

_Sizes = tuple[int, ...]


@lru_cache(maxsize=1024)
def _walk(shape: _Sizes, to_strides: _Sizes, source_strides: _Sizes, itemsize: int) -> bytes:
    """The longest contiguous runs, with the destination's largest strides outermost."""
    if 0 in shape:
        return bytes(16)
    run, every = itemsize, zip(shape, to_strides, source_strides, strict=True)
    axes = [(size, ours * itemsize, theirs * itemsize) for size, ours, theirs in every if size > 1]
    axes.sort(key=lambda axis: -abs(axis[1]))
    while axes and axes[-1][1:] == (run, run):
        run *= axes.pop()[0]
    return struct.pack(f"={2 + 3 * len(axes)}q", run, len(axes), *(word for axis in axes for word in axis))


def copy_slots(to: Region, source: Region) -> bytes:
    """%copy in programs.ll, and its axes."""
    header = struct.pack("=3Q", to.element_bytes, to.first_element, source.first_element)
    return header + _walk(to.shape, to.strides, source.strides, to.dtype.itemsize)


def _read(tensor: Any, name: str, is_written: bool) -> tuple[Any, Region, Place | None]:
    tensor, library = adopt(tensor, name)
    signature, slots = library.read(tensor, name)
    if is_written and not library.is_writable(tensor):
        raise ValueError(f"{name} is read-only; it should be writable")
    return tensor, region_of(name, signature, slots, is_written), signature.place


def copy(destination: Any, source: Any) -> None:
    """Copies a tensor into another of its shape and dtype, on the current stream or else at once.

    Either may be on the host or on a GPU. On a GPU, it is contiguous. They do not overlap.
    """
    destination, to, to_place = _read(destination, "destination", True)
    source, origin, from_place = _read(source, "source", False)
    if to.dtype != origin.dtype:
        raise TypeError(f"the dtype of source is {origin.dtype}; it should be destination's, {to.dtype}")
    if to.shape != origin.shape:
        raise ValueError(f"source has shape {origin.shape}; it should have destination's, {to.shape}")
    check_distinct_elements("destination", to.shape, to.strides)
    if to_place == from_place and to.meets(origin):
        raise ValueError("destination shares memory with source; it should not")
    count_change(destination)
    work = Work("copy", "copy", lambda: (to, origin), owners_of((destination, source)))
    work.written = versioned([destination])
    queue = current_scope.get().queue
    if to_place or from_place or (queue and queue.place):
        from terrazzo.runtime.gpus.copies import copy_on_gpu

        copy_on_gpu(work, to_place, from_place)
    else:
        work.program, work.slots = native().addresses["copy_program"], copy_slots(to, origin)
        submit(work)
