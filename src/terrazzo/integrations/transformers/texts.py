"""The texts of `terrazzo quantize`: one to calibrate on, and one on which to measure the result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from terrazzo.checkpoints.quantizing import Report
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import warn_once
from terrazzo.engine.passages import PASSAGE_TOKENS, SAMPLE, passages_of, read_text
from terrazzo.engine.prompts import tokenizer_of
from terrazzo.models.config import Unsupported
from terrazzo.models.divergence import mean_divergences
from terrazzo.models.loading import outline_model
from terrazzo.models.streamed import streamed_model
from terrazzo.ops.checks import whole_number

CALIBRATION_TOKENS, EVALUATION_TOKENS = 16_384, 16_384
MIN_CALIBRATION_TOKENS, MAX_CALIBRATION_TOKENS = 128, 1 << 20
# Texts that share most runs of this many tokens are not independent.
_RUN = 16


class Text(NamedTuple):
    """A text, what the report calls it, and how many of its tokens to use at most."""

    name: str
    content: str
    max_tokens: int


class Passages(NamedTuple):
    name: str
    tokens: list[list[int]]

    @property
    def size(self) -> int:
        return sum(map(len, self.tokens))


def read_texts(
    calibrate: Path | None, evaluate: Path | None, calibration_tokens: int | None
) -> tuple[Text | None, Text | None]:
    """Read the texts to calibrate and to measure on. Without the second, it is the end of the first."""
    evaluation = None if evaluate is None else Text(str(evaluate), read_text(evaluate), EVALUATION_TOKENS)
    if calibrate is None:
        if calibration_tokens is not None:
            raise ValueError("--calibration-tokens is given, but --calibrate is not")
        return None, evaluation
    most = CALIBRATION_TOKENS if calibration_tokens is None else calibration_tokens
    whole_number(most, "--calibration-tokens", MIN_CALIBRATION_TOKENS, MAX_CALIBRATION_TOKENS)
    text = read_text(calibrate)
    if evaluation is not None:
        return Text(str(calibrate), text, most), evaluation
    cut = len(text) * 4 // 5
    return (
        Text(f"the first four fifths of {calibrate}", text[:cut], most),
        Text(f"the last fifth of {calibrate}", text[cut:], min(most, EVALUATION_TOKENS)),
    )


def tokenized(
    source: Checkpoint, calibration: Text | None, evaluation: Text | None
) -> tuple[Passages | None, Passages | None]:
    """Cut both texts into passages, or raise ValueError if they or the model will not do."""
    if calibration is None or evaluation is None:
        return None, evaluation and _passages(source, evaluation)
    seen, unseen = _passages(source, calibration), _passages(source, evaluation)
    if seen.size < MIN_CALIBRATION_TOKENS:
        raise ValueError(
            f"there are {seen.size} tokens in {seen.name}; calibration needs {MIN_CALIBRATION_TOKENS}, "
            "and works best with thousands"
        )
    runs = _runs(unseen.tokens)
    if 2 * len(runs & _runs(seen.tokens)) > len(runs):
        warn_once(
            "%s mostly repeats what calibration sees, so the KL divergence will be too low", unseen.name
        )
    return seen, unseen


def _passages(source: Checkpoint, text: Text) -> Passages:
    if (tokenizer := tokenizer_of(source)) is None:
        raise ValueError(f"{source.folder} has no tokenizer.json, so it cannot read {text.name}")
    try:
        model = outline_model(source)
    except Unsupported as error:
        raise ValueError(f"only a model that Terrazzo's engine runs can read {text.name}: {error}") from None
    if not (tokens := passages_of(text.content, tokenizer, model.max_length, text.max_tokens)):
        raise ValueError(f"there are no tokens in {text.name}")
    if (token := max(map(max, tokens))) >= model.vocab_size:
        raise ValueError(f"{text.name} has the token {token}, but the model has only {model.vocab_size}")
    return Passages(text.name, tokens)


def _runs(passages: Sequence[Sequence[int]]) -> set[tuple[int, ...]]:
    return {tuple(each[at : at + _RUN]) for each in passages for at in range(len(each) - _RUN + 1)}


def with_divergence(report: Report, source: Checkpoint, passages: Passages | None) -> Report:
    """Add the written checkpoint's KL divergence to its report, or else the reason that there is none."""
    try:
        passages = passages or _passages(
            source, Text("the built-in sample", read_text(SAMPLE), PASSAGE_TOKENS)
        )
        pair = streamed_model(source), streamed_model(Checkpoint(report.output))
        (divergence,) = mean_divergences([pair], passages.tokens)
    except Exception as error:  # The checkpoint is whole, whatever stops its measurement.
        return replace(report, kl_skipped=str(error) or type(error).__name__)
    if not math.isfinite(divergence):
        return replace(report, kl_skipped="the logits are not finite")
    return replace(report, kl_divergence=divergence, kl_text=passages.name, kl_tokens=passages.size)
