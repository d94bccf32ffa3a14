"""`distributed.Engine`: an engine whose model is split over the ranks of a process group."""

import os
import socket
import weakref
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

import torch.distributed as dist

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.engine import engine
from terrazzo.engine.cache_layout import CacheLayout
from terrazzo.engine.placement import Placement
from terrazzo.engine.request import Request, Update
from terrazzo.engine.runner import Runner
from terrazzo.formats import Scheme
from terrazzo.host.devices import device_named
from terrazzo.integrations.distributed.agreement import agree, fingerprint, reporting_failure
from terrazzo.integrations.distributed.cuts import Parallel, check_parallel
from terrazzo.integrations.distributed.lockstep import LeadingRunner, Link, follow
from terrazzo.integrations.distributed.ranks import RankError, Ranks
from terrazzo.integrations.distributed.sharded_weights import ShardedWeights
from terrazzo.models.model import Model


class Engine(engine.Engine):
    """A `tz.Engine` of which each rank holds a shard. Every rank constructs it, with the same arguments.

    Rank 0 takes the requests, schedules and samples, and ends with `close` or a `with` block. The others
    call `follow`. Until then the group is the engine's, and must carry no other collectives.

    If a rank is lost or a step raises, every request fails: `generate`, `stream`, `follow` and `close` raise
    `RankError`, and `step` gives it in each request's last update.

    Args:
        parallel: "tensor" splits attention, MLPs, experts and the vocabulary; "expert" only the experts.
        group: A process group that carries CPU tensors; by default, the one of all ranks.
        **options: Those of `tz.Engine`. `kv_cache_bytes` is for each rank; by default, the ranks on a
            machine share half of its free memory.

    Attributes:
        rank: This process's number in the group.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str] | Checkpoint,
        scheme: str | Scheme | None = None,
        precision: str = "exact",
        head_scheme: str | Scheme | None = None,
        device: Any = "cpu",
        *,
        parallel: Parallel = "tensor",
        group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        self._ranks = ranks = Ranks(group)
        self.rank, self._parallel, self._link = ranks.rank, parallel, Link(ranks)
        with reporting_failure(ranks):
            check_parallel(parallel)
            if device_named(device) is not None:
                raise ValueError(f"device is {device!r:.80}, but a model that is split runs only on CPUs")
            super().__init__(name_or_folder, scheme, precision, head_scheme, **options)
        agree(ranks, {})
        self._placement.is_fixed = True  # Rank 0 could not load the model again on its own.
        if self.rank == 0:
            self._release = weakref.finalize(self, self._link.close)
            self._link.start_heartbeat()

    def follow(self) -> None:
        """On a rank other than 0, run that one's steps until it closes the engine."""
        if self.rank == 0:
            raise RuntimeError("rank 0 takes the requests; only the other ranks follow")
        with self._placement.entered():
            follow(self._loop.runner, self._link)

    def close(self) -> None:
        """On rank 0, let the others return from `follow`. Raises `RankError` if a rank has been lost."""
        if self.rank == 0:
            self._release()
        self._link.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load_model(self, **options: Any) -> Model:
        settings = {name: options[name] for name in ("scheme", "head_scheme", "dtype", "precision")}
        settings |= {"parallel": self._parallel, "checkpoint": fingerprint(self.checkpoint)}
        self._local_ranks = agree(self._ranks, settings, host := socket.gethostname()).count(host)
        weights = partial(ShardedWeights, ranks=self._ranks, parallel=self._parallel)
        return super()._load_model(**options, weights=weights)

    def _free_bytes(self, weight_bytes: int) -> int:
        local = self._local_ranks
        return super()._free_bytes(weight_bytes * local // self._ranks.count) // local

    def _make_runner(self, model: Model, layout: CacheLayout, placement: Placement) -> Runner:
        """Give every pool as many pages as the rank with the fewest has, since all use the same tables."""
        dtypes = {dtype.name for group in layout.groups for dtype in group.dtypes.values()}
        settings = {name: getattr(layout, name) for name in ("max_step_tokens", "max_sequences")}
        settings["kv_cache_dtype"] = " and ".join(sorted(dtypes))
        sizes = agree(self._ranks, settings, [layout.max_context, *(each.pages for each in layout.groups)])
        context, *pages = map(min, zip(*sizes, strict=True))
        groups = tuple(replace(group, pages=count) for group, count in zip(layout.groups, pages, strict=True))
        layout = replace(layout, groups=groups, max_context=context)
        if self.rank == 0:
            return LeadingRunner(model, layout, placement, self._link)
        return Runner(model, layout, placement)

    def _request(self, *arguments: Any, **options: Any) -> Request:
        if self.rank != 0:
            raise RuntimeError(f"only rank 0 takes requests; rank {self.rank} should call follow()")
        return super()._request(*arguments, **options)

    def _run(self, requests: list[Request], inbox: SimpleQueue[Update]) -> Generator[Update, None, None]:
        with closing(super()._run(requests, inbox)) as updates:
            for update in updates:
                if isinstance(update.error, RankError):
                    raise update.error
                yield update
