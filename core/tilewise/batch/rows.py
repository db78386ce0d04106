"""The units of a job, and the line that each becomes."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from tilewise.intake.images import is_data_url
from tilewise.server.errors import ApiError

type Json = dict[str, Any]


def digest(value: object) -> str:
    """Results files hold these, so the recipe belongs to their format."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Row:
    id: str | int
    place: str  # where the input has it, for messages
    digest: str  # of what it asks
    length: int = 0  # of its text, which may hold whole images
    fault: str | None = None  # why it cannot be answered

    def head(self) -> Json:
        """What its line begins with."""
        return {"id": self.id}

    def failure(self, error: ApiError) -> Json:
        code = error.code or ("invalid_request" if error.status < 500 else "internal_error")
        return self.head() | {"error": {"code": code, "message": str(error)}}


@dataclass(frozen=True, kw_only=True)
class Question(Row):
    images: tuple[Any, ...] = ()  # paths and URLs; from Ray Data also bytes and arrays
    prompt: str | None = None

    def head(self) -> Json:
        names = [name if isinstance(name, str) and not is_data_url(name) else None for name in self.images]
        return super().head() | {"images": names}


@dataclass(frozen=True, kw_only=True)
class Call(Row):
    """A line of OpenAI's batch format."""

    url: object = None
    body: object = None

    def head(self) -> Json:
        return super().head() | {"custom_id": self.id}

    def reply(self, status: int, body: Json) -> Json:
        request_id = body.get("id", f"req-{digest(self.id)}")
        return self.head() | {"response": {"status_code": status, "request_id": request_id, "body": body}}

    def failure(self, error: ApiError) -> Json:
        return self.reply(error.status, error.body()) | super().failure(error)
