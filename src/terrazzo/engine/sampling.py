"""How a request's tokens are chosen, and when it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from terrazzo.ops.checks import finite_number, flag, whole_number

MAX_TOP_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 16, 1024
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True)
class SamplingParams:
    """A request's options, checked. Penalties apply first, then the temperature, top-k, top-p and min-p.

    Attributes:
        max_new_tokens: The most tokens to generate. With 0 the prompt is only scored.
        temperature: The divisor of the logits. With 0 the best token is taken.
        top_k: Keep this many of the best tokens, and any that tie with the last; 0 keeps all.
        top_p: Keep the fewest best tokens that have this much of the probability.
        min_p: Keep the tokens that are at least this share as likely as the best.
        repetition_penalty: For tokens in the prompt or the output, divides positive logits and multiplies
            negative ones.
        presence_penalty: Subtracted from the logit of each token in the output.
        frequency_penalty: The same, once for each time that the token is there.
        logit_bias: What to add to the logits of some tokens.
        seed: Makes sampling repeatable, whatever else the engine is running.
        stop: Strings that end the text, and are left out of it.
        ignore_eos: Whether to go on past the model's end-of-sequence tokens.
        logprobs: Whether to report each new token's log-probability, as the model gives it: before
            penalties, temperature and filters.
        top_logprobs: For how many of the likeliest tokens at each place to report that too.
        prompt_logprobs: Whether to report the same for the prompt's tokens.
        json_schema: A JSON schema that the text has to satisfy.
        grammar: A grammar, in llguidance's Lark syntax, that the text has to satisfy.
        keep_tokens: Special tokens that stay in the text, which leaves out the others.
        continues_prompt: Whether the text goes on from the prompt's. A new message drops its leading space.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None
    keep_tokens: frozenset[int] = frozenset()
    continues_prompt: bool = True

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "top_k"):
            whole_number(getattr(self, name), name, 0, _MAX_INT32)
        whole_number(self.top_logprobs, "top_logprobs", 0, MAX_TOP_LOGPROBS)
        if self.seed is not None:
            whole_number(self.seed, "seed", -(2**63), 2**64 - 1)
        for name, (least, most) in _RANGES.items():
            _check_range(getattr(self, name), name, least, most)
        for each in fields(self):
            if each.type is bool:
                flag(getattr(self, each.name), each.name)
        if not isinstance(self.logit_bias, Mapping):
            raise TypeError(f"logit_bias is {self.logit_bias!r:.80}; it should map token ids to numbers")
        for token, bias in self.logit_bias.items():
            _check_range(
                bias, f"logit_bias[{whole_number(token, 'a key of logit_bias', 0, _MAX_INT32)}]", -100, 100
            )
        object.__setattr__(self, "stop", _checked_stops(self.stop))
        if not isinstance(self.json_schema, Mapping | None) or not isinstance(self.grammar, str | None):
            raise TypeError("json_schema should be a dict or None, and grammar a string or None")
        if self.json_schema is not None and self.grammar is not None:
            raise ValueError("json_schema and grammar are both given; a request takes one of them")

    @property
    def is_constrained(self) -> bool:
        """Whether there is a schema or a grammar."""
        return self.json_schema is not None or self.grammar is not None


_RANGES = {
    "temperature": (0, 1e30),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def _check_range(value: Any, name: str, least: float, most: float) -> None:
    if not least <= finite_number(value, name) <= most:
        raise ValueError(f"{name} is {value}; it should be from {least:g} to {most:g}")


def _checked_stops(given: Any) -> tuple[str, ...]:
    stops = (given,) if isinstance(given, str) else given
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) for each in stops):
        raise TypeError(f"stop is {given!r:.80}; it should be a string or a list of strings")
    if len(stops) > MAX_STOPS or not all(0 < len(each) <= MAX_STOP_LENGTH for each in stops):
        raise ValueError(
            f"stop should have at most {MAX_STOPS} strings, of 1 to {MAX_STOP_LENGTH:,} characters"
        )
    return tuple(stops)
