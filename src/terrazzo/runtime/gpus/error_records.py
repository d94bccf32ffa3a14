"""Where a GPU's kernels leave their failures: host memory, so that looking costs no synchronisation."""

from __future__ import annotations

import ctypes

from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.gpus.driver import Driver
from terrazzo.targets.gpu.emitter import ERROR_RECORD_WORDS

_RECORDS_IN_BLOCK = 256
_Record = ctypes.c_uint64 * ERROR_RECORD_WORDS
_Block = _Record * _RECORDS_IN_BLOCK


class ErrorRecords:
    """Each kernel that can fail has a record for good, so the replays of a graph report there too."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._records: list[tuple[DeviceKernel, ctypes.Array[ctypes.c_uint64]]] = []
        # For each block, a view of the first word of each record that is in use.
        self._flags: list[memoryview] = []
        self._host = self._device = 0

    def add(self, kernel: DeviceKernel) -> int:
        """The address of a new record, as the kernel sees it."""
        block, number = divmod(len(self._records), _RECORDS_IN_BLOCK)
        if not number:
            self._host, self._device = self._driver.allocate_mapped(ctypes.sizeof(_Block))
            ctypes.memset(self._host, 0, ctypes.sizeof(_Block))
        records = _Block.from_address(self._host)
        self._records.append((kernel, records[number]))
        words = memoryview(records).cast("B").cast("Q")
        self._flags[block:] = [words[: (number + 1) * ERROR_RECORD_WORDS : ERROR_RECORD_WORDS]]
        return self._device + number * ctypes.sizeof(_Record)

    def any_failed(self) -> bool:
        return any(map(any, self._flags))

    def take(self) -> list[tuple[DeviceKernel, Exception]]:
        """Empties the records. Wait for the GPU first: a message's values land after its flag."""
        failures = []
        for kernel, record in self._records:
            if record[0]:
                failures.append((kernel, kernel.error(record[:])))
                ctypes.memset(record, 0, ctypes.sizeof(record))
        return failures
