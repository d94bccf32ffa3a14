"""Collectives over a process group, and running them as steps of a `tz.Graph` or a stream."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from terrazzo.host.regions import Region
from terrazzo.runtime.streams.cpu import python_work
from terrazzo.runtime.streams.dispatch import submit

# An all-reduce sends the fewest bytes, in several rounds. Up to this size, one round of all to all is sooner.
_MAX_ALL_TO_ALL_BYTES = 1 << 18


class RankError(ConnectionError):
    """Another rank has died, has not answered in time, could not load its shard, or has failed in a step."""


def summary_of(error: Exception) -> str:
    """Return a gloo error's first sentence, without its source location and general advice."""
    return re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]


class Ranks:
    """A process group. Each method is a collective: all ranks call it, in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError('there is no process group; call torch.distributed.init_process_group("gloo")')
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r:.80}; it should be a process group that this process is in")
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)

    @contextmanager
    def _raising_rank_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"rank {self.rank} of {self.count} lost another rank, which has died or did not answer in "
                f"time ({summary_of(error)})"
            ) from error

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[r]` of the rows to rank r, in order, and return the `received[r]` rows from each."""
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        with self._raising_rank_errors():
            dist.all_to_all_single(result, rows.contiguous(), list(received), list(sent), self.group)
        return result

    def all_to_all_rows(self, rows: Tensor) -> Tensor:
        """Send row r to rank r, and return the rows that arrive, by rank."""
        return self.all_to_all(rows, [1] * self.count, [1] * self.count)

    def all_gather(self, piece: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Return every rank's vector `piece`, given their sizes."""
        return self.all_to_all(piece.repeat(self.count), [len(piece)] * self.count, sizes).split(list(sizes))  # type: ignore[no-untyped-call, no-any-return]

    def all_gather_columns(self, piece: Tensor, runs: Sequence[range]) -> Tensor:
        """Join every rank's `piece`, which has that rank's run of the last axis."""
        leading = piece.shape[:-1]
        pieces = self.all_gather(piece.flatten(), [leading.numel() * len(run) for run in runs])
        return torch.cat([each.view(*leading, len(run)) for each, run in zip(pieces, runs, strict=True)], -1)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""
        with self._raising_rank_errors():
            dist.broadcast(tensor, group=self.group, group_src=0)

    def all_reduce(self, part: Tensor) -> Tensor:
        """Return the sum over the ranks, with the same bits on each."""
        if part.nbytes * (self.count - 1) <= _MAX_ALL_TO_ALL_BYTES:
            return reduce(Tensor.add, self.all_to_all_rows(part.expand(self.count, *part.shape)).unbind())
        result = part.clone()
        with self._raising_rank_errors():
            dist.all_reduce(result, group=self.group)
        return result

    def all_gather_ints(self, *own: int, device: Any = "cpu") -> list[list[int]]:
        """Return every rank's integers."""
        return self.all_to_all_rows(torch.tensor([own] * self.count, device=device)).tolist()

    def all_gather_json(self, own: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return every rank's mapping, sent as JSON, since torch's collectives for objects would unpickle."""
        text = torch.tensor(list(json.dumps(own).encode()), dtype=torch.uint8)
        sizes = [size for (size,) in self.all_gather_ints(len(text))]
        return [json.loads(bytes(each.tolist())) for each in self.all_gather(text, sizes)]


def submit_collective(collective: Callable[[], object], regions: list[Region], owners: list[object]) -> None:
    """Run a function that uses `regions` of host memory, as a step of any graph or stream."""
    submit(python_work("a collective", partial(in_inference_mode, collective), regions.copy, owners))


def in_inference_mode(function: Callable[[], object]) -> None:
    with torch.inference_mode():  # which may write tensors of either mode
        function()
