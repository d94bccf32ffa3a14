"""Turns a text file into passages of tokens, on which a model is calibrated or measured."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from terrazzo.engine.tokenizer import Tokenizer

T = TypeVar("T")

SAMPLE = Path(__file__).with_name("sample.txt")
PASSAGE_TOKENS = 512
MAX_CHARACTERS = 64_000_000
# A long text is tokenised only in part: in pieces of this size, as if a token had this many characters.
_PIECE, _TOKEN_CHARACTERS = 8192, 8


def read_text(path: Path) -> str:
    """Read a file of UTF-8 text, or raise ValueError."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as plain text in that encoding") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes; save it as plain text in UTF-8")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} has over {MAX_CHARACTERS:,} characters; give a part of it")
    if not (text := text.strip()):
        raise ValueError(f"{path} holds no text")
    return text


def passages_of(text: str, tokenizer: Tokenizer, max_length: int, max_tokens: int) -> list[list[int]]:
    """Cut a text into passages of 512 tokens, or `max_length` if that is less. The last may be shorter.

    Each starts as a prompt does, with any BOS token. Of a text with over `max_tokens`, passages are picked
    evenly from start to end.
    """
    pieces = _spread(range(0, len(text), _PIECE), -(-max_tokens * _TOKEN_CHARACTERS // _PIECE))
    tokens = tokenizer.encode("".join(text[at : at + _PIECE] for at in pieces), add_special_tokens=False)
    prompt = tokenizer.encoding("a", add_special_tokens=True)
    start = prompt.ids[: len([*takewhile(bool, prompt.special_tokens_mask)])]
    length = min(PASSAGE_TOKENS, max_length, max_tokens)
    step = max(length - len(start), 1)
    return [
        start + tokens[at : at + step] for at in _spread(range(0, len(tokens), step), max_tokens // length)
    ]


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items if len(items) <= most else [items[at * len(items) // most] for at in range(most)]
