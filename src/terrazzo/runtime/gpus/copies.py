"""Copies to, from and on a GPU.

A driver may read pageable memory when a copy is queued, or block until it has run. So such memory goes
through a pinned block, which the driver fills or empties in the stream's order by calling native code.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from terrazzo.formats.dtypes import uint8
from terrazzo.host.dlpack import is_row_major, row_major_strides
from terrazzo.host.places import Place, common_place
from terrazzo.host.regions import Region
from terrazzo.host.runtime import address_of
from terrazzo.host.scopes import PRIVATE, current_scope, use_scope
from terrazzo.runtime.gpus.gpu import Gpu
from terrazzo.runtime.gpus.pinned import pinned_pool
from terrazzo.runtime.gpus.queues import GpuQueue
from terrazzo.runtime.gpus.registry import gpu_at
from terrazzo.runtime.streams.buffers import Block
from terrazzo.runtime.streams.copies import copy_slots
from terrazzo.runtime.streams.work import Work

BOUNCE_BYTES = 16 << 20


def _is_dense(region: Region) -> bool:
    return is_row_major(region.shape, region.strides)


def _piece(region: Region, start: int, size: int) -> Region:
    return Region(region.name, region.address + start, uint8, (size,), (1,), region.is_written)


class _Transfer:
    """What is queued for one copy, and the memory that this needs."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.calls: list[Callable[[int], None]] = []
        self.kept: list[object] = []

    def __call__(self, stream: int) -> None:
        for call in self.calls:
            call(stream)

    def by_host(self, to: Region, source: Region) -> None:
        self.kept.append(slots := ctypes.create_string_buffer(copy_slots(to, source)))
        function = address_of("copy_callback")
        self.calls.append(partial(self.gpu.driver.call_on_host, function, ctypes.addressof(slots)))

    def by_gpu(self, to: Region, source: Region) -> None:
        self.calls.append(partial(self.gpu.driver.copy, to.address, source.address, to.element_bytes))

    def staged(self, host: Region, device: Region) -> None:
        total, pieces = host.element_bytes, [(host, device)]
        if _is_dense(host):
            spans = [(start, min(BOUNCE_BYTES, total - start)) for start in range(0, total, BOUNCE_BYTES)]
            pieces = [(_piece(host, *span), _piece(device, *span)) for span in spans]
        self.kept.append(block := self._bounce(pieces[0][0].element_bytes))
        for ours, theirs in pieces:
            pinned = replace(ours, first_element=block.address, strides=row_major_strides(ours.shape))
            if host.is_written:
                self.by_gpu(pinned, theirs)
                self.by_host(ours, pinned)
            else:
                self.by_host(pinned, ours)
                self.by_gpu(theirs, pinned)

    def _bounce(self, size: int) -> Block:
        """A graph has its own, since it may be replayed while the stream copies something else."""
        queue, recorder, *_ = current_scope.get()
        if not isinstance(queue, GpuQueue) or recorder is not None or size > BOUNCE_BYTES:
            return pinned_pool(self.gpu).allocate(size)
        block = queue.bounce
        if block is None or block.size < size:
            block = queue.bounce = pinned_pool(self.gpu).allocate(size)
        return block


def copy_on_gpu(work: Work, to_place: Place | None, from_place: Place | None) -> None:
    to, source = work.regions()
    queue = current_scope.get().queue
    on_gpus = {region.name: place for region, place in ((to, to_place), (source, from_place)) if place}
    place = common_place({**on_gpus}) or (queue.place if queue else None)
    assert place is not None
    for region in (to, source):
        if region.name in on_gpus and not _is_dense(region):
            raise ValueError(f"{region.name} has strides {region.strides}; on a GPU it should be contiguous")
    transfer = _Transfer(gpu := gpu_at(place))
    if not on_gpus:
        transfer.by_host(to, source)
    elif to.size:
        host, device, owner = (source, to, work.owners[1]) if to_place else (to, source, work.owners[0])
        if len(on_gpus) == 2 or (_is_dense(host) and _is_pinned(gpu, host, owner)):
            transfer.by_gpu(to, source)
        else:
            transfer.staged(host, device)
    work.place, work.issue, work.uses_host_memory = place, transfer, len(on_gpus) < 2
    work.host_source = None if from_place else source


def _is_pinned(gpu: Gpu, region: Region, owner: object) -> bool:
    with use_scope(PRIVATE):  # PyTorch asks through operators, which are no part of the user's work
        return pinned_pool(gpu).holds(region) or bool(gpu.torch() and getattr(owner, "is_pinned", bool)())
