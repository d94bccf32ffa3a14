"""Streams and times one answer."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS
from terrazzo.diagnostics import warn_once
from terrazzo.engine.chat_template import load_chat_template
from terrazzo.engine.interactive.settings import read_sampling
from terrazzo.engine.sampling import SamplingParams
from terrazzo.engine.tokenizer import load_tokenizer
from terrazzo.models.config import Unsupported

if TYPE_CHECKING:
    from terrazzo.engine.engine import Engine


@dataclass(frozen=True)
class Generation:
    """A timed answer. The rate omits two tokens: the prefill's, and the one that records a graph."""

    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None
