"""Mbarriers: barriers in shared memory, at which some waves arrive, and copies land, while others wait."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from terrazzo.formats.dtypes import int32, uint64
from terrazzo.ir.types import BOOL, pointer_type
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.merging import Record
from terrazzo.lang.core.promotion import cast, materialize, scalar_index
from terrazzo.lang.core.values import Value, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.grid import BARRIER_SCOPES, barrier
from terrazzo.lang.ops.instructions import checked_number
from terrazzo.lang.ops.views import Tensor, view_of
from terrazzo.layout import row_major

MAX_MBARRIERS = 128
MAX_ARRIVALS = 1024


def require_tma(what: str) -> None:
    """Refuse a feature that the target lacks, and one outside a kernel."""
    only_in("kernel", what)
    if not (target := current().target).has_tma:
        raise CompileError(
            f"{what} needs a chip with TMA, such as sm_90, and {target.name} has none; "
            "test tz.target().has_tma, and use tz.Pipeline without it"
        )


def by_one_thread(action: Any) -> None:
    """Trace `action` for one thread of the workgroup or role, which is always the same."""
    branch(emit("elect", (), BOOL), action)


@dataclass(frozen=True, eq=False)
class Mbarrier(Record):
    """One mbarrier, or an array of them to index. Whole waves call its methods.

    A phase completes when all its arrivals have come, and all the copies that were given the barrier have
    landed. The next phase then starts. The first has parity 0.
    """

    words: Tensor

    def __getitem__(self, index: Any) -> Mbarrier:
        words, selectors = self.words.narrow(scalar_index(index, "an mbarrier's index"))
        assert not selectors
        return Mbarrier(words)

    def arrive(self, scope: str = "workgroup") -> None:
        """Counts one arrival for this wave, and publishes its accesses so far to those who wait.

        With `scope="cluster"` it arrives at this barrier in each workgroup of the cluster, to say that it
        has read its own shared memory.
        """
        if not isinstance(scope, str) or scope not in BARRIER_SCOPES:
            raise CompileError(f"scope is {describe(scope)}; it should be 'workgroup' or 'cluster'")
        arrive(self, scope)

    def track_copies(self) -> None:
        """Keeps the phase open until this thread's calls of copy atoms so far have landed. Then arrive."""
        perform("mbarrier_track", pointer_of(self))

    def wait(self, parity: Any) -> None:
        """Waits until the phase of this parity has completed. At first, a wait for parity 1 passes."""
        if not (isinstance(parity, Value) and parity.type.is_scalar and parity.dtype is int32):
            parity = cast(materialize(scalar_index(parity, "parity") & 1), int32)
        perform("mbarrier_wait", pointer_of(self), parity & 1)


def pointer_of(barrier: Any) -> Value:
    if not isinstance(barrier, Mbarrier) or barrier.words.ndim:
        raise CompileError(f"expected one mbarrier, as in tz.mbarriers(n)[i], not {describe(barrier)}")
    return barrier.words.pointer


def arrive(barrier: Mbarrier, scope: str, **attrs: bool) -> None:
    is_alone = current().function.cluster == (1, 1, 1)
    perform("mbarrier_arrive", pointer_of(barrier), scope="workgroup" if is_alone else scope, **attrs)


def new_mbarriers(count: int, arrivals: int | None = None) -> Tensor:
    """Allocate and initialise mbarriers, for `publish_mbarriers` to follow."""
    if current().role is not None:
        raise CompileError("mbarriers and rings join roles, so make them before tz.run_roles")
    words = view_of(emit("alloc", (), pointer_type(uint64, "shared"), size=count, align=8), row_major(count))
    by_one_thread(lambda: perform("mbarrier_init", words.pointer, count=count, arrivals=arrivals))
    return words


def publish_mbarriers(scope: str) -> None:
    """Make new mbarriers usable. Their own fence spares a cluster's barrier its costly release."""
    barrier(memory="shared")
    if scope == "cluster" and current().function.cluster != (1, 1, 1):
        perform("barrier", phase="both", scope=scope, memory="shared", is_relaxed=True)


def mbarriers(count: int, arrivals: int | None = None) -> Mbarrier:
    """An array of mbarriers. The whole cluster has to make this call, once.

    `arrivals` is how many waves complete a phase. By default it is all those of each role that arrives at
    any of the array's barriers, or all the workgroup's.
    """
    require_tma("tz.mbarriers")
    checked_number("count", count, 1, MAX_MBARRIERS)
    if arrivals is not None:
        checked_number("arrivals", arrivals, 1, MAX_ARRIVALS)
    words = new_mbarriers(count, arrivals)
    publish_mbarriers("cluster")
    return Mbarrier(words)
