"""How each family of models writes its reasoning and its tool calls, as patterns.

The parser, the grammars and the writer all read these patterns. Their slots:

    $name        the function's name
    $index       the call's number
    $arguments   the arguments, as a JSON object
    $object      a JSON object with both the name and the arguments
    $parameters  the `parameter` pattern, once for each argument
    $key, $value one argument: a string as it is, and any other value as JSON
    $is_string   true or false, for that value
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from terrazzo.engine.tokenizer import Tokenizer

_SLOT = re.compile(r"\$([a-z_]+)")
_PROMPT_TAIL = 16


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A turn is `think[0] reasoning think[1]`, then `answer text`, then `begin call separator call end`.

    Attributes:
        clues: Texts that are all in a chat template of this dialect.
        trigger: What the calls begin with. If it is empty, they can only be the whole answer.
        other_trigger: What the model may write instead, at the start of `begin`.
        separator: None if a turn has at most one call.
        arguments_key: The arguments' key in an `$object`.
        call_id: The pattern of a call's id, where `$random` is nine letters and digits.
    """

    clues: tuple[str, ...]
    trigger: str
    other_trigger: str = ""
    begin: str = ""
    call: str
    separator: str | None = ""
    end: str = ""
    parameter: str = ""
    arguments_key: str = "arguments"
    call_id: str = "call_$random$random"
    think: tuple[str, str] | None = None
    answer: str = ""

    @property
    def triggers(self) -> list[str]:
        return [each for each in (self.trigger, self.other_trigger) if each]

    @property
    def spelled_call(self) -> str:
        return self.call.replace("$object", f'{{"name": "$name", "{self.arguments_key}": $arguments}}')

    @property
    def markup(self) -> str:
        patterns = self.begin, self.call, self.separator or "", self.end, self.parameter, self.answer
        return "\n".join((*patterns, *(self.think or ())))

    def markup_tokens(self, tokenizer: Tokenizer, *, has_tools: bool) -> frozenset[int]:
        """Return the added tokens that a turn's parser has to see."""
        markup = self.markup if has_tools or self.answer else "".join(self.think or ())
        return frozenset(token for token, text in tokenizer.added.items() if text in markup)

    def reasoning_after(self, prompt: Sequence[int], tokenizer: Tokenizer) -> tuple[bool, bool]:
        """Return whether a prompt ends by opening the reasoning, and whether it ends by closing it."""
        if self.think is None:
            return False, False
        tail = tokenizer.decode(prompt[-_PROMPT_TAIL:], tokenizer.special).rstrip()
        return tail.endswith(self.think[0]), tail.endswith(self.think[1])

    def write(self, calls: Sequence[Call]) -> Iterator[tuple[str, bool]]:
        """Yield the pieces of the calls' text, each with whether it is markup."""
        yield self.begin, True
        for index, (name, arguments) in enumerate(calls):
            yield ("\n" if self.separator is None else self.separator) * bool(index), True
            slots = {"name": name, "index": str(index), "arguments": _to_json(arguments)}
            for markup, slot in split_pattern(self.spelled_call):
                yield markup, True
                if slot == "parameters":
                    yield from self._write_parameters(arguments)
                elif slot:
                    yield slots[slot], False
        yield self.end, True

    def _write_parameters(self, arguments: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            slots = {"key": key, "value": value if is_string else _to_json(value)}
            slots |= {"is_string": _to_json(is_string), "": ""}
            for markup, slot in split_pattern(self.parameter):
                yield from ((markup, True), (slots[slot], False))


def split_pattern(pattern: str) -> list[tuple[str, str]]:
    """Return each stretch of a pattern's markup with the slot that follows it, which is "" for the last."""
    parts = _SLOT.split(pattern)
    return list(zip(parts[::2], [*parts[1::2], ""], strict=True))


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _dsml(block: str) -> Dialect:
    return Dialect(
        clues=("｜DSML｜", block),
        trigger=f"<｜DSML｜{block}>",
        begin=f"<｜DSML｜{block}>\n",
        call='<｜DSML｜invoke name="$name">\n$parameters</｜DSML｜invoke>\n',
        parameter='<｜DSML｜parameter name="$key" string="$is_string">$value</｜DSML｜parameter>\n',
        end=f"</｜DSML｜{block}>",
    )


_GLM = Dialect(
    clues=("<arg_key>",),
    trigger="<tool_call>",
    call="<tool_call>$name$parameters</tool_call>",
    parameter="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
)
_DEEPSEEK = Dialect(
    clues=("<｜tool▁calls▁begin｜>",),
    trigger="<｜tool▁calls▁begin｜>",
    begin="<｜tool▁calls▁begin｜>",
    call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
_GRANITE = Dialect(
    clues=("<|tool_call|>",),
    trigger="<|tool_call|>",
    begin="<|tool_call|>[",
    call="$object",
    separator=", ",
    end="]",
)

# The first whose clues are all found is taken. The last needs none.
DIALECTS = {
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v3": replace(
        _DEEPSEEK,
        clues=(*_DEEPSEEK.clues, "```json"),
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "kimi": Dialect(
        clues=("<|tool_calls_section_begin|>",),
        trigger="<|tool_calls_section_begin|>",
        begin="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        call_id="functions.$name:$index",
    ),
    "harmony": Dialect(
        clues=("<|channel|>", "<|message|>"),
        trigger="",
        call="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        separator=None,
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>",
    ),
    "minimax": Dialect(
        clues=("<minimax:tool_call>",),
        trigger="<minimax:tool_call>",
        begin="<minimax:tool_call>\n",
        call='<invoke name="$name">\n$parameters</invoke>\n',
        parameter='<parameter name="$key">$value</parameter>\n',
        end="</minimax:tool_call>",
    ),
    "glm-4.5": replace(
        _GLM,
        clues=("</arg_key>\n<arg_value>",),
        call="<tool_call>$name\n$parameters</tool_call>",
        parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
        separator="\n",
    ),
    "glm": _GLM,
    "qwen-xml": Dialect(
        clues=("<tool_call>", "<parameter="),
        trigger="<tool_call>",
        call="<tool_call>\n<function=$name>\n$parameters</function>\n</tool_call>",
        parameter="<parameter=$key>\n$value\n</parameter>\n",
        separator="\n",
    ),
    "mistral": Dialect(
        clues=("[TOOL_CALLS]", "[ARGS]"),
        trigger="[TOOL_CALLS]",
        call="[TOOL_CALLS]$name[ARGS]$arguments",
        call_id="$random",
    ),
    "mistral-v3": replace(
        _GRANITE, clues=("[TOOL_CALLS]",), trigger="[TOOL_CALLS]", begin="[TOOL_CALLS][", call_id="$random"
    ),
    "granite": replace(_GRANITE, other_trigger="<tool_call>"),  # as Granite 3.1 does
    "llama": Dialect(
        clues=("ipython",), trigger="", call="$object", separator=None, arguments_key="parameters"
    ),
    "hermes": Dialect(
        clues=(), trigger="<tool_call>", call="<tool_call>\n$object\n</tool_call>", separator="\n"
    ),
}
_THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


def find_dialect(template: str, name: str | None = None) -> Dialect:
    """Return the dialect of this name, or else the one that a chat template's source writes."""
    fitting = (each for each in DIALECTS.values() if all(clue in template for clue in each.clues))
    dialect = DIALECTS[name] if name else next(fitting)
    think = next((tags for tags in _THINK_TAGS if any(tag in template for tag in tags)), None)
    return replace(dialect, think=dialect.think or think)
