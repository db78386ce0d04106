"""A job's options. Each field's docstring is its help on the command line."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from tilewise.validation import explained


class AnswerArgs(BaseModel):
    """How a row is answered."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, populate_by_name=True
    )

    prompt: str = "Describe this image."
    """The question for rows that have none of their own."""
    system_prompt: str | None = None
    """A system message for every row."""
    max_tokens: PositiveInt = 512
    """The longest answer."""
    temperature: float = Field(0.0, ge=0)
    """0, the default, gives the likeliest answer."""
    json_schema: Any = Field(None, alias="schema")  # a field named `schema` would hide a method
    """A file with a JSON Schema that every answer must follow."""
    lora: str | None = None
    """A PEFT adapter for every row: a folder or a hub name."""
    served_model_name: list[str] = []
    """The names that OpenAI requests may give as their model. By default the model as given."""

    allowed_media_domains: list[str] = []
    """Fetch HTTP URLs from these hosts only; * stands for every public host. By default any host, private ones too."""
    media_timeout: float = Field(60, gt=0)
    """Seconds to fetch the images of a row."""
    max_media_redirects: NonNegativeInt = 3
    """The most redirects from one image URL."""
    max_request_bytes: PositiveInt = 64 << 20
    """The most bytes fetched for one row."""

    def __init__(self, **options: Any) -> None:
        with explained(type(self), "batch options", ValueError):
            super().__init__(**options)

    @field_validator("json_schema")
    @classmethod
    def _read(cls, given: object) -> object:
        """Once read, the schema travels to workers that lack the file."""
        try:
            schema = json.loads(Path(given).read_bytes()) if isinstance(given, str | Path) else given
        except (OSError, ValueError) as error:
            raise ValueError(f"not a readable JSON file: {error}") from None
        if not isinstance(schema, dict | None):
            raise ValueError("a JSON Schema is an object")
        return schema


class InputArgs(BaseModel):
    """How a table is read."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    image_column: str | None = None
    """By default image, or else the only one of images, image_path, image_url, path, url, file, filename, file_name."""
    prompt_column: str | None = None
    """By default prompt, if there is one."""
    id_column: str | None = None
    """By default id, if there is one."""
    encoding: str | None = None
    """Of a file that is not in UTF-8, UTF-16 or UTF-32, as cp1252."""
