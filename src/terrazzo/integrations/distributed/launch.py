"""The `terrazzo` command as one of several processes that torchrun has started."""

import math
import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Self

import torch.distributed as dist

from terrazzo.engine.interactive.answer import Generation
from terrazzo.host.threads import allowed_cores, set_num_threads
from terrazzo.integrations.distributed.cuts import Parallel
from terrazzo.integrations.distributed.engine import Engine
from terrazzo.integrations.distributed.lockstep import SIGNALS
from terrazzo.integrations.distributed.ranks import RankError, Ranks, summary_of
from terrazzo.models.config import Unsupported

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_MAX_TIMEOUT = 86_400


class Launch:
    """This process's rank, inside a `with` block. Only rank 0 goes on with the command once it has an engine.

    A signal to any rank, and the loss of one, reach rank 0 as SIGTERM. That ends it after the current step,
    unless the command installs a handler of its own, as the server does in order to drain.
    """

    def __init__(self, parallel: Parallel, timeout: float, threads: int | None) -> None:
        if not (math.isfinite(timeout) and 1 <= timeout <= _MAX_TIMEOUT):
            raise ValueError(f"the rank timeout is {timeout}; it should be from 1 to {_MAX_TIMEOUT} seconds")
        self._parallel, self._timeout, self._threads = parallel, timeout, threads or _threads_per_rank()
        self._engine: Engine | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if _count("LOCAL_WORLD_SIZE") == _count("WORLD_SIZE"):
            # Gloo has no authentication, so ranks on one machine should not listen to the network.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK)
        try:
            dist.init_process_group("gloo", timeout=timedelta(seconds=self._timeout))
        except RuntimeError as error:
            raise RankError(
                f"the {_count('WORLD_SIZE')} ranks could not all meet ({summary_of(error)})"
            ) from error
        self.ranks = Ranks(None)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._release("")
        finally:
            # torchrun ends the others as soon as one rank fails, before they could say why.
            for each in SIGNALS:
                signal.signal(each, signal.SIG_IGN)
            dist.destroy_process_group()

    def engine(self, *arguments: Any, **options: Any) -> Engine:
        """Load the engine, and return it on rank 0. Another rank follows it, and then exits."""
        if self._threads is not None:
            set_num_threads(self._threads)
        engine = Engine(*arguments, parallel=self._parallel, **options)
        link = engine._link
        if engine.rank == 0:
            self._engine = engine
            self._handle_signals(self._end)
            link.on_stop = partial(signal.pthread_kill, threading.get_ident(), signal.SIGTERM)
            link.check()
            return engine
        self._handle_signals(lambda *_: setattr(link, "wants_to_stop", True))
        engine.follow()
        reason = self.ranks.all_gather_json({})[0]["unsupported"]
        raise Unsupported(reason) if reason else SystemExit(0)

    def generate_on_transformers(
        self, reason: str, *arguments: Any, seed: int | None, on_text: Callable[[str], None], **options: Any
    ) -> Generation | None:
        """Run `generate_text` on all ranks, since the engine cannot. Only rank 0 has text and a result."""
        self._release(reason)
        for each, handler in self._handlers.items():
            signal.signal(each, handler)
        from terrazzo.integrations.distributed.load import load_model
        from terrazzo.integrations.transformers.generate import generate_text

        is_first = self.ranks.rank == 0
        ((seed,), *_) = self.ranks.all_gather_ints(secrets.randbits(32) if seed is None else seed)
        options["threads"] = self._threads
        result = generate_text(
            *arguments,
            load=partial(load_model, parallel=self._parallel),
            seed=seed,
            on_text=on_text if is_first else lambda text: None,
            **options,
        )
        return result if is_first else None

    def _handle_signals(self, handler: Callable[..., None]) -> None:
        self._handlers = {each: signal.signal(each, handler) for each in SIGNALS}

    def _end(self, number: int, frame: object) -> None:
        if self._engine is not None:
            self._handle_signals(lambda *_: None)
            raise SystemExit(128 + number)

    def _release(self, unsupported: str) -> None:
        """Close rank 0's engine, and tell the others whether to exit, or why to fall back on transformers."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()
            self.ranks.all_gather_json({"unsupported": unsupported})


def _count(name: str) -> int:
    text = os.environ.get(name, "1")
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{name} is {text!r}; it should be a number of processes")
    return int(text)


def _threads_per_rank() -> int | None:
    """Divide the cores among local ranks, unless the user chose a count; torchrun would give each one."""
    is_chosen = os.environ.get("TERRAZZO_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "1") != "1"
    return None if is_chosen else max(1, allowed_cores() // _count("LOCAL_WORLD_SIZE"))
