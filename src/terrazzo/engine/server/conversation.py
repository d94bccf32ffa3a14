"""OpenAI's messages and tools, in the shape that a chat template takes.

Some templates show no tools, or no earlier calls. Those are then written into the messages' text, so that no
part of a request is dropped.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby

from terrazzo.engine.chat_template import ChatTemplate, Spliced
from terrazzo.engine.server.choices import Json
from terrazzo.engine.server.dialects import Call, Dialect
from terrazzo.engine.server.protocol import CalledFunction, Function, Message, Tool, ToolCall
from terrazzo.engine.server.schemas import parse_json

_PROBE_TOOL = Tool(type="function", function=Function(name="probed_tool"))
_PROBE_CALL = ToolCall(id="123456789", function=CalledFunction(name="f", arguments='{"probed_key": 1}'))
_PROBE = (
    Message(role="user", content="a"),
    Message(role="assistant", tool_calls=[_PROBE_CALL]),
    Message(role="tool", content="b", tool_call_id=_PROBE_CALL.id),
)


class Conversations:
    """Finds out, by rendering a small conversation, what a template shows."""

    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._dialect = dialect

        def shows(text: str, messages: Sequence[Message], parses_arguments: bool = True) -> bool:
            with suppress(ValueError):
                given = [_as_dict(each, parses_arguments) for each in messages]
                return text in template.render(given, [_tool_dict(_PROBE_TOOL)])
            return False

        self._shows_tools = shows("probed_tool", _PROBE[:1])
        # DeepSeek-V3's template takes a call's arguments only as text; most take only an object.
        self._parses_arguments = shows("probed_key", _PROBE)
        self._shows_calls = self._parses_arguments or shows("probed_key", _PROBE, parses_arguments=False)

    def shape(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        """Return the `messages` and `tools` to render."""
        parses_arguments = self._parses_arguments or not self._shows_calls
        shaped = [_as_dict(each, parses_arguments) for each in _results_in_call_order(messages)]
        if not self._shows_calls:
            shaped = self._with_calls_as_text(shaped)
        if self._shows_tools or not tools:
            return shaped, [_tool_dict(each) for each in tools]
        system = shaped.pop(0)["content"] + "\n\n" if shaped[0]["role"] == "system" else ""
        listed = "\n".join(json.dumps(_tool_dict(each)["function"], ensure_ascii=False) for each in tools)
        intro = f"{system}You can call these tools:\n{listed}\n\nTo call one, answer in this form:\n"
        example = self._dialect.write([Call("tool_name", {"parameter_name": "value"})])
        return [{"role": "system", "content": _spliced(intro, example)}, *shaped], []

    def _with_calls_as_text(self, messages: Sequence[Json]) -> list[Json]:
        shaped = []
        for role, run in groupby(messages, lambda message: message["role"]):
            if role == "tool":
                results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
                shaped.append({"role": "user", "content": "\n".join(results)})
                continue
            for message in run:
                if calls := [Call(**each["function"]) for each in message.pop("tool_calls", ())]:
                    message["content"] = _spliced(message["content"], self._dialect.write(calls))
                shaped.append(message)
        return shaped


def _spliced(start: str, pieces: Iterable[tuple[str, bool]]) -> Spliced:
    pairs = ((text, "") if is_markup else ("", text) for text, is_markup in pieces)
    return Spliced([start, *(text for pair in pairs for text in pair)])


def _results_in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates drop the ids, so only their order ties results to calls."""
    ordered = list[Message]()
    for role, run in groupby(messages, lambda message: message.role):
        calls = ordered[-1].tool_calls if ordered and role == "tool" else []
        places = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.tool_call_id or "", len(places)))
    return ordered


def _as_dict(message: Message, parses_arguments: bool) -> Json:
    shaped = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    shaped |= {"role": message.role.replace("developer", "system"), "content": message.content or ""}
    for call in message.tool_calls:
        text = call.function.arguments.strip() or "{}"
        arguments = parse_json(text, f"the text of the arguments to {call.function.name}")
        if not isinstance(arguments, dict):
            raise ValueError(f"the arguments to {call.function.name} should be a JSON object")
        function = {"name": call.function.name, "arguments": arguments if parses_arguments else text}
        shaped.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return shaped


def _tool_dict(tool: Tool) -> Json:
    return tool.model_dump(exclude={"function": {"strict"}})
