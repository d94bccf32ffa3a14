"""The Lark grammar of a constrained turn: free reasoning, then JSON or tool calls in the model's dialect."""

import json
import re
from collections.abc import Mapping
from typing import Any

from terrazzo.checkpoints.files import check_limit
from terrazzo.engine.grammar import MAX_GRAMMAR_CHARACTERS, json_rule
from terrazzo.engine.server.dialects import Dialect, split_pattern
from terrazzo.engine.server.schemas import ANNOTATIONS, DEFINITIONS, Schema, alternatives, is_bare_string

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *ANNOTATIONS}
_TERMINALS = r"""
ANY: /(?s:.*)/
SPACE: /[ \n]{1,4}/
INDEX: /[0-9]{1,4}/
NOT_AN_OBJECT: /\s*[^\s{](?s:.*)/
"""


class TurnGrammar:
    """Collects rules. Each method returns a Lark expression, and `finish` the whole grammar.

    Args:
        special: The ids of the tokens in the dialect's markup that no text matches, by their text.
    """

    def __init__(self, dialect: Dialect, special: Mapping[str, int]) -> None:
        self._dialect, self._special = dialect, special
        self._tokens = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._rules, self._size = list[str](), 0

    def finish(self, options: list[str], is_thinking: bool, may_think: bool) -> str:
        reasoning = ""
        if self._dialect.think and (is_thinking or may_think):
            opener, closer = self._dialect.think
            rest = self._until(closer) + ("" if self._dialect.answer else " SPACE?")
            reasoning = rest if is_thinking else f"({self._markup(opener)} {rest})?"
        return "\n".join([f"start: {reasoning} ({' | '.join(options)})", *self._rules, _TERMINALS])

    def json_answer(self, schema: Schema) -> str:
        return f"{self._markup(self._dialect.answer)} {self._json(schema)}"

    def calls(self, tools: Mapping[str, Schema], is_parallel: bool, *, allows_text: bool = False) -> str:
        """One call or more. With `allows_text`, text may come before them, or instead."""
        dialect = self._dialect
        head = split_pattern(dialect.spelled_call)[0][0]
        rest = dialect.spelled_call.removeprefix(head)
        call = self._rule(" | ".join(self._call(rest, name, schema) for name, schema in tools.items()))
        more = f"({self._markup((dialect.separator or '') + head)} {call})*"
        calls = f"{call} {more * (is_parallel and dialect.separator is not None)} {self._markup(dialect.end)}"
        opening = dialect.begin + head
        if not allows_text:
            return f"{self._markup(opening)} {calls}"
        if dialect.trigger:
            opening = opening.removeprefix(dialect.trigger)
            return f"ANY | ({' | '.join(map(self._until, dialect.triggers))}) {self._markup(opening)} {calls}"
        text = f"{self._markup(dialect.answer)} ANY" if dialect.answer else "NOT_AN_OBJECT"
        return f"{text} | {self._markup(opening)} {calls}"

    def _call(self, pattern: str, name: str, schema: Schema) -> str:
        parts = []
        for markup, slot in split_pattern(pattern.replace("$name", name)):
            parts.append(self._markup(markup))
            if slot == "index":
                parts.append("INDEX")
            elif slot == "arguments":
                parts.append(self._json(_closed(schema)))
            elif slot == "parameters":
                parts.append(self._parameters(name, schema))
        return " ".join(parts)

    def _parameters(self, name: str, schema: Schema) -> str:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if others := sorted(schema.keys() - _OBJECT_KEYWORDS):
            raise ValueError(
                f"the parameters of {name} have {others[0]!r:.80}, which cannot be enforced here"
            )
        is_valid = isinstance(properties, dict) and isinstance(required, list)
        if not is_valid or not all(isinstance(key, str) and key in properties for key in required):
            raise ValueError(f"the parameters of {name} should have properties, and require only those")
        return " ".join(
            f"({self._parameter(key, each, schema)}){'?' * (key not in required)}"
            for key, each in properties.items()
        )

    def _parameter(self, key: str, schema: Any, root: Schema) -> str:
        head, tail = self._dialect.parameter.split("$value")
        closer = tail.rstrip()
        options = []
        for each in alternatives(schema, root):
            is_string = is_bare_string(each)
            if not is_string:
                definitions = {section: root[section] for section in DEFINITIONS if section in root}
                value = f"{self._json({**definitions, **each})} {self._markup(closer)}"
            elif "enum" in each:
                value = f"({' | '.join(map(_quoted, each['enum']))}) {self._markup(closer)}"
            else:
                value = self._until(closer.lstrip())
            opener = head.replace("$is_string", json.dumps(is_string)).replace("$key", key)
            options.append(f"{self._markup(opener)} {value}")
        return f"{self._rule(' | '.join(options))} {self._markup(tail.removeprefix(closer))}"

    def _json(self, schema: Schema) -> str:
        return self._rule(json_rule(schema))

    def _markup(self, text: str) -> str:
        # The lexer never backtracks, so no literal may be the start of another: each is one character.
        parts = self._tokens.split(text)
        return " ".join(
            f"<[{self._special[part]}]>" if index % 2 else " ".join(map(_quoted, part))
            for index, part in enumerate(parts)
        )

    def _until(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        start, *rest = self._tokens.split(marker, maxsplit=1)
        if not rest:
            return self._rule(f"ANY {_quoted(marker)}", "rule_{}[lazy]")
        text = self._rule(f"(ANY {_quoted(start)}) & ~(ANY {_quoted(marker)} ANY)", "TEXT_{}")
        return f"{text} {self._markup(''.join(rest))}"

    def _rule(self, body: str, head: str = "rule_{}") -> str:
        self._size += len(body)
        check_limit(self._size, MAX_GRAMMAR_CHARACTERS, "the schemas' grammar", "characters")
        head = head.format(len(self._rules))
        self._rules.append(f"{head}: {body}")
        return head.removesuffix("[lazy]")


def _closed(schema: Schema) -> Schema:
    """A function takes only the parameters that it lists, unless its schema says otherwise."""
    is_listed = "properties" in schema and schema.keys() <= _OBJECT_KEYWORDS
    return {**({"additionalProperties": False} if is_listed else {}), **schema, "type": "object"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
