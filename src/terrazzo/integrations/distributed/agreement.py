"""How ranks that are loading a model learn that one has failed, or that they differ."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.integrations.distributed.ranks import RankError, Ranks


def digest(pieces: Iterable[Any]) -> int:
    state = hashlib.blake2b(digest_size=7)  # it fits an int64
    for piece in pieces:
        state.update(piece)
    return int.from_bytes(state.digest())


def fingerprint(checkpoint: Checkpoint) -> str:
    """Hash the config and each tensor's name, type and shape, but not the folder, which may differ."""
    forms = {name: (each.dtype, each.shape) for name, each in checkpoint.tensors.items()}
    return f"{digest([json.dumps([checkpoint.config, forms], sort_keys=True).encode()]):014x}"


@contextmanager
def reporting_failure(ranks: Ranks) -> Iterator[None]:
    """Send an error in the block to the other ranks, whose next `agree` raises it. One has to follow."""
    try:
        yield
    except RankError:
        raise
    except Exception as error:
        try:
            ranks.all_gather_json({"error": str(error) or type(error).__name__})
        except RankError:
            error.add_note("The other ranks could not be told.")
        raise


def agree(ranks: Ranks, settings: Mapping[str, object], own: Any = None) -> list[Any]:
    """Raise if a rank has failed, or has other `settings`. Return each rank's `own`, which JSON can hold."""
    reports = ranks.all_gather_json({name: str(value) for name, value in settings.items()} | {"own": own})
    for rank, report in enumerate(reports):
        if "error" in report:
            raise RankError(f"rank {rank} could not load its shard: {report['error']}")
    for rank, report in enumerate(reports):
        for name in settings:
            if (theirs := report.get(name)) != (first := reports[0].get(name)):
                raise ValueError(f"{name} is {first} on rank 0, but {theirs} on rank {rank}")
    return [report["own"] for report in reports]
