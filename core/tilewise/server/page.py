"""The page at `/`."""

from collections.abc import Mapping
from importlib.resources import files

from starlette.responses import HTMLResponse

_HTML = files(__package__).joinpath("page.html").read_bytes()
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)


def page_response(status: int = 200, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    return HTMLResponse(_HTML, status, {"Content-Security-Policy": _POLICY, **(headers or {})})
