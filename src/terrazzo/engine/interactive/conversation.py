"""A conversation of many turns. The engine's prefix cache spares it the earlier ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import warn_once
from terrazzo.engine.chat_template import load_chat_template
from terrazzo.engine.engine import Engine
from terrazzo.engine.interactive.answer import Generation, check_prompt, load_with_tokenizer, stream_answer
from terrazzo.engine.interactive.settings import read_sampling
from terrazzo.engine.prompts import ContextOverflow
from terrazzo.engine.server.dialects import find_dialect
from terrazzo.engine.server.parser import make_parser


class Conversation:
    """A model, and the messages so far. `sampling` overrides the model's settings where it is not None."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        load: Callable[[Checkpoint], Engine],
        *,
        system: str | None,
        dtype: str,
        **sampling: Any,
    ) -> None:
        params, foreign = read_sampling(checkpoint.folder, sampling)
        for each in foreign:
            warn_once(each)
        self.engine, tokenizer = load_with_tokenizer(checkpoint, load)
        if (template := load_chat_template(checkpoint.folder, tokenizer)) is None:
            raise ValueError(
                f"{checkpoint.folder} has no chat template; `terrazzo generate` continues a text"
            )
        self._template, self._dtype = template, dtype
        self._dialect = find_dialect("".join(template.sources.values()))
        self._params = replace(params, keep_tokens=self._dialect.markup_tokens(tokenizer, has_tools=False))
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.messages = list(self._opening)

    def clear(self) -> None:
        """Forget all but the system prompt."""
        self.messages = list(self._opening)

    def reply(self, text: str, on_text: Callable[[str, bool], None]) -> Generation:
        """Add a message and its answer. If Ctrl-C stops that, what has been passed on so far is kept.

        `on_text` gets each piece of text, and whether it is reasoning, which later turns do not see.

        Raises:
            ContextOverflow: If the context has no room for the message, which is then left out.
        """
        text.encode()  # UnicodeError, for bytes that stdin could not decode
        engine, asked = self.engine, [*self.messages, {"role": "user", "content": text}]
        tokens = self._template.encode(asked)
        if len(tokens) >= engine.max_context:
            raise ContextOverflow(
                f"with this message the conversation would have {len(tokens):,} tokens, "
                f"and the context holds {engine.max_context:,} with the answer"
            )
        check_prompt(tokens, engine.vocab_size, engine.max_context, engine.checkpoint)
        params, answer = self._params, {"role": "assistant", "content": ""}
        if params.seed is not None:  # or each turn would draw the same numbers
            params = replace(params, seed=params.seed + (len(asked) << 32))

        is_thinking, _ = self._dialect.reasoning_after(tokens, self._template.tokenizer)
        parser = make_parser(self._dialect, {}, is_thinking)

        def keep(piece: str, is_last: bool = False) -> None:
            for kind, part in parser.add(piece, is_last):
                answer["content"] += str(part) if kind == "content" else ""
                on_text(str(part), kind != "content")

        self.messages = [*asked, answer]
        result = stream_answer(engine, tokens, params, keep, continues_prompt=False, dtype=self._dtype)
        keep("", is_last=True)
        return result
