"""/v1/chat/completions: messages through the chat template, and the turn back as a message."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from terrazzo.engine.chat_template import ChatTemplate
from terrazzo.engine.server.choices import (
    MAX_LOGPROBS,
    Json,
    Plan,
    check_fit,
    finite,
    sequences_of,
    token_text,
)
from terrazzo.engine.server.conversation import Conversations
from terrazzo.engine.server.dialects import Call, Dialect, find_dialect, split_pattern
from terrazzo.engine.server.errors import ApiError
from terrazzo.engine.server.parser import make_parser
from terrazzo.engine.server.protocol import ChatBody, NamedTool
from terrazzo.engine.server.schemas import Schema
from terrazzo.engine.server.turn_grammar import TurnGrammar
from terrazzo.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from terrazzo.engine.engine import Engine
    from terrazzo.engine.request import Update

_TEXT_FIELDS = ("reasoning_content", "content")


class Chat:
    """Plans chat requests for one model. `dialect` names a row of `DIALECTS`, if not the template's own."""

    def __init__(self, engine: "Engine", template: ChatTemplate, dialect: str | None = None) -> None:
        self._engine, self._template, self._tokenizer = engine, template, template.tokenizer
        self._source = "".join(template.sources.values())
        self._dialect = find_dialect(self._source, dialect)
        self._conversations = Conversations(template, self._dialect)
        self._markup_tokens = {
            has_tools: self._dialect.markup_tokens(self._tokenizer, has_tools=has_tools)
            for has_tools in (False, True)
        }

    def plan(self, body: ChatBody) -> Plan:
        offered = [] if body.tool_choice == "none" else body.tools
        messages, listed = self._conversations.shape(body.messages, offered)
        max_context = self._engine.max_context
        prompt = self._template.encode(messages, listed, self._variables(body), max_context)
        limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        check_fit(prompt, 1 if limit is None else limit, max_context, "messages")
        if limit is None:
            limit = max_context - len(prompt)
            if body.logprobs:
                limit = min(limit, MAX_LOGPROBS // (body.n * (1 + body.top_logprobs)))

        tools = {each.function.name: each.function.parameters for each in offered}
        is_thinking, has_thought = self._dialect.reasoning_after(prompt, self._tokenizer)
        params = body.sampling(
            max_new_tokens=limit,
            logprobs=body.logprobs,
            top_logprobs=body.top_logprobs,
            grammar=self._grammar(body, tools, is_thinking, may_think=not has_thought),
            keep_tokens=self._markup_tokens[bool(tools)],
            continues_prompt=False,
        )
        choices = [
            _ChatChoice(self._tokenizer, self._dialect, body, tools, is_thinking) for _ in range(body.n)
        ]
        sequences = sequences_of([prompt], params, body.n)
        return Plan(body, sequences, choices, "chatcmpl", "chat.completion", "chat.completion.chunk")

    def _variables(self, body: ChatBody) -> Json:
        variables: Json = {}
        if body.reasoning_effort is not None:
            thinks = body.reasoning_effort != "none"
            if "reasoning_effort" in self._source:
                variables = {"reasoning_effort": body.reasoning_effort}
            elif "enable_thinking" in self._source or "thinking is " in self._source:
                variables = {"enable_thinking": thinks, "thinking": thinks}
            elif thinks or self._dialect.think:
                raise ApiError(400, "this model's chat template has no reasoning_effort", "reasoning_effort")
        return variables | body.chat_template_kwargs

    def _grammar(
        self, body: ChatBody, tools: Mapping[str, Schema], is_thinking: bool, may_think: bool
    ) -> str | None:
        schema, choice = body.response_format.required_schema, body.tool_choice
        is_strict = bool(tools) and any(each.function.strict for each in body.tools)
        if schema is None and not is_strict and choice in ("auto", "none"):
            return None
        is_special = self._engine.grammars.is_special
        special = {
            self._tokenizer.added[each]: each
            for each in sorted(self._markup_tokens[True])
            if is_special(each)
        }
        grammar, options = TurnGrammar(self._dialect, special), []
        if isinstance(choice, NamedTool):
            options = [grammar.calls({choice.function.name: tools[choice.function.name]}, is_parallel=False)]
        elif tools:
            allows_text = choice == "auto" and schema is None
            options = [grammar.calls(tools, body.parallel_tool_calls, allows_text=allows_text)]
        if schema is not None and choice in ("auto", "none"):
            options.append(grammar.json_answer(schema))
        return grammar.finish(options, is_thinking, may_think)


class _ChatChoice:
    def __init__(
        self,
        tokenizer: Tokenizer,
        dialect: Dialect,
        body: ChatBody,
        tools: Mapping[str, Schema],
        is_thinking: bool,
    ) -> None:
        self._tokenizer, self._dialect, self._body = tokenizer, dialect, body
        self._parser = make_parser(dialect, tools, is_thinking)
        self._is_first, self._calls = True, 0

    def add(self, update: "Update") -> Json | None:
        delta: Json = {"role": "assistant", "content": ""} if self._is_first else {}
        self._is_first = False
        for field, value in self._parser.add(update.text, is_last=update.finish_reason is not None):
            if isinstance(value, str):
                delta[field] = delta.get(field, "") + value
            elif self._body.parallel_tool_calls or not self._calls:
                delta.setdefault(field, []).append(self._tool_call(value))
        logprobs = {"content": self._logprobs(update)} if self._body.logprobs else None
        if not (delta or logprobs or update.finish_reason):
            return None
        reason = "tool_calls" if self._calls and update.finish_reason == "stop" else update.finish_reason
        return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def join(self, parts: Sequence[Json]) -> Json:
        deltas = [part["delta"] for part in parts]
        reasoning, content = ("".join(delta.get(field, "") for delta in deltas) for field in _TEXT_FIELDS)
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": [each for part in parts for each in part["logprobs"]["content"]]}
        return {"message": message, "logprobs": logprobs, "finish_reason": parts[-1]["finish_reason"]}

    def _tool_call(self, call: Call) -> Json:
        index, self._calls = self._calls, self._calls + 1
        earlier = sum(len(message.tool_calls) for message in self._body.messages)
        slots = {"name": call.name, "index": str(earlier + index), "": ""}
        call_id = "".join(
            markup + (secrets.token_hex(5)[:9] if slot == "random" else slots[slot])
            for markup, slot in split_pattern(self._dialect.call_id)
        )
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"index": index, "id": call_id, "type": "function", "function": function}

    def _logprobs(self, update: "Update") -> list[Json]:
        if update.token_id is None or update.logprob is None:
            return []
        top = [self._logprob(*each) for each in (update.top_logprobs or {}).items()]
        return [{**self._logprob(update.token_id, update.logprob), "top_logprobs": top}]

    def _logprob(self, token: int, logprob: float) -> Json:
        content = self._tokenizer.token_bytes(token)
        return {"token": token_text(content), "logprob": finite(logprob), "bytes": list(content)}
