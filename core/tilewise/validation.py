"""pydantic's findings, as errors that name the field, the value and the way out."""

import reprlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError


@contextmanager
def explained(model: type[BaseModel], subject: str, error_type: type[Exception]) -> Iterator[None]:
    """Turns a failure to validate `model` into `error_type`."""
    try:
        yield
    except ValidationError as error:
        findings = []
        for finding in error.errors()[:3]:
            field = ".".join(map(str, finding["loc"]))[:100]
            message = finding["msg"].removeprefix("Value error, ")
            if finding["type"] == "extra_forbidden":
                known = ", ".join(known.alias or name for name, known in model.model_fields.items())
                findings.append(f"{field} is not supported; the options are: {known or 'none'}")
            else:
                findings.append(f"{field}={reprlib.repr(finding['input'])}: {message}" if field else message)
        raise error_type(f"{subject}: {'; '.join(findings)}") from None


def without_harmless(given: Mapping[str, Any], harmless: Mapping[str, Collection[object] | None]) -> dict[str, Any]:
    """Drops vLLM's settings that change nothing here: those that have one of the listed values, or with None any."""

    def is_harmless(name: str, value: object) -> bool:
        values = harmless.get(name, ())
        return name in harmless and (values is None or value is None or str(value) in map(str, values))

    return {name: value for name, value in given.items() if not is_harmless(name, value)}
