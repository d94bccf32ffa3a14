"""Keeps an engine's ranks in step: rank 0 announces each call of its runner, and the others repeat it."""

import signal
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, pairwise

import torch

from terrazzo.engine.cache_layout import CacheLayout
from terrazzo.engine.placement import Placement
from terrazzo.engine.runner import Draw, Runner, Step
from terrazzo.integrations.distributed.ranks import RankError, Ranks
from terrazzo.models.model import Model
from terrazzo.models.weights import Tensor

SIGNALS = signal.SIGINT, signal.SIGTERM
# While there are no steps, the ranks meet this often, so that none times out and a lost one is noticed.
_HEARTBEAT_SECONDS = 0.25
# What rank 0 announces in place of a step's size.
_IDLE, _CLOSED = 0, -1


class Link:
    """The messages between rank 0 and the others. After any failure it carries no more.

    Attributes:
        failure: Why the ranks are no longer in step.
        wants_to_stop: Set on another rank, this has rank 0 call its `on_stop`.
        on_stop: Called once, on any thread of rank 0, when a rank is lost or wants to stop.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.wants_to_stop = ranks, False
        self.failure: RankError | None = None
        self.on_stop: Callable[[], None] | None = None
        self._lock, self._closed = threading.RLock(), threading.Event()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def check(self) -> None:
        if self.failure is not None:
            raise RankError(*self.failure.args) from self.failure.__cause__

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A block that all ranks run to its end. Others may be inside a collective, so no error is undone."""
        with _signals_deferred(), self._lock:
            self.check()
            try:
                yield
            except BaseException as error:
                reason = f"rank {self.ranks.rank} failed in a step: {type(error).__name__}: {error}"
                self.failure = RankError(str(error) if isinstance(error, RankError) else reason)
                self.failure.__cause__ = error
                self._stop()
                self.check()

    def send(self, words: "array[int]") -> None:
        self._meet(len(words))
        self.ranks.broadcast(torch.frombuffer(words, dtype=torch.int32))

    def receive(self) -> "array[int]":
        """Return rank 0's next message, which is empty if that is idle or has closed."""
        size = self._meet(_IDLE)
        if size == _CLOSED:
            self._closed.set()
        if words := array("i", bytes(4 * max(size, 0))):
            self.ranks.broadcast(torch.frombuffer(words, dtype=torch.int32))
        return words

    def start_heartbeat(self) -> None:
        threading.Thread(target=self._beat, name="terrazzo-heartbeat", daemon=True).start()

    def close(self) -> None:
        """On rank 0, release the others, unless they are lost."""
        with suppress(RankError), self.in_step():
            if not self.is_closed:
                self._closed.set()
                self.on_stop = None
                self._meet(_CLOSED)

    def _beat(self) -> None:
        with suppress(RankError):
            while not self._closed.wait(_HEARTBEAT_SECONDS):
                with self.in_step():
                    if not self.is_closed:
                        self._meet(_IDLE)

    def _meet(self, size: int) -> int:
        sizes, wishes = zip(*self.ranks.all_gather_ints(size, int(self.wants_to_stop)), strict=True)
        if any(wishes):
            self._stop()
        return int(sizes[0])

    def _stop(self) -> None:
        on_stop, self.on_stop = self.on_stop, None
        if on_stop is not None:
            on_stop()


class LeadingRunner(Runner):
    """Rank 0's runner. Copies of pages wait for the next step, and travel in its message."""

    def __init__(self, model: Model, layout: CacheLayout, placement: Placement, link: Link) -> None:
        super().__init__(model, layout, placement)
        self._link, self._copies = link, array("i")

    def run(self, step: Step) -> Tensor:
        with self._announced(step):
            return super().run(step)

    def decode(self, step: Step, draws: list[Draw]) -> list[int]:
        with self._announced(step):
            return super().decode(step, draws)

    def copy_page(self, group: int, source: int, destination: int) -> None:
        self._copies.extend((group, source, destination))

    @contextmanager
    def _announced(self, step: Step) -> Iterator[None]:
        if self._link.is_closed:
            raise RankError("the engine is closed, and its other ranks have left")
        with self._link.in_step():
            copies, self._copies = self._copies, array("i")
            self._link.send(pack(copies, step))
            _copy_pages(self, copies)
            yield


def follow(runner: Runner, link: Link) -> None:
    """Repeat rank 0's steps until it closes."""
    while not link.is_closed:
        with link.in_step():
            if words := link.receive():
                copies, step = unpack(words, runner.layout)
                _copy_pages(runner, copies)
                runner.run(step)


def _copy_pages(runner: Runner, copies: Sequence[int]) -> None:
    for at in range(0, len(copies), 3):
        Runner.copy_page(runner, *copies[at : at + 3])


def pack(copies: Sequence[int], step: Step) -> "array[int]":
    """Write lists of integers as their number, their lengths and their contents. Nothing is unpickled."""
    lists = [copies, *step[:3], *step[4:], *chain(*step.tables.values())]
    words = array("i", [len(lists), *map(len, lists)])
    for each in lists:
        words.extend(each)
    return words


def unpack(words: "array[int]", layout: CacheLayout) -> "tuple[array[int], Step]":
    bounds = accumulate(words[1 : 1 + words[0]], initial=1 + words[0])
    copies, tokens, *lists = (words[start:stop] for start, stop in pairwise(bounds))
    counts, lengths, state_slots, outputs, output_counts = (each.tolist() for each in lists[:5])
    rows, windows = iter(lists[5:]), [group.window for group in layout.groups if group.page_size]
    tables = {window: [next(rows) for _ in counts] for window in windows}
    return copies, Step(tokens, counts, lengths, tables, state_slots, outputs, output_counts)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back the Python handlers of Ctrl-C and SIGTERM, which may raise, until the block has ended."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {each: handler for each in SIGNALS if is_main and callable(handler := signal.getsignal(each))}
    arrived: dict[int, None] = {}
    try:
        for each in handlers:
            signal.signal(each, lambda number, frame: arrived.setdefault(number))
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in arrived:
            signal.raise_signal(number)
