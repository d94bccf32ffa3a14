"""Shows the device's work to `tz.check_streams`, from the log that glue/log.c keeps."""

import bisect
import ctypes
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import uint8
from terrazzo.host.regions import Region
from terrazzo.runtime.streams.cpu import stream_names
from terrazzo.runtime.streams.queues import Marker, Queue, Record, Run, Step, Wait, Work, call_site

MAX_ENTRIES = 1 << 22
READ, WRITE, RUN, WAIT, RENEW = range(5)
# No address has more bits, so those above can tell a block's lives apart.
_ADDRESS_BITS = 64

_only_log = threading.Lock()


def steps_of(entries: Sequence[Sequence[int]], site: str) -> Iterator[Step]:
    """Yield the steps that a log describes. A run's reads and writes precede it."""
    queues: dict[int, Queue] = {}
    markers: defaultdict[int, list[Marker]] = defaultdict(list)
    lives, regions = Counter[int](), list[Region]()
    for kind, subject, other, amount in entries:
        if kind in (READ, WRITE):
            address = subject + (lives[subject] << _ADDRESS_BITS)
            regions.append(
                Region(f"{amount} bytes at {subject:#x}", address, uint8, (amount,), (1,), kind == WRITE)
            )
            continue
        if kind == RENEW:
            lives[subject] += 1
            continue
        if subject and subject not in queues:
            queues[subject] = Queue(stream_names.get(subject))
        queue = queues.get(subject)
        if kind == RUN:
            yield Run(queue, Work(ctypes.string_at(other).decode(), "program", regions.copy, (), site=site))
            regions = []
            if queue:
                markers[subject].append(Marker(queue, amount, {}))
                yield Record(queue, markers[subject][-1])
        elif reached := bisect.bisect_right(markers[other], amount, key=lambda each: each.position):
            yield Wait(queue, markers[other][reached - 1])


@contextmanager
def logged_steps(glue: Any) -> Iterator[list[Step]]:
    """Give a list that holds the device's steps when the block ends. Of nested blocks, the first has them."""
    steps: list[Step] = []
    glue.terrazzo_set_log.restype = ctypes.c_uint64
    entries, site = np.empty((MAX_ENTRIES, 4), np.int64), call_site()
    if not _only_log.acquire(blocking=False):
        yield steps
        return
    try:
        glue.terrazzo_set_log(ctypes.c_void_p(entries.ctypes.data), ctypes.c_uint64(MAX_ENTRIES))
        yield steps
    finally:
        count = glue.terrazzo_set_log(None, ctypes.c_uint64(0))
        _only_log.release()
    if count > MAX_ENTRIES:
        raise RuntimeError(
            f"TensorFlow's device made {count:,} accesses and waits, and the most is {MAX_ENTRIES:,}; "
            "check a shorter block"
        )
    steps += steps_of(entries[:count].tolist(), site)
