"""What the two kinds of completion share: a request's plan, and the text of tokens in log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from terrazzo.checkpoints.files import check_limit
from terrazzo.engine.sampling import SamplingParams
from terrazzo.engine.server.errors import ApiError
from terrazzo.engine.server.protocol import Body

if TYPE_CHECKING:
    from terrazzo.engine.request import Update

Json = dict[str, Any]

MAX_LOGPROBS = 1_000_000
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Choice(Protocol):
    """Turns one sequence's updates into its part of the response."""

    def add(self, update: "Update") -> Json | None:
        """Return the choice's part of a streamed chunk, if there is anything to send."""

    def join(self, parts: Sequence[Json]) -> Json:
        """Return the choice of a response that is not streamed, from all that `add` gave."""


@dataclass(frozen=True)
class Plan:
    """A checked request. `sequences` and `choices` have `body.n` entries for each prompt."""

    body: Body
    sequences: list[tuple[list[int], SamplingParams]]
    choices: Sequence[Choice]
    id_prefix: str
    whole_object: str
    chunk_object: str


def sequences_of(
    prompts: Sequence[list[int]], params: SamplingParams, n: int
) -> list[tuple[list[int], SamplingParams]]:
    """A prompt's later choices take the next seeds, so that they differ, and still repeat."""
    if params.logprobs:
        tokens = sum(len(prompt) * params.prompt_logprobs + params.max_new_tokens for prompt in prompts)
        check_limit(tokens * n * (1 + params.top_logprobs), MAX_LOGPROBS, "the longest answer", "logprobs")
    seed = params.seed
    seeded = [params if seed is None or not k else replace(params, seed=(seed + k) % 2**64) for k in range(n)]
    return [(prompt, each) for prompt in prompts for each in seeded]


def check_fit(prompt: Sequence[int], max_tokens: int, max_context: int, param: str) -> None:
    if len(prompt) + max_tokens > max_context:
        counts = f"the prompt has {len(prompt):,} tokens and the answer may have {max_tokens:,}"
        raise ApiError(400, f"{counts}, but the context is {max_context:,}", param, "context_length_exceeded")


def token_text(content: bytes) -> str:
    """Return a token's text, in OpenAI's notation if it is only part of a character."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, logprob)
