"""Request bodies. A field is honoured, known to be harmless, or refused by name."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator
from pydantic_core import from_json

from tilewise.server.errors import ApiError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Detail = Literal["auto", "low", "high", "original"]
_Values = Mapping[str, tuple[object, ...]]

_MAX_JSON_VALUES = 500_000
_MAX_FIELDS = 100


class Body(BaseModel):
    """A null stands for a field that is not given."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    ignored: ClassVar[tuple[str, ...]] = ()  # no value of these changes the result
    unsupported: ClassVar[_Values] = {}  # with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _without_harmless_fields(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"an object has {len(fields)} fields, but the limit is {_MAX_FIELDS}")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.ignored and value not in cls.unsupported.get(name, ())
        }


class ImageUrl(Body):
    url: str
    detail: Detail = "auto"


_ImageUrl = Annotated[
    ImageUrl,
    BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url, json_schema_input_type=str | ImageUrl),
]
_PAYLOADS = {"input_text": "text", "input_image": "image_url"}


class Part(Body):
    ignored = ("uuid", "cache_control", "prompt_cache_breakpoint")

    type: Literal["text", "input_text", "image_url", "input_image", "image_embeds"] | None = None
    text: str | None = None
    image_url: _ImageUrl | None = None
    detail: Detail | None = None
    image_embeds: str | dict[str, str | Items[int] | Items[Items[int]]] | None = None

    @model_validator(mode="after")
    def _holds_one_thing(self) -> Self:
        held = self.model_fields_set - {"type", "detail"}
        wanted = self.type and _PAYLOADS.get(self.type, self.type)
        if len(held) != 1 or (wanted and held != {wanted}):
            raise ValueError(f"this part needs {wanted or 'one of text, image_url and image_embeds'} and nothing else")
        return self


def _as_parts(content: object) -> object:
    parts = [content] if isinstance(content, str) else content
    return [{"text": part} if isinstance(part, str) else part for part in parts] if isinstance(parts, list) else parts


class Message(Body):
    ignored = ("name", "annotations", "parsed")
    unsupported: ClassVar[_Values] = {
        "tool_calls": ([],),
        "refusal": ("",),
        "reasoning": ("",),
        "reasoning_content": ("",),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])] = []


class JsonSchema(Body):
    ignored = ("name", "description", "strict")

    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and with no other")
        return self


class StructuredOutputs(Body):
    ignored = ("disable_fallback",)
    unsupported: ClassVar[_Values] = {"disable_any_whitespace": (False,), "disable_additional_properties": (False,)}

    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class StreamOptions(Body):
    ignored = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelBody(Body):
    model: str | None = None


class Conversation(ModelBody):
    """Besides `messages`, the fields of `Chat`."""

    unsupported: ClassVar[_Values] = {"tools": ([],), "add_special_tokens": (False,)}

    messages: Items[Message] = Field(min_length=1)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None


class Sampling(Body):
    """The fields that `SamplingParams` takes as they are. It checks their ranges."""

    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class GenerationBody(Sampling, ModelBody):
    ignored = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction", "parallel_tool_calls"),
        *("guided_decoding_backend", "spaces_between_special_tokens"),
    )
    unsupported: ClassVar[_Values] = {
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "early_stopping": (False,),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None


class ChatBody(GenerationBody, Conversation):
    unsupported: ClassVar[_Values] = {
        **GenerationBody.unsupported,
        **Conversation.unsupported,
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "include_reasoning": (True,),
        "verbosity": ("medium",),
        "echo": (False,),
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        return self


class CompletionBody(GenerationBody):
    unsupported: ClassVar[_Values] = {**GenerationBody.unsupported, "suffix": ("",)}

    prompt: str | Items[str] | Items[int] | Items[Items[int]]
    cache_salt: str | None = None
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def only_scores(self) -> bool:
        return self.echo and self.max_tokens == 0


class TokenizeBody(Conversation):
    messages: Items[Message] = []
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    return_tile_boxes: bool = False
    unsupported: ClassVar[_Values] = {"tools": ([],)}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.messages) == (self.prompt is not None):
            raise ValueError("give either messages or prompt")
        if self.messages and self.add_special_tokens:
            raise ValueError("add_special_tokens is not supported with messages")
        return self


class DetokenizeBody(ModelBody):
    tokens: Items[int]


def read_json(data: bytes) -> Any:
    """Stricter than `json.loads`: no NaN, no half characters, and bounded depth and size once parsed."""
    # Parsing holds the GIL, and an empty list takes twenty times the bytes of its text.
    if (values := sum(map(data.count, (b",", b"[", b"{")))) > _MAX_JSON_VALUES:
        raise ApiError(413, f"the body has {values:,} commas and brackets, but the limit is {_MAX_JSON_VALUES:,}")
    try:
        return from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def validate[BodyT: Body](kind: type[BodyT], fields: object) -> BodyT:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise invalid(error.errors()) from None


def invalid(findings: Sequence[Mapping[str, Any]]) -> ApiError:
    """A 400 from pydantic's findings."""
    fields = [".".join(map(str, finding["loc"]))[:100] for finding in findings[:3]]
    return ApiError(400, "; ".join(map(_describe, fields, findings)), param=fields[0] or None)


def _describe(field: str, finding: Mapping[str, Any]) -> str:
    message = finding["msg"].removeprefix("Value error, ")
    if finding["type"] == "extra_forbidden":
        return f"{field} is not supported; leave it out"
    if finding["type"] == "missing":
        return f"{field or 'a JSON body'} is required"
    return f"{field}={reprlib.repr(finding['input'])}: {message}" if field else message
