"""The server's options. Each field's docstring is its help on the command line."""

import json
import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, DirectoryPath, Field, FilePath, NonNegativeInt, PositiveInt, field_validator

from tilewise.validation import explained

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Word = Annotated[str, Field(min_length=1)]
_KEY_VARIABLES = ("TILEWISE_API_KEY", "VLLM_API_KEY")


class RequestArgs(BaseModel):
    """What OpenAI request bodies may ask for, however they arrive."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    served_model_name: list[_Word] = []
    """The names that requests may give as their model; answers carry the first. By default the model as given."""
    lora_modules: list[_Word] = []
    """Adapters as name=path, or as JSON with those two keys. A request picks one by giving its name as the model."""
    max_n: PositiveInt = 64
    """The most answers to one request."""
    max_image_pixels: PositiveInt = 120_000_000
    """The most pixels in one image."""
    max_request_bytes: PositiveInt = 64 << 20
    """The most bytes in a request's body and the files that its URLs name, together."""
    max_queued_requests: PositiveInt = 1024
    """The most requests in progress, waiting or running."""
    max_queued_bytes: PositiveInt = 2 << 30
    """The most bytes in all of those requests."""

    allowed_media_domains: list[_Word] = []
    """Fetch images from these hosts only, whatever their addresses. * adds every public host, which is the default."""
    allowed_local_media_path: DirectoryPath | None = None
    """The folder from which file:// URLs may read."""
    media_timeout: _Seconds = 10
    """Seconds to fetch all the images of a request."""
    max_media_redirects: NonNegativeInt = 3
    """The most redirects from one image URL."""
    enable_mm_embeds: bool = True
    """Accept image_embeds parts."""
    trust_request_chat_template: bool = False
    """Let a request bring its own chat_template. The sandbox does not bound a template's time or memory."""

    def __init__(self, /, **options: Any) -> None:
        with explained(type(self), "server options", ValueError):
            super().__init__(**options)

    def adapters(self) -> dict[str, str]:
        """Each one's path by its name."""
        paths: dict[str, str] = {}
        for text in self.lora_modules:
            name, _, path = text.partition("=")
            if text.startswith("{"):
                name, path = (json.loads(text).get(key) for key in ("name", "path"))
            if not name or not path or name in paths:
                raise ValueError(f"--lora-modules has {text!r}; give each adapter as name=path, with a name of its own")
            paths[name] = path
        return paths


class ServerArgs(RequestArgs):
    host: _Word = "127.0.0.1"
    """The address to listen on. 0.0.0.0 opens the server to the network."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes a free one."""
    api_key: list[_Word] = Field([], validate_default=True, repr=False)
    """Every route but /health needs one of these as its bearer token. By default $TILEWISE_API_KEY or $VLLM_API_KEY."""
    allowed_origins: list[_Word] = []
    """Other sites whose pages may call the server, as https://app.example.com, or *."""
    allowed_hosts: list[_Word] = []
    """Names that the Host header may hold, besides localhost and addresses. See docs/server.md for the default."""
    ssl_certfile: FilePath | None = None
    """Serve HTTPS with this certificate."""
    ssl_keyfile: FilePath | None = None
    """The certificate's key."""

    client_timeout: _Seconds = 60
    """Seconds that a client may take to send its body, or to take the next piece of its answer."""
    step_timeout: _Seconds = 600
    """Seconds without a finished step after which the device counts as lost."""
    shutdown_timeout: NonNegativeInt = 60
    """Seconds that requests in progress get to finish after SIGTERM."""

    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug"] = "info"
    """How much the web server logs."""
    disable_uvicorn_access_log: bool = False
    """Leave out the log line for each request."""

    @field_validator("api_key")
    @classmethod
    def _or_from_environment(cls, keys: list[str]) -> list[str]:
        return keys or [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)][:1]

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _as_vllm_writes_it(cls, origins: object) -> object:
        match origins:
            case [str(text)] if text.startswith("["):
                return json.loads(text)
        return origins
