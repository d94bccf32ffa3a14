"""/v1/completions: prompts as they are, with the log-probabilities that evaluation harnesses read."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from terrazzo.engine.server.choices import Json, Plan, check_fit, finite, sequences_of, token_text
from terrazzo.engine.server.protocol import CompletionBody
from terrazzo.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from terrazzo.engine.request import Update

_DEFAULT_MAX_TOKENS = 16
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def plan_completion(body: CompletionBody, tokenizer: Tokenizer, max_context: int) -> Plan:
    prompts = []
    for given in body.prompt:
        if isinstance(given, str):
            tokenizer.refuse_far_past(given, max_context)
        prompts.append(tokenizer.encode(given) if isinstance(given, str) else given)
        check_fit(prompts[-1], 1 if body.max_tokens is None else body.max_tokens, max_context, "prompt")
    params = body.sampling(
        max_new_tokens=_DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
        logprobs=body.logprobs is not None,
        top_logprobs=body.logprobs or 0,
        prompt_logprobs=body.echo and body.logprobs is not None,
        json_schema=body.response_format.required_schema,
    )
    choices = [_TextChoice(tokenizer, body, given) for given in body.prompt for _ in range(body.n)]
    return Plan(body, sequences_of(prompts, params, body.n), choices, "cmpl", *["text_completion"] * 2)


class _TextChoice:
    def __init__(self, tokenizer: Tokenizer, body: CompletionBody, prompt: str | list[int]) -> None:
        self._tokenizer, self._body, self._prompt = tokenizer, body, prompt
        self._is_first, self._offset = True, 0
        # The engine holds text back, so offsets come from a detokeniser of their own.
        self._detokenizer = tokenizer.detokenizer()

    def add(self, update: "Update") -> Json | None:
        text, rows = update.text, list[tuple[object, ...]]()
        if self._is_first and (self._body.echo or self._body.logprobs is not None):
            self._is_first = False
            prompt_text, rows = self._read_prompt(update)
            text = prompt_text * self._body.echo + text
        if update.token_id is not None and update.logprob is not None:
            rows.append(self._row(update.token_id, update.logprob, update.top_logprobs))
        if not (text or rows or update.finish_reason):
            return None
        columns = {name: [row[index] for row in rows] for index, name in enumerate(_COLUMNS)}
        logprobs = None if self._body.logprobs is None else columns
        return {"text": text, "logprobs": logprobs, "finish_reason": update.finish_reason}

    def join(self, parts: Sequence[Json]) -> Json:
        whole = {**parts[-1], "text": "".join(part["text"] for part in parts)}
        if self._body.logprobs is not None:
            whole["logprobs"] = {
                name: [each for part in parts for each in part["logprobs"][name]] for name in _COLUMNS
            }
        return whole

    def _read_prompt(self, update: "Update") -> tuple[str, list[tuple[object, ...]]]:
        tokenizer, tokens, prompt = self._tokenizer, list(update.request.prompt_token_ids), self._prompt
        text = prompt if isinstance(prompt, str) else tokenizer.decode(tokens, tokenizer.special)
        shown = {token for token in tokenizer.special.intersection(tokens) if tokenizer.added[token] in text}
        self._detokenizer, rows = tokenizer.detokenizer(keep=shown), []
        if update.prompt_logprobs is not None:
            tops = update.prompt_top_logprobs or [None] * len(tokens)
            rows = [self._row(*each) for each in zip(tokens, update.prompt_logprobs, tops, strict=True)]
        self._detokenizer, self._offset = tokenizer.detokenizer(tokens), len(text)
        return text, rows

    def _row(self, token: int, logprob: float | None, top: Mapping[int, float] | None) -> tuple[object, ...]:
        offset, name = self._offset, self._name(token)
        self._offset += len(self._detokenizer.add([token]))
        if logprob is None:
            return name, None, None, offset
        best: dict[str, float] = {}
        for each, value in (*(top or {}).items(), (token, logprob)):
            best.setdefault(self._name(each), finite(value))
        return name, finite(logprob), best, offset

    def _name(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))
