"""The thread that steps the engine, and the routing of its updates to the event loop."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TYPE_CHECKING

from terrazzo.engine.grammar import GrammarError
from terrazzo.engine.sampling import SamplingParams
from terrazzo.engine.server.errors import ApiError

if TYPE_CHECKING:
    from terrazzo.engine.engine import Engine
    from terrazzo.engine.request import Request, Update

MAX_UNREAD_TOKENS = 16_384
# Grammars have threads of their own, so that slow ones hold up no request that has none.
_GRAMMAR_THREADS = 2

_logger = logging.getLogger("terrazzo")


class Job:
    """The sequences of one HTTP request, and their updates that have yet to be read."""

    def __init__(self, size: int) -> None:
        self.size = self.unfinished = size
        self.requests: set[Request] = set()
        self.is_closed = False
        self._unread: deque[tuple[int, Update]] = deque()
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    def put(self, index: int, update: "Update") -> None:
        if self.is_closed:
            return
        if len(self._unread) >= MAX_UNREAD_TOKENS:
            self.fail(ApiError(408, f"the client fell {MAX_UNREAD_TOKENS:,} tokens behind the answer"))
        elif isinstance(update.error, GrammarError):
            self.fail(ApiError(400, str(update.error)))
        elif update.finish_reason in ("error", "abort"):
            if not isinstance(update.error, ConnectionError):  # a lost rank, which the command reports once
                _logger.error("a request's generation failed", exc_info=update.error)
            self.fail(ApiError(500, f"generation failed: {update.error or 'it was aborted'}"))
        else:
            self._unread.append((index, update))
            self._has_news.set()

    def fail(self, error: ApiError) -> None:
        self._error, self.is_closed = self._error or error, True
        self._unread.clear()
        self._has_news.set()

    async def get(self) -> "tuple[int, Update]":
        """Wait for an update, and return it with its sequence's index."""
        if self._unread:
            await asyncio.sleep(0)  # A backlog holds up neither other requests nor news of a hang-up.
        while not self._unread:
            if self._error:
                raise self._error
            self._has_news.clear()
            await self._has_news.wait()
        index, update = self._unread.popleft()
        self.unfinished -= update.finish_reason is not None
        return index, update


class Worker:
    """Runs an engine for an event loop, on which all but `_step_forever` and `_submit` run.

    Args:
        max_queue: How many sequences may wait, beyond those that the engine runs at once.
        on_failure: Called if the engine itself raises, after which nothing is served.
    """

    def __init__(self, engine: "Engine", max_queue: int, on_failure: Callable[[], None]) -> None:
        self.engine, self.capacity, self._on_failure = engine, engine.max_sequences + max_queue, on_failure
        self.refusal: ApiError | None = None
        self.failure: BaseException | None = None
        self._jobs: set[Job] = set()
        self._routes: dict[Request, tuple[Job, int]] = {}
        self._early: dict[Request, list[Update]] = {}  # A step can end before `submit` has returned.
        self._wake, self._is_stopping = threading.Event(), False
        self._compilers = ThreadPoolExecutor(_GRAMMAR_THREADS)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._step_forever], name="terrazzo-engine", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        self._wake.set()
        self._thread.join()
        self._compilers.shutdown()

    def refuse_all(self, error: ApiError) -> None:
        """End the jobs in progress, and all later ones, with this error."""
        self.refusal = error
        for job in list(self._jobs):
            job.fail(error)
            self.close(job)

    def check_room(self, size: int) -> None:
        if self.refusal:
            raise ApiError(self.refusal.status, str(self.refusal))
        if size > self.capacity:
            raise ApiError(400, f"the request has {size} choices, but the server holds only {self.capacity}")
        if size + sum(job.size for job in self._jobs) > self.capacity:
            raise ApiError(429, "the queue is full; try again later", code="queue_full")

    def open(self, size: int) -> Job:
        """Reserve room for `size` sequences, until `close`."""
        self.check_room(size)
        self._jobs.add(job := Job(size))
        return job

    async def submit(self, job: Job, sequences: Sequence[tuple[list[int], SamplingParams]]) -> None:
        threads = self._compilers if sequences[0][1].is_constrained else None
        await self._loop.run_in_executor(threads, self._submit, job, sequences)

    def close(self, job: Job) -> None:
        """Abort whatever a job still has queued or running."""
        job.is_closed = True
        self._jobs.discard(job)
        while job.requests:
            self.engine.abort(job.requests.pop())
            self._wake.set()

    def _submit(self, job: Job, sequences: Sequence[tuple[list[int], SamplingParams]]) -> None:
        for index, (prompt, params) in enumerate(sequences):
            if not job.is_closed:
                self._loop.call_soon_threadsafe(self._adopt, self.engine.submit(prompt, params), job, index)

    def _adopt(self, request: "Request", job: Job, index: int) -> None:
        self._routes[request] = job, index
        job.requests.add(request)
        self._deliver(self._early.pop(request, ()))
        if job.is_closed:
            self.close(job)
        self._wake.set()

    def _deliver(self, updates: Sequence["Update"]) -> None:
        for update in updates:
            if update.request not in self._routes:
                self._early.setdefault(update.request, []).append(update)
                continue
            job, index = self._routes[update.request]
            if update.finish_reason:
                del self._routes[update.request]
                job.requests.discard(update.request)
            job.put(index, update)
            if job.is_closed:
                self.close(job)

    def _step_forever(self) -> None:
        try:
            while not self._is_stopping:
                if not self.engine.has_work:
                    self._wake.wait()
                    self._wake.clear()
                elif updates := self.engine.step():
                    self._loop.call_soon_threadsafe(self._deliver, updates)
        except BaseException as error:
            _logger.exception("the engine failed")
            self.failure = error
            self._loop.call_soon_threadsafe(self.refuse_all, ApiError(500, "the engine failed"))
            self._loop.call_soon_threadsafe(self._on_failure)
