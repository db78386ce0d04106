"""The errors that name whose fault something is."""


class TilewiseError(Exception):
    """The base of every error that Tilewise raises on purpose."""


class CheckpointError(TilewiseError, ValueError):
    """A checkpoint cannot be loaded as it is."""


class RequestError(TilewiseError):
    """One request failed. The engine and all other requests are unharmed."""

    index: int | None = None
    """The request's place in its call to `LLM`."""

    outputs: list[object] | None = None
    """When `LLM` raises this after work began: each request's output or error, in order."""

    @staticmethod
    def wrap(error: Exception) -> "RequestError":
        """What one request is told of `error`. It is a new object, because several requests may share a cause."""
        if isinstance(error, InputError):
            return InputError(*error.args)  # without the frames, which may hold a file's bytes
        if isinstance(error, RequestError):
            wrapped = RequestError(*error.args)
            wrapped.__cause__ = error.__cause__
            return wrapped
        wrapped = RequestError(f"{type(error).__name__}: {error}")
        wrapped.__cause__ = error
        return wrapped

    def __str__(self) -> str:
        cause = super().__str__()
        return cause if self.index is None else f"request {self.index}: {cause}"


class InputError(RequestError, ValueError):
    """A request cannot be served as it was sent."""


class EngineDeadError(TilewiseError, RuntimeError):
    """The engine has stopped for good, because it was shut down or its device was lost."""
