"""What `AsyncLLM` sends its requests to, wherever they run."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from tilewise.contract.errors import EngineDeadError
from tilewise.engine.engine import Result, is_last
from tilewise.engine.stats import Stats
from tilewise.intake.intake import Intake
from tilewise.intake.request import Request

Deliver = Callable[[Result | EngineDeadError], None]  # called on the host's thread; it must not block or raise


class Host(ABC):
    """Every request is either refused or answered to its end, even when the engine dies."""

    intake: Intake

    def __init__(self) -> None:
        self.dead: EngineDeadError | None = None
        self._lock = threading.RLock()  # a stream that the collector closes may abort from inside the lock
        self._receivers: dict[str, Deliver] = {}

    def add(self, request_id: str, request: Request, deliver: Deliver) -> None:
        with self._lock:
            if self.dead:
                raise EngineDeadError(*self.dead.args)
            self._receivers[request_id] = deliver
            self._send_request(request_id, request)

    def abort(self, request_id: str) -> None:
        with self._lock:
            if request_id in self._receivers:
                self._send_abort(request_id)

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def _send_request(self, request_id: str, request: Request) -> None: ...

    @abstractmethod
    def _send_abort(self, request_id: str) -> None: ...

    def _deliver(self, request_id: str, result: Result) -> None:
        with self._lock:
            deliver = self._receivers.pop(request_id, None) if is_last(result) else self._receivers.get(request_id)
        if deliver:
            deliver(result)

    def _die(self, reason: str) -> None:
        with self._lock:
            self.dead, receivers, self._receivers = self.dead or EngineDeadError(reason), self._receivers, {}
        for deliver in receivers.values():
            deliver(EngineDeadError(*self.dead.args))
