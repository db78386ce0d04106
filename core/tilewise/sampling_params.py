"""How a request's tokens are drawn, and when it stops."""

from enum import Enum
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from tilewise.contract.errors import InputError
from tilewise.validation import explained, without_harmless

_HARMLESS = {
    "detokenize": None,
    "spaces_between_special_tokens": (True,),
    **dict.fromkeys(["truncate_prompt_tokens", "logits_processors", "extra_args"], ()),
}
_Phrases = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=256)]


class RequestOutputKind(Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class StructuredOutputsParams(BaseModel):
    """Exactly one form that the answer must have."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    json_schema: str | dict[str, Any] | None = Field(None, alias="json")  # a field named `json` would hide a method
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None  # Lark or GBNF

    def __init__(self, /, **fields: Any) -> None:
        with explained(StructuredOutputsParams, "structured_outputs", InputError):
            super().__init__(**fields)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if sum(value is not None and value is not False for _, value in self) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingParams(BaseModel):
    """Names, defaults and meanings are vLLM's."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)

    n: int = Field(1, ge=1, le=1024)
    best_of: PositiveInt | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0)
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = Field(None, min_length=1)
    bad_words: _Phrases = []
    structured_outputs: StructuredOutputsParams | None = None
    seed: int | None = None

    max_tokens: PositiveInt | None = 16
    min_tokens: NonNegativeInt = 0
    stop: _Phrases = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    logprobs: NonNegativeInt | None = None
    prompt_logprobs: NonNegativeInt | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __init__(self, /, **fields: Any) -> None:
        with explained(SamplingParams, "sampling parameters", InputError):
            super().__init__(**without_harmless(fields, _HARMLESS))

    def clone(self) -> Self:
        return self.model_copy(deep=True)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [] if value is None else [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError(f"best_of={self.best_of} is not supported; ask for n={self.best_of} and choose")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        return self
