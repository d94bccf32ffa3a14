"""Text to tokens and back, from a checkpoint's tokenizer files, without transformers."""

import base64
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from terrazzo.checkpoints import files
from terrazzo.diagnostics import printable
from terrazzo.models.config import Unsupported

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SURROGATE = re.compile("[\ud800-\udfff]")
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
_LONG_TEXT = 4096
_CONTEXT_TOKENS = 8
_CHUNK = 8192  # Tokenising takes hundreds of bytes a character, which each thread's allocator then keeps.

# How Moonshot's tokenizer, whose only file is tiktoken.model, splits a text.
_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_KIMI_PATTERN = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'(?:[stmd]|re|ve|ll))?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'(?:[stmd]|re|ve|ll))?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_RESERVED_TOKENS = 256

# A byte-level vocabulary writes visible Latin-1 bytes as they are, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_HIDDEN)}


class TextTooLong(ValueError):
    """A text with more tokens than the context."""


class Tokenizer:
    """A checkpoint's tokenizer, which never truncates or pads. Any thread may use it.

    Attributes:
        backend: The `tokenizers` object.
        settings: The content of tokenizer_config.json.
        named: The text of `bos_token`, `eos_token` and the like.
        added: The text of each token that is matched whole, before the text is split.
        special: The added tokens that decoding leaves out.
        eos_token_id: The tokenizer's end of sequence. generation_config.json may name more.
    """

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any] | None = None) -> None:
        self.backend, self.settings = backend, settings or {}
        backend.no_truncation()
        backend.no_padding()
        self.named = _named_tokens(self.settings)
        _add_declared_tokens(backend, self.settings, self.named.values())
        added = backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {token: each.content for token, each in added.items()}
        self.special = frozenset(token for token, each in added.items() if each.special)
        self.eos_token_id = self.token_id(self.named["eos_token"]) if "eos_token" in self.named else None

    @cached_property
    def size(self) -> int:
        """One more than the largest id. A model's vocabulary is often padded past it."""
        return int(max(self.backend.get_vocab().values(), default=-1)) + 1

    def token_id(self, text: str) -> int | None:
        token: int | None = self.backend.token_to_id(text)
        return token

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return a text's tokens. A special token that the text spells out becomes that token."""
        return list(self.encoding(text, add_special_tokens=add_special_tokens).ids)

    def encoding(self, text: str, *, add_special_tokens: bool) -> tokenizers.Encoding:
        """Return a text's tokens with their places in it."""
        if found := _SURROGATE.search(text):
            raise ValueError(f"the text is not valid Unicode: it has the lone surrogate {found[0]!a}")
        try:
            if len(text) > _LONG_TEXT:  # Only the batch call releases the GIL.
                return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
            return self.backend.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:  # `tokenizers` raises no narrower class.
            raise ValueError(f"the text cannot be tokenised: {error}") from None

    def refuse_far_past(self, text: str, max_context: int) -> None:
        """Raise `TextTooLong` as soon as a long text is seen not to fit, without tokenising all of it."""
        count = 0
        for start in range(0, len(text) - _CHUNK, _CHUNK) if len(text) > max_context else ():
            # A cut in the middle of a word adds a few tokens.
            count += len(self.encoding(text[start : start + _CHUNK], add_special_tokens=False)) - 16
            if count > max_context:
                raise TextTooLong(f"the prompt has over {count:,} tokens, but the context is {max_context:,}")

    def decode(self, tokens: Sequence[int], keep: Collection[int] = ()) -> str:
        """Return the tokens' text, without unknown ids, and without special tokens but those in `keep`."""
        shown = [token for token in tokens if token not in self.special or token in keep]
        text: str = self.backend.decode(shown, skip_special_tokens=False)
        return text

    def detokenizer(self, context: Sequence[int] = (), keep: Collection[int] = ()) -> "Detokenizer":
        """Return a `Detokenizer` for the text that follows `context`, which is empty for a new message."""
        return Detokenizer(lambda tokens: self.decode(tokens, keep), context)

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds in the middle of a text, which may be part of a UTF-8 character."""
        name: str | None = self.backend.id_to_token(token)
        if name is None or token in self.added:
            return self.added.get(token, "").encode()
        if "ByteLevel" in self._decoders and all(each in _BYTE_OF for each in name):
            return bytes(_BYTE_OF[each] for each in name)
        if "ByteFallback" in self._decoders and (found := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(found[1])
        # A decoder may drop the space that begins a text, so take the second of two.
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    def spell(self, text: str) -> list[int]:
        """Return ordinary tokens that spell a short text, longest first, even if it is an added token."""
        rest, tokens = text.encode(), []
        while rest:
            size = next((n for n in range(len(rest), 0, -1) if rest[:n] in self._ordinary_tokens), 0)
            if not size:
                raise ValueError(f"the tokenizer cannot spell {text!r:.80} with ordinary tokens")
            tokens.append(self._ordinary_tokens[rest[:size]])
            rest = rest[size:]
        return tokens

    @cached_property
    def _ordinary_tokens(self) -> dict[bytes, int]:
        return {self.token_bytes(token): token for token in range(self.size) if token not in self.added}

    @cached_property
    def _decoders(self) -> set[str]:
        state = json.loads(self.backend.decoder.__getstate__()) if self.backend.decoder else {}
        return {each.get("type") for each in state.get("decoders", [state])}


class Detokenizer:
    """Incremental detokenisation: turns new tokens into the text that they add.

    A token's text depends on its neighbours: SentencePiece drops the space that begins a text, and one
    character may span several tokens. So new tokens are decoded together with the previous piece.
    """

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int] = ()) -> None:
        self._decode, self._given, self._pending = decode, list[int](), list[int]()
        # The shortest end of the context that is text of its own, and so shows whether a space is due.
        for count in range(1, min(len(context), _CONTEXT_TOKENS) + 1):
            if (text := decode(list(context[-count:]))) and not text.endswith("\ufffd"):
                self._given = list(context[-count:])
                break
        self._shown = len(decode(self._given))

    def add(self, tokens: Sequence[int], *, is_last: bool = False) -> str:
        """Return the new text, holding back an incomplete character unless these tokens are the last."""
        self._pending += tokens
        text = self._decode(self._given + self._pending)[self._shown :]
        whole = text if is_last else text.rstrip("\ufffd")
        self._shown += len(whole)
        if whole and whole == text:
            self._given, self._pending = self._pending, []
            self._shown = len(self._decode(self._given))
        return whole


def has_tokenizer(folder: Path) -> bool:
    """Whether `load_tokenizer` finds a vocabulary that it reads."""
    if (folder / "tokenizer.json").is_file():
        return True
    return (folder / "tiktoken.model").is_file() and (
        _read_optional(folder / "tokenizer_config.json").get("tokenizer_class") == "TikTokenTokenizer"
    )


def load_tokenizer(folder: Path) -> Tokenizer:
    """Read a checkpoint's tokenizer. A vocabulary that only transformers can convert is `Unsupported`."""
    if not has_tokenizer(folder):
        if not any(any(folder.glob(pattern)) for pattern in files.VOCABULARIES):
            raise FileNotFoundError(f"{folder} has no tokenizer files, such as tokenizer.json")
        raise Unsupported(
            f"{folder} has no tokenizer.json; write one with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    settings = _read_optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= _read_optional(folder / "special_tokens_map.json")
    try:
        if (folder / "tokenizer.json").is_file():
            return Tokenizer(tokenizers.Tokenizer.from_str(_read_text(folder / "tokenizer.json")), settings)
        return Tokenizer(_from_tiktoken(_read_text(folder / "tiktoken.model"), settings), settings)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in Rust is no `Exception`.
        raise ValueError(printable(f"the tokenizer in {folder} cannot be loaded: {error}")) from None


def _read_optional(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _read_text(path: Path) -> str:
    files.check_limit(path.stat().st_size, files.MAX_JSON_BYTES, path, "bytes")
    return files.read_text(path)


def _from_tiktoken(table: str, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Build Kimi's tokenizer from tiktoken's ranks: any two tokens that make a third merge, at its rank."""
    letters = {byte: letter for letter, byte in _BYTE_OF.items()}
    rows = (line.split() for line in table.splitlines() if line)
    ranks = {base64.b64decode(code).decode("latin-1").translate(letters): int(rank) for code, rank in rows}
    merges = [
        (name[:cut], name[cut:])
        for name in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(name))
        if name[:cut] in ranks and name[cut:] in ranks
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, merges, ignore_merges=True))
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_KIMI_PATTERN), "isolated")
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    declared = settings.get("added_tokens_decoder") or {}
    reserved = range(len(ranks), len(ranks) + _KIMI_RESERVED_TOKENS)
    backend.add_special_tokens([_content(declared.get(str(n), f"<|reserved_token_{n}|>")) for n in reserved])
    return backend


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, Mapping) else token


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    entries = {**settings, **(extra if isinstance(extra, Mapping) else {})}
    texts = {name: _content(value) for name, value in entries.items() if name.endswith("_token")}
    return {name: text for name, text in texts.items() if text and isinstance(text, str)}


def _add_declared_tokens(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], named: Collection[str]
) -> None:
    """Add the tokens that only tokenizer_config.json has, in the order that transformers does."""
    known = {each.content: each.special for each in backend.get_added_tokens_decoder().values()}
    declared = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    new = {
        entry["content"]: {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        for _, entry in declared
        if known.get(entry["content"]) != entry.get("special", False)
    }
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    for text in (*named, *map(_content, listed if isinstance(listed, list) else ())):
        if text not in known:
            new.setdefault(text, {"special": True, "normalized": False})
    if new:
        backend.add_tokens([tokenizers.AddedToken(text, **flags) for text, flags in new.items()])
