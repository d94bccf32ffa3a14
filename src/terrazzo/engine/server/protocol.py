"""The bodies of OpenAI's requests. A field that is neither implemented nor harmless is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from terrazzo.engine.sampling import MAX_TOP_LOGPROBS, SamplingParams
from terrazzo.engine.server.errors import ApiError
from terrazzo.engine.server.schemas import parse_json

# The manual states these limits.
MAX_VALUES = 2_000_000
MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_BIASES = 1024

_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class _Object(BaseModel):
    """A JSON object, in which null counts as absent.

    Attributes:
        harmless: Fields that cannot change the answer.
        neutral: Fields that are not implemented, each with the value at which it asks for nothing.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    harmless: ClassVar[tuple[str, ...]] = ()
    neutral: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it should be an object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if key not in known and key not in cls.harmless and value not in (None, cls.neutral.get(key)):
                unless = f", unless it is {json.dumps(cls.neutral[key])}" if key in cls.neutral else ""
                raise ValueError(f"{key!r:.80} is not supported{unless}")
        return {key: value for key, value in given.items() if value is not None}


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"a part has type {kind!r:.80}; each should have type 'text', and a text")
    return "\n".join(part["text"] for part in content)


class CalledFunction(_Object):
    harmless = ("parsed_arguments",)
    name: _ToolName
    arguments: str = ""


class ToolCall(_Object):
    harmless = ("index",)
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Object):
    harmless = ("annotations", "parsed", "refusal", "cache_control", "provider_specific_fields")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined_parts)] = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[ToolCall] = Field(default=[], max_length=MAX_TOOLS)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_role(self) -> "Message":
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message should have content, and no tool_calls")
        return self


class Function(_Object):
    name: _ToolName
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class NamedTool(_Object):
    type: Literal["function"]
    function: CalledFunction


class JsonSchema(_Object):
    harmless = ("name", "description", "strict")
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema should be given if the type is 'json_schema', and only then")
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(_Object):
    harmless = ("include_obfuscation",)
    neutral: ClassVar = {"continuous_usage_stats": False}
    include_usage: bool = False


class Body(_Object):
    """What the two kinds of completion share."""

    harmless = (
        *("user", "safety_identifier", "metadata", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "request_id"),
    )
    # Clients that are written for vLLM send its defaults.
    neutral: ClassVar = {
        **dict.fromkeys(("store", "use_beam_search", "include_stop_str_in_output"), False),
        **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
        "min_tokens": 0,
        "priority": 0,
        "length_penalty": 1,
        "stop_token_ids": [],
        "bad_words": [],
    }
    model: str = ""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: _Count | None = None
    temperature: float = 1.0
    top_k: int = Field(0, ge=-1)
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = Field(
        {}, max_length=MAX_BIASES
    )
    seed: int | None = None
    stop: Any = ()
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()

    def sampling(self, **others: Any) -> SamplingParams:
        shared = {"temperature", "top_p", "min_p", "seed", "stop", "ignore_eos"}
        shared |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        return SamplingParams(
            top_k=max(self.top_k, 0),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            **{name: getattr(self, name) for name in shared},
            **others,
        )


def _prompts(given: Any) -> list[str | list[int]]:
    def is_prompt(value: Any) -> bool:
        return type(value) is str or (type(value) is list and set(map(type, value)) == {int})

    prompts = [given] if is_prompt(given) else given
    if type(prompts) is not list or not prompts or not all(map(is_prompt, prompts)):
        raise ValueError("it should be a string, a list of token ids, or a list of either")
    return prompts


class CompletionBody(Body):
    neutral: ClassVar = Body.neutral | {"suffix": "", "add_special_tokens": True}
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: int | None = None

    @model_validator(mode="after")
    def _has_few_choices(self) -> "CompletionBody":
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        if (count := len(self.prompt) * self.n) > MAX_CHOICES:
            raise ValueError(f"the prompts times n make {count:,} choices; the limit is {MAX_CHOICES}")
        return self


def _tool_choice(given: Any) -> Any:
    if not isinstance(given, dict) and given not in ("auto", "none", "required"):
        raise ValueError("it should be 'auto', 'none', 'required', or an object that names a function")
    return given


class ChatBody(Body):
    neutral: ClassVar = {
        **Body.neutral,
        **dict.fromkeys(("echo", "continue_final_message", "add_special_tokens"), False),
        "add_generation_prompt": True,
        "best_of": 1,
        "verbosity": "medium",
    }
    messages: _List[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: _List[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Annotated[NamedTool | str, BeforeValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: _List[Literal["text"]] = []

    @model_validator(mode="after")
    def _is_consistent(self) -> "ChatBody":
        names = {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ValueError("two of the tools have the same name")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice is 'required', but there are no tools")
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.function.name not in names:
            raise ValueError(f"tool_choice names {self.tool_choice.function.name}, which is not in tools")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self


_Body = TypeVar("_Body", bound=Body)


def parse_body(kind: type[_Body], content: bytes) -> _Body:
    # Parsing holds the GIL, for a time that grows with the number of values.
    if sum(map(content.count, b",[{")) > MAX_VALUES:
        raise ApiError(413, f"the body has over {MAX_VALUES:,} commas and brackets")
    try:
        return kind.model_validate(parse_json(content, "the body"))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
        message = first["msg"].removeprefix("Value error, ")
        raise ApiError(
            400, f"{place:.200}: {message}" if place else f"the body: {message}", place or None
        ) from None
