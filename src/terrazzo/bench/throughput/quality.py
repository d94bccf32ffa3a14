"""Each side's mean KL divergence from the float original, with the same tokens and the same reference.

The original runs once, here. The peers get its log-probabilities in the file that `llama-perplexity` takes
as its base, and ours are scored where that program scores: in the second half of each passage.
"""

import struct
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from terrazzo.bench.harness import Progress
from terrazzo.bench.report import OURS
from terrazzo.bench.throughput.ours import TimedEngine
from terrazzo.bench.throughput.peers import Peer, PeerFailure
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import Array
from terrazzo.engine.passages import PASSAGE_TOKENS, passages_of, read_text
from terrazzo.engine.prompts import tokenizer_of
from terrazzo.models.divergence import divergences, log_softmax, prefill
from terrazzo.models.model import Model
from terrazzo.models.streamed import streamed_model

MAX_PASSAGES = 40
# llama-perplexity leaves out tokens whose log-probability in the base is this or less.
_FLOOR, _LEVELS = -16.0, 65535


@dataclass(frozen=True)
class Quality:
    """Mean KL divergences in nats, over a number of scored `tokens`.

    Attributes:
        from_original: By contender.
        from_exact: Ours from that of the same weights with `precision="exact"`, unless it has that.
        failures: Why a peer has no figure.
    """

    tokens: int
    from_original: dict[str, float]
    from_exact: float | None
    failures: dict[str, str]


class Reference:
    """The float original, and the passages of a text on which others are compared with it."""

    def __init__(self, original: Checkpoint, text: Path) -> None:
        if original.is_quantized:
            raise ValueError(f"{original.folder} is quantised; --text needs the float model, as --original")
        if (tokenizer := tokenizer_of(original)) is None:
            raise ValueError(f"--text needs a tokenizer, and {original.folder} has no tokenizer.json")
        self.model = streamed_model(original)
        self.length = min(PASSAGE_TOKENS, self.model.max_length)
        passages = passages_of(read_text(text), tokenizer, self.length, MAX_PASSAGES * self.length)
        self.passages = [each for each in passages if len(each) == self.length]
        if not self.passages:
            raise ValueError(f"{text} is too short; --text needs at least {self.length} tokens")

    def measure(
        self, ours: TimedEngine, exact: Model | None, peers: Sequence[Peer], progress: Progress
    ) -> Quality:
        rows, from_original, from_exact = range(self.length // 2, self.length - 1), [], []
        with tempfile.NamedTemporaryFile(prefix="terrazzo-", suffix=".kld") as base:
            base.write(struct.pack("=8sIii", b"_logits_", self.length, ours.vocab_size, len(self.passages)))
            base.write(np.array(self.passages, np.int32).tobytes())
            for number, passage in enumerate(self.passages, 1):
                progress(f"KL divergence: passage {number} of {len(self.passages)}")
                original, logits = prefill(self.model, [passage], rows), ours.logits(passage, rows)
                from_original.append(divergences(original, logits))
                if exact is not None:
                    from_exact.append(divergences(prefill(exact, [passage], rows), logits))
                if peers:
                    base.writelines(map(_base_row, original))
            base.flush()
            theirs, failures = _ask(peers, Path(base.name), self.length, progress)
        means = {OURS: float(np.mean(from_original)), **theirs}
        added = float(np.mean(from_exact)) if from_exact else None
        return Quality(len(rows) * len(self.passages), means, added, failures)


def _base_row(logits: Array) -> bytes:
    """A position's log-probabilities: a float32 scale and offset, and an even number of 16-bit codes."""
    scale = -_FLOOR / _LEVELS
    codes = np.rint((log_softmax(logits).clip(min=_FLOOR) - _FLOOR) / scale).astype(np.uint16)
    return struct.pack("=ff", scale, _FLOOR) + np.pad(codes, (0, len(codes) % 2)).tobytes()


def _ask(
    peers: Sequence[Peer], base: Path, length: int, progress: Progress
) -> tuple[Mapping[str, float], dict[str, str]]:
    means, failures = {}, {}
    for peer in peers:
        progress(f"KL divergence: {peer.name}")
        try:
            means[peer.name] = peer.divergence(base, length)
        except PeerFailure as failure:
            failures[peer.name] = str(failure)
    return means, failures
