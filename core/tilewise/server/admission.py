"""Bounds on the requests in progress, and on the bytes that they bring."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewise.server.errors import ApiError
from tilewise.server.options import RequestArgs


class Admission:
    """For use on one event loop."""

    def __init__(self, args: RequestArgs) -> None:
        self.args = args
        self.requests = self.bytes = 0

    @contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        if self.requests >= self.args.max_queued_requests:
            raise _busy(f"{self.requests} requests are in progress", "--max-queued-requests")
        ticket = Ticket(self)
        self.requests += 1
        try:
            yield ticket
        finally:
            self.requests -= 1
            self.bytes -= ticket.bytes


class Ticket:
    """One request's place."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.bytes = 0

    def expect(self, size: int) -> None:
        """Refuses bytes that are announced, without setting room aside: they may never come."""
        args = self._admission.args
        if self.bytes + size > args.max_request_bytes:
            raise ApiError(
                413,
                f"the request and its images have at least {self.bytes + size:,} bytes, but the limit is "
                f"{args.max_request_bytes:,}; send smaller images or raise --max-request-bytes",
                code="request_too_large",
            )
        if self._admission.bytes + size > args.max_queued_bytes:
            raise _busy(f"requests in progress hold {self._admission.bytes:,} bytes", "--max-queued-bytes")

    def charge(self, size: int) -> None:
        self.expect(size)
        self.bytes += size
        self._admission.bytes += size


def _busy(state: str, flag: str) -> ApiError:
    message = f"the queue is full: {state}; try again shortly or raise {flag}"
    return ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
