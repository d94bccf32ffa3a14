"""`terrazzo generate` as one of several processes that torchrun has started."""

import math
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from terrazzo.engine.interactive.answer import Generation
from terrazzo.host.threads import allowed_cores
from terrazzo.integrations.distributed.load import load_model
from terrazzo.integrations.distributed.ranks import RankError, Ranks, summary_of
from terrazzo.integrations.transformers.generate import generate_text

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_MAX_TIMEOUT = 86_400


def generate_on_ranks(
    name_or_folder: str,
    prompt: str,
    *,
    timeout: float,
    seed: int | None,
    threads: int | None,
    on_text: Callable[[str], None],
    **options: Any,
) -> Generation | None:
    """Run `generate_text` on a tensor-parallel model. Only rank 0 streams text and returns a result."""
    if not (math.isfinite(timeout) and 1 <= timeout <= _MAX_TIMEOUT):
        raise ValueError(f"the rank timeout is {timeout}; it should be from 1 to {_MAX_TIMEOUT} seconds")
    with _process_group(timeout) as ranks:
        ((seed,), *_) = ranks.all_gather_ints(secrets.randbits(32) if seed is None else seed)
        result = generate_text(
            name_or_folder,
            prompt,
            load=load_model,
            seed=seed,
            threads=threads or _threads_per_rank(),
            on_text=on_text if ranks.rank == 0 else lambda text: None,
            **options,
        )
    return result if ranks.rank == 0 else None


def _count(name: str) -> int:
    text = os.environ.get(name, "1")
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{name} is {text!r}; it should be a number of processes")
    return int(text)


def _threads_per_rank() -> int | None:
    """Divide the cores among local ranks, unless the user chose a count; torchrun would give each one."""
    is_chosen = os.environ.get("TERRAZZO_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "1") != "1"
    return None if is_chosen else max(1, allowed_cores() // _count("LOCAL_WORLD_SIZE"))


@contextmanager
def _process_group(timeout: float) -> Iterator[Ranks]:
    if _count("LOCAL_WORLD_SIZE") == _count("WORLD_SIZE"):
        # Gloo has no authentication, so ranks on one machine should not listen to the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK)
    try:
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise RankError(
            f"the {_count('WORLD_SIZE')} ranks could not all meet ({summary_of(error)})"
        ) from error
    try:
        yield Ranks(None)
    finally:
        dist.destroy_process_group()
