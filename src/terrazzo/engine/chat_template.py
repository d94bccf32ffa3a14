"""A conversation to a prompt's tokens, through the checkpoint's chat template."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from terrazzo.checkpoints import files
from terrazzo.diagnostics import printable
from terrazzo.engine.jinja import MAX_SOURCE_CHARACTERS, compile_template
from terrazzo.engine.tokenizer import Tokenizer

Message = Mapping[str, Any]

# For the architectures whose publishers give no template.
_BUILT_IN = {
    "deepseek_v32": ("deepseek_v32.jinja", "deepseek_turns.jinja"),
    "deepseek_v4": ("deepseek_v4.jinja", "deepseek_turns.jinja"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Templates look for these in the assistant's earlier turns, to drop the reasoning.
_THINK_TAGS = re.compile("(</?think>)")
# Egyptian hieroglyphs are printable and have no case, so a template's filters leave them alone.
_STAND_INS = [chr(code) for code in range(0x13000, 0x1342F)]


class Spliced(str):
    """A message's text from `pieces`, of which the odd ones are trusted, and may hold control tokens."""

    pieces: Sequence[str]

    def __new__(cls, pieces: Sequence[str]) -> "Spliced":
        text = super().__new__(cls, "".join(pieces))
        text.pieces = pieces
        return text


class ChatTemplate:
    """Renders messages as transformers does, and keeps their text from becoming control tokens.

    Args:
        sources: Jinja templates by name: "default", and perhaps "tool_use" for conversations with tools.
    """

    def __init__(self, tokenizer: Tokenizer, sources: Mapping[str, str]) -> None:
        self.tokenizer, self.sources = tokenizer, sources
        self._compiled = cache(compile_template)

    def source(self, has_tools: bool) -> str:
        return self.sources["tool_use" if has_tools and "tool_use" in self.sources else "default"]

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt for the assistant's next turn. `variables` are such as `enable_thinking`."""
        given = {"messages": [_with_aliases(each) for each in messages], "tools": tools or None}
        defaults = {**self.tokenizer.named, "documents": None, "add_generation_prompt": True}
        try:
            return self._compiled(self.source(bool(tools)))({**defaults, **(variables or {}), **given})
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(printable(f"the chat template failed: {error!s:.500}")) from None

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        variables: Mapping[str, Any] | None = None,
        max_context: int | None = None,
    ) -> list[int]:
        """Return the tokens of `render`'s text, where only the template itself can write a control token.

        The characters that begin control tokens are swapped for stand-ins in all that the caller gave. A
        control token that is whole in the rendered text then comes from the template, however that cuts and
        joins strings. Any other is spelled with ordinary tokens. A prompt far past `max_context` is refused.
        """
        given = json.dumps([messages, tools, variables, self.sources], ensure_ascii=False)
        stand_ins = self._stand_ins(set(given))

        def hide(text: str) -> str:
            return _replace(text, stand_ins)

        marked = self.render(*_map_strings([list(map(_with_think_tags, messages)), tools, variables], hide))
        # `tojson(ensure_ascii=True)` writes a stand-in as an escape.
        marked = _replace(marked, {json.dumps(each)[1:-1]: each for each in stand_ins.values()})
        text = _replace(marked, {stand_in: opener for opener, stand_in in stand_ins.items()})
        if max_context is not None:
            self.tokenizer.refuse_far_past(text, max_context)
        encoding, tokens = self.tokenizer.encoding(text, add_special_tokens=False), list[int]()
        for index, token in enumerate(encoding.ids):
            place = slice(*encoding.token_to_chars(index) or (0, 0)) if token in self._controls else None
            if (
                place is None
                or self._controls[token] in marked[place]
                or self._is_unknown(token, text[place])
            ):
                tokens.append(token)
            else:
                # Some control tokens swallow the white space around them, however much there is.
                tokens += self.tokenizer.spell(re.sub(r"(\s{16})\s+", r"\1", text[place]))
        return tokens

    @cached_property
    def _controls(self) -> dict[int, str]:
        """The special tokens, and the added ones that the template writes: DeepSeek's roles are such."""
        source, special = "".join(self.sources.values()), self.tokenizer.special
        return {
            token: text
            for token, text in self.tokenizer.added.items()
            if re.match(r"[^\w\s]", text) and (token in special or text in source)
        }

    def _is_unknown(self, token: int, text: str) -> bool:
        name = self._controls[token]
        return name == getattr(self.tokenizer.backend.model, "unk_token", "<unk>") and name not in text

    def _stand_ins(self, taken: set[str]) -> dict[str, str]:
        openers = sorted({text[0] for text in self._controls.values()})
        free = [each for each in _STAND_INS if each not in taken]
        if len(free) < len(openers):
            raise ValueError("the messages use every Egyptian hieroglyph; a few have to stay unused")
        return dict(zip(openers, free, strict=False))


def load_chat_template(
    folder: Path, tokenizer: Tokenizer, override: Path | None = None
) -> ChatTemplate | None:
    """Return the template in the file `override`, the checkpoint's, or a built-in one, if any."""
    sources = {"default": read_template(override)} if override else _published_sources(folder, tokenizer)
    if sources.get("default"):
        return ChatTemplate(tokenizer, sources)
    config = folder / files.CONFIG
    model_type = str(files.read_json(config).get("model_type")) if config.is_file() else ""
    if model_type not in _BUILT_IN:
        return None
    parts = (Path(__file__).with_name("templates") / name for name in _BUILT_IN[model_type])
    return ChatTemplate(tokenizer, {"default": "".join(map(_read_source, parts))})


def read_template(path: Path) -> str:
    """Return the source of a user's template. One that no request could use raises ValueError."""
    source = _read_source(path)
    try:
        compile_template(source)
    except (TemplateError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise ValueError(f"{path}{line}: not a valid Jinja template: {error}") from None
    if "messages" not in source:
        raise ValueError(f"{path} is not a chat template: it never reads `messages`")
    return source


def _published_sources(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if found := {name: _read_source(path) for name, path in paths.items() if path.is_file()}:
        return found
    stated = tokenizer.settings.get("chat_template")
    if not stated and (processor_file := folder / "chat_template.json").is_file():
        stated = files.read_json(processor_file).get("chat_template")
    if isinstance(stated, list) and all(isinstance(each, dict) for each in stated):
        stated = {str(each.get("name")): each.get("template") for each in stated}
    sources = stated if isinstance(stated, dict) else {"default": stated or ""}
    if not all(isinstance(each, str) for each in sources.values()):
        raise ValueError(f"{folder}: chat_template should be a string, or a list of names and templates")
    return sources


def _read_source(path: Path) -> str:
    files.check_limit(path.stat().st_size, MAX_SOURCE_CHARACTERS, path, "bytes")
    return files.read_text(path)


def _with_aliases(message: Message) -> Message:
    """Templates disagree on the name of a turn's reasoning."""
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key) is not None), None)
    return (
        message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}
    )


def _replace(text: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, Spliced):
        return "".join(piece if index % 2 else change(piece) for index, piece in enumerate(value.pieces))
    return change(value) if isinstance(value, str) else value


def _with_think_tags(message: Message) -> Message:
    if message.get("role") == "assistant" and type(message.get("content")) is str:
        return {**message, "content": Spliced(_THINK_TAGS.split(message["content"]))}
    return message
