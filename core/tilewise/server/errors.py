"""Failures as OpenAI reports them."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from tilewise.contract.errors import EngineDeadError, InputError, RequestError, TilewiseError

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(TilewiseError):
    """A refusal that needs more than `InputError`'s plain 400."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def reported(error: Exception) -> ApiError:
    """What the client is told of any error. Those that are not its fault are also logged."""
    match error:
        case ApiError():
            return error
        case InputError():
            return ApiError(400, str(error))
        case EngineDeadError():
            return ApiError(503, str(error), code="engine_stopped")
    cause = error.__cause__ or error
    # An exception's message may quote the prompt, so the log gets only its class and frames.
    logger.error(
        "a request failed with %s\n%s", type(cause).__name__, "".join(traceback.format_tb(cause.__traceback__))
    )
    return ApiError(500, str(error) if isinstance(error, RequestError) else "the server failed; its log says where")
