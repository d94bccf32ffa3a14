"""What the processes of a group say to each other."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# An all-reduce sends the fewest bytes, in several rounds. Up to this size, one round of all to all is sooner.
_MOST_BYTES_TO_ALL = 1 << 18


class RankError(ConnectionError):
    """Another rank has died, has not answered in time, or could not load its share."""


def gist(error: Exception) -> str:
    """Gloo's messages begin with a line of its source, and end with general advice."""
    return re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]


class Ranks:
    """Each method is a collective: all ranks call it, in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError('there is no process group; call torch.distributed.init_process_group("gloo")')
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r:.80}; it should be a process group that this process is in")
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)

    @contextmanager
    def _in_touch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"rank {self.rank} of {self.count} lost another rank, which has died or did not answer in "
                f"time ({gist(error)})"
            ) from error

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """All-to-all: `sent[r]` of the rows go to rank r, in order, and `received[r]` come from it."""
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        with self._in_touch():
            dist.all_to_all_single(result, rows.contiguous(), list(received), list(sent), self.group)
        return result

    def swap(self, rows: Tensor) -> Tensor:
        """Row r goes to rank r, and row r of the result comes from it."""
        return self.exchange(rows, [1] * self.count, [1] * self.count)

    def gather(self, piece: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Each rank's vector, of these sizes."""
        return self.exchange(piece.repeat(self.count), [len(piece)] * self.count, sizes).split(list(sizes))  # type: ignore[no-untyped-call, no-any-return]

    def total(self, partial: Tensor) -> Tensor:
        """The sum over the ranks, with the same bits on each."""
        if partial.nbytes * (self.count - 1) <= _MOST_BYTES_TO_ALL:
            return reduce(Tensor.add, self.swap(partial.expand(self.count, *partial.shape)).unbind())
        result = partial.clone()
        with self._in_touch():
            dist.all_reduce(result, group=self.group)
        return result

    def numbers(self, *own: int, device: Any = "cpu") -> list[list[int]]:
        """Those of each rank."""
        return self.swap(torch.tensor([own] * self.count, device=device)).tolist()

    def reports(self, own: Mapping[str, str]) -> list[dict[str, str]]:
        """That of each rank. They go as JSON, since torch's own collectives for objects would unpickle."""
        text = torch.tensor(list(json.dumps(own).encode()), dtype=torch.uint8)
        sizes = [size for (size,) in self.numbers(len(text))]
        return [json.loads(bytes(each.tolist())) for each in self.gather(text, sizes)]
