"""Places weights and threads by NUMA node, on Linux machines that have several.

The pool gives each thread a contiguous share of a launch's workgroups, and a GEMV's workgroups run along the
rows of its matrix. So each node gets a run of threads, and the same fraction of the rows of every matrix.
Every expert is cut in this way, which keeps all nodes busy whichever experts a token picks.

Weights are copied, since a mapped file cannot be placed: its pages lie wherever they were first read or
written, whatever `mbind` says, and migrate only in folios that may be larger than an expert. A private page
goes to the node that first writes it. That needs no privilege, and the kernel keeps it within the cpuset.
"""

import math
import mmap
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

from terrazzo.diagnostics import warn_once
from terrazzo.host import threads
from terrazzo.host.limits import free_memory, text_of
from terrazzo.host.memory import sparse_bytes

VARIABLE = "TERRAZZO_NUMA"
# A page lies on one node, so a node's part of a matrix has to span a few for the cut to mean anything.
_MIN_PAGES_PER_PART = 4
# One thread copies far more slowly than a node's memory takes it.
_COPIERS_PER_NODE = 4
# Unlike a mapped file, a copy cannot be dropped and read again, so it has to leave room for the KV cache.
_MAX_FRACTION_OF_FREE_MEMORY = 0.85
_HUGE_PAGE_BYTES = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")


class Plan(NamedTuple):
    """The allowed CPUs of each node to use, by its number. If there are none, `reason` says why."""

    nodes: dict[int, frozenset[int]]
    reason: str = ""

    def __str__(self) -> str:
        if not self.nodes:
            return f"off: {self.reason}"
        nodes = ", ".join(f"{number} ({len(cpus)} CPUs)" for number, cpus in self.nodes.items())
        return f"the engine's weights and threads are spread over nodes {nodes}"


def _members(text: str) -> frozenset[int]:
    """Parse one of the kernel's lists, such as "0-3,8"."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(each for first, last in runs for each in range(int(first), int(last or first) + 1))


def _memory_policy(root: Path) -> str:
    """Return the process's memory policy. Containers often forbid get_mempolicy, but not this file."""
    with suppress(OSError, IndexError), (root / "proc/self/numa_maps").open(errors="replace") as file:
        return file.readline().split()[1]  # one line only: each takes a walk of its page tables
    return "default"


def plan(root: Path = Path("/")) -> Plan:
    """Choose the nodes to use, within the affinity mask, the cpuset and the memory policy."""
    if (setting := os.environ.get(VARIABLE) or "1") not in ("0", "1"):
        raise ValueError(f"{VARIABLE} is {setting!r:.80}; it should be 0 or 1")
    folder = root / "sys/devices/system/node"
    if len(numbers := sorted(_members(text_of(folder / "has_cpu")))) < 2:
        return Plan({}, "the machine has one node")
    if setting == "0":
        return Plan({}, f"{VARIABLE} is 0")
    allowed = os.sched_getaffinity(0)
    nodes = {n: cpus for n in numbers if (cpus := _members(text_of(folder / f"node{n}/cpulist")) & allowed)}
    memories = re.search(r"^Mems_allowed_list:(.*)", text_of(root / "proc/self/status"), re.MULTILINE)
    if len(nodes) < 2:
        return Plan({}, "the allowed CPUs are on one node")
    if memories and len(nodes.keys() & _members(memories[1])) < 2:
        return Plan({}, "fewer than two nodes have both allowed CPUs and allowed memory")
    if (policy := _memory_policy(root)) not in ("default", "local"):
        return Plan({}, f"the process has its own memory policy, {policy}")
    if max(allowed) >= threads.MAX_CPUS:
        return Plan({}, f"the machine has more than {threads.MAX_CPUS} CPUs")
    if threads.torch_openmp():
        return Plan({}, "the threads are PyTorch's")
    if threads.get_num_threads() < len(nodes):
        return Plan({}, "there are fewer threads than nodes")
    return Plan(nodes)


class Spreader:
    """Copies weights to the nodes, if there are any to use. The end of its block binds the pool's threads.

    Args:
        nbytes: The size of all the weights. If a copy would not fit in memory, they stay where they are.

    Attributes:
        is_crowded: Whether originals should leave memory once copied: a full node's new pages go elsewhere.
    """

    def __init__(self, nbytes: int) -> None:
        self._cpus, self.is_crowded = tuple(plan().nodes.values()), False
        if self._cpus:
            self.is_crowded = nbytes > (free := free_memory()) // 4
            if nbytes > free * _MAX_FRACTION_OF_FREE_MEMORY:
                message = "the weights are not placed by NUMA node: they take %.3g GiB, and %.3g are free"
                warn_once(message, nbytes / 2**30, free / 2**30)
                self._cpus = ()
        self._copiers = [
            ThreadPoolExecutor(_COPIERS_PER_NODE, initializer=_bind, initargs=(cpus,)) for cpus in self._cpus
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for copiers in self._copiers:
            copiers.shutdown(cancel_futures=True)
        if self._cpus and kind is None:
            threads.bind_to_nodes(self._cpus)

    def spread(self, array: Any, sections: int = 1) -> Any:
        """Return a read-only copy of a NumPy array of matrices, with each node's rows on that node.

        An array that is too small to cut is returned as it is.

        Args:
            array: [..., rows, columns].
            sections: How many runs of rows a kernel walks side by side, as gate and up. Each is cut alike.
        """
        import numpy as np

        if not self._cpus or array.ndim < 2 or not array.size or not array.flags.c_contiguous:
            return array
        runs = math.prod(array.shape[:-2]) * math.gcd(sections, math.prod(array.shape[-2:]))
        source = array.view(np.uint8).reshape(runs, -1)
        largest_page = source.shape[1] // (len(self._cpus) * _MIN_PAGES_PER_PART)
        if largest_page < mmap.PAGESIZE:
            return array
        memory: Any = sparse_bytes(array.nbytes)
        if 0 < int(text_of(_HUGE_PAGE_BYTES) or 0) <= largest_page:
            with suppress(OSError):  # huge pages are off
                memory.obj.madvise(mmap.MADV_HUGEPAGE)
        target = np.frombuffer(memory, np.uint8).reshape(source.shape)
        counts = [0, *accumulate(map(len, self._cpus))]
        parts = pairwise(source.shape[1] * count // counts[-1] for count in counts)
        copies = [
            copiers.submit(np.copyto, target[:, low:high], source[:, low:high])
            for copiers, (start, end) in zip(self._copiers, parts, strict=True)
            for low, high in pairwise(np.linspace(start, end, _COPIERS_PER_NODE + 1, dtype=np.int64))
        ]
        for copy in copies:
            copy.result()
        return np.frombuffer(memory.toreadonly(), array.dtype).reshape(array.shape)


def _bind(cpus: frozenset[int]) -> None:
    with suppress(OSError):  # the cpuset has changed; the copy is still right, and only slower to read
        os.sched_setaffinity(0, cpus)  # on Linux, this thread alone
