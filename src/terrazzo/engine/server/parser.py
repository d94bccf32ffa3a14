"""Splits a model's turn, as it streams, into reasoning, content and tool calls.

The result never depends on where the stream was cut. A call is given whole, once it is complete. Text that
begins like a call but is malformed, is cut short or names an unknown tool stays in the content.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from json import JSONDecoder, dumps
from typing import Any

from terrazzo.engine.server.dialects import Call, Dialect, split_pattern
from terrazzo.engine.server.schemas import Schema, allows_as_json, alternatives, parameter_schema, parse_json

# ("reasoning_content", text), ("content", text) or ("tool_calls", call)
Event = tuple[str, str | Call]
_State = Callable[[bool], Iterator[Event]]

_SLOTS = {"name": r"[\w.-]+", "index": r"\d+", "key": r"[^\n]*?", "is_string": "true|false", "value": ".*?"}
# Qwen's template shows earlier calls with Python's constants, and the model imitates it.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class TurnParser:
    """Each state takes what it can from the buffer, and may hand the rest to another.

    Args:
        tools: Each tool's schema, by name.
        is_thinking: Whether the prompt has already opened the reasoning.
    """

    def __init__(self, dialect: Dialect, tools: Mapping[str, Schema], is_thinking: bool = False) -> None:
        self._dialect, self._tools = dialect, tools
        self._buffer, self._new = "", ""
        self._is_fresh = True  # Whether the present section has yet to show any text.
        self._has_reasoned = self._has_called = False
        self._state: _State = self._reasoning if is_thinking else self._start

    def add(self, text: str, is_last: bool = False) -> list[Event]:
        self._buffer, self._new = self._buffer + text, text
        events, state = list[Event](), None
        while state != self._state:
            state = self._state
            events += [event for event in state(is_last) if event[1]]
        return events

    def _enter(self, state: _State, rest: str) -> None:
        self._state, self._buffer, self._new = state, rest, rest

    def _start(self, is_last: bool) -> Iterator[Event]:
        opener, text = (self._dialect.think or ("",))[0], self._buffer.lstrip()
        if opener and text.startswith(opener):
            self._enter(self._reasoning, text.removeprefix(opener))
        elif is_last or not opener or not opener.startswith(text):
            self._enter(self._content, self._buffer)
        yield from ()

    def _reasoning(self, is_last: bool) -> Iterator[Event]:
        assert self._dialect.think
        closer = self._dialect.think[1]
        text, is_found = self._take_until([closer], is_last, strips_start=True)
        yield "reasoning_content", text
        if is_found:
            self._is_fresh = self._has_reasoned = True
            self._enter(self._content, self._buffer.lstrip().removeprefix(closer))

    def _content(self, is_last: bool) -> Iterator[Event]:
        triggers = self._dialect.triggers if self._tools else []
        if self._tools and not triggers and self._is_fresh and self._buffer.lstrip()[:1] in ("", "{"):
            if is_last:
                self._enter(self._calls, self._buffer)
            return
        text, is_found = self._take_until(triggers, is_last, strips_start=self._has_reasoned)
        yield "content", text
        if is_found:
            self._enter(self._calls, self._buffer)

    def _calls(self, is_last: bool) -> Iterator[Event]:
        dialect = self._dialect
        if not is_last and not {"}", ">"} & set(self._new):  # Every call ends with one of them.
            return
        while self._buffer.strip():
            scanner = _Scanner(self._buffer, dialect, self._tools)
            try:
                if not (self._has_called and scanner.skips(dialect.separator or "", before=dialect.call)):
                    scanner.skips(dialect.end)
                    is_other = dialect.other_trigger and scanner.skips(dialect.other_trigger)
                    scanner.expect(dialect.begin.removeprefix(dialect.trigger if is_other else ""))
                yield "tool_calls", scanner.call()
            except (ValueError, RecursionError):
                break
            self._buffer, self._has_called = self._buffer[scanner.at :], True
        if is_last:
            scanner = _Scanner(self._buffer, dialect, self._tools)
            if self._has_called:
                scanner.skips(dialect.end)
            rest, self._buffer = self._buffer[scanner.at :], ""
            yield "content", rest.strip() if self._has_called else rest

    def _take_until(self, markers: list[str], is_last: bool, strips_start: bool) -> tuple[str, bool]:
        """Take the text that is certain to precede the first of `markers`, and the white space before it."""
        text = self._buffer.lstrip() if strips_start and self._is_fresh else self._buffer
        found, end = [text.index(each) for each in markers if each in text], len(text)
        if markers and (found or not is_last):
            end = len(text[: min(found or [_partial_start(text, each) for each in markers])].rstrip())
        self._buffer, self._is_fresh = text[end:], self._is_fresh and not end
        return text[:end], bool(found)


class HarmonyParser:
    """gpt-oss writes a series of messages, each with a header that names its channel and its recipient."""

    _OPENER, _CLOSER = "<|message|>", "<|end|>"

    def __init__(self, dialect: Dialect, tools: Mapping[str, Schema], is_thinking: bool = False) -> None:
        self._tools, self._buffer = tools, ""
        self._header: str | None = None

    def add(self, text: str, is_last: bool = False) -> list[Event]:
        self._buffer += text
        events = list[Event]()
        while True:
            if self._header is None:
                if self._OPENER not in self._buffer:
                    if is_last and "<|" not in self._buffer:  # The model wrote no header.
                        events.append(("content", self._buffer))
                    break
                self._header, self._buffer = self._buffer.split(self._OPENER, 1)
            body, closer, rest = self._buffer.partition(self._CLOSER)
            recipient = re.search(r"to=(?:functions\.)?([\w.-]+)", self._header)
            if not closer and not is_last:
                end = 0 if recipient else _partial_start(body, self._CLOSER)
                body, rest = body[:end], body[end:]
            if recipient:
                events.append(self._call(recipient[1], body))
            else:
                events.append(("reasoning_content" if "analysis" in self._header else "content", body))
            self._buffer = rest
            if not closer:
                break
            self._header = None
        return [event for event in events if event[1]]

    def _call(self, name: str, body: str) -> Event:
        with suppress(ValueError):
            return "tool_calls", _checked_call(name, parse_json(body, "a call"), self._tools)
        return "content", body


def make_parser(
    dialect: Dialect, tools: Mapping[str, Schema], is_thinking: bool
) -> TurnParser | HarmonyParser:
    return (HarmonyParser if dialect.answer else TurnParser)(dialect, tools, is_thinking)


class _Scanner:
    """Reads a dialect's patterns from a text, with any white space. A mismatch raises ValueError."""

    def __init__(self, text: str, dialect: Dialect, tools: Mapping[str, Schema]) -> None:
        self._text, self._dialect, self._tools, self.at = text, dialect, tools, 0

    def skips(self, markup: str, before: str = "") -> bool:
        """Pass over `markup` if it is next, and is followed by the start of the pattern `before`."""
        found = _regex(markup).match(self._text, self.at)
        start = split_pattern(before.replace("$object", "{"))[0][0]
        if not found or not _regex(start).match(self._text, found.end()):
            return False
        self.at = found.end()
        return True

    def expect(self, pattern: str) -> dict[str, str]:
        found = _regex(pattern).match(self._text, self.at)
        if not found:
            raise ValueError(pattern)
        self.at = found.end()
        return found.groupdict()

    def call(self) -> Call:
        head, slot, tail = re.split(r"\$(object|arguments|parameters)", self._dialect.call)
        name = self.expect(head).get("name", "")
        arguments = self._parameters(name) if slot == "parameters" else self._json()
        if slot == "object" and isinstance(arguments, dict):
            name, arguments = (
                arguments.get("name", ""),
                arguments.get("arguments", arguments.get("parameters", {})),
            )
        self.expect(tail)
        return _checked_call(name, arguments, self._tools)

    def _json(self) -> Any:
        start = len(self._text) - len(self._text[self.at :].lstrip())
        self.at = JSONDecoder().raw_decode(self._text, start)[1]
        return parse_json(self._text[start : self.at], "a call")

    def _parameters(self, name: str) -> dict[str, Any]:
        schema, arguments = self._tools.get(name, {}), {}
        while self.skips("", before=self._dialect.parameter):
            found = self.expect(self._dialect.parameter)
            arguments[found["key"]] = _typed_value(found, schema)
        return arguments


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    """White space may differ anywhere in the markup, but next to a value, where it is the value's own."""
    source, previous = "", ""
    for markup, slot in split_pattern(pattern):
        words = [re.escape(word) for word in re.findall(r"<[^<>]*>|[\[\]]$|\S+?(?=<|\s|\[$|$)", markup)]
        before = "\n?" * markup.startswith("\n") if previous == "value" else r"\s*" * bool(words)
        after = "\n?" * markup.endswith("\n") if slot == "value" else r"\s*" * (slot == "name")
        source += before + r"\s*".join(words) + after + (f"(?P<{slot}>{_SLOTS[slot]})" if slot else "")
        previous = slot
    return re.compile(source, re.DOTALL)


def _typed_value(found: Mapping[str, str], parameters: Schema) -> Any:
    text = found["value"]
    if "is_string" in found:
        return text if found["is_string"] == "true" else parse_json(text, "a value")
    with suppress(ValueError):
        value = parse_json(_PYTHON_CONSTANTS.get(text, text), "a value")
        options = alternatives(parameter_schema(parameters, found["key"]), parameters)
        if any(allows_as_json(each, value) for each in options):
            return value
    return text


def _checked_call(name: Any, arguments: Any, tools: Mapping[str, Schema]) -> Call:
    if not isinstance(name, str) or name not in tools or not isinstance(arguments, dict):
        raise ValueError("not a call of one of the tools")
    dumps(arguments, allow_nan=False)  # A number may have overflowed.
    return Call(name, arguments)


def _partial_start(text: str, marker: str) -> int:
    """Return where the text ends with the beginning of `marker`, or else the text's length."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text) + 1)
    return next(start for start in starts if marker.startswith(text[start:]))
