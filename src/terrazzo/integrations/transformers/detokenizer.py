"""Turning tokens into text as they are generated."""

from collections.abc import Sequence
from typing import Any


class Detokenizer:
    """Gives the text that new tokens add to those before them.

    A token's text depends on its neighbours: SentencePiece drops the space that begins a text, and one
    character may span several tokens. So new tokens are decoded together with the last piece that was given.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int]) -> None:
        self._tokenizer, self._given, self._pending = tokenizer, list(context), list[int]()
        self._given_length = len(self._decode(self._given))

    def _decode(self, tokens: list[int]) -> str:
        # The clean-up rewrites text that is out already, and changes code.
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def add(self, tokens: Sequence[int], *, is_last: bool = False) -> str:
        """The new text. An incomplete character is held back, unless these tokens are the last."""
        self._pending += tokens
        text = self._decode(self._given + self._pending)[self._given_length :]
        if not text or (text.endswith("\ufffd") and not is_last):
            return ""
        self._given, self._pending = self._pending, []
        self._given_length = len(self._decode(self._given))
        return text
