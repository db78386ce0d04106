"""An engine on a thread of its own, driven from others."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from tilewise.contract.errors import EngineDeadError, InputError
from tilewise.engine.engine import Engine, Result, Work
from tilewise.engine.startup import start
from tilewise.engine_args import EngineArgs
from tilewise.intake.intake import Intake
from tilewise.outputs import RequestOutput

logger = logging.getLogger(__name__)

Deliver = Callable[[Result | EngineDeadError], None]  # called on the engine's thread; it must not block or raise


class EngineThread:
    """The model is loaded on that thread too: a second thread that has run torch slows the CPU's thread pool."""

    def __init__(self, args: EngineArgs) -> None:
        self.dead: EngineDeadError | None = None
        self._lock = threading.Lock()  # a request is either refused or sure to be answered
        self._receivers: dict[str, Deliver] = {}
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        started: Future[tuple[Intake, Engine]] = Future()
        self._thread = threading.Thread(target=self._main, args=(args, started), name="tilewise-engine", daemon=True)
        self._thread.start()
        try:
            self.intake, self.engine = started.result()
        except BaseException:
            self._commands.put(None)
            raise

    def add(self, request_id: str, work: Work, deliver: Deliver) -> None:
        with self._lock:
            if self.dead:
                raise EngineDeadError(*self.dead.args)
            if request_id in self._receivers:
                raise InputError(f"a request with the id {request_id!r} is already running")
            self._receivers[request_id] = deliver
            self._send(lambda: self.engine.add(request_id, work))

    def abort(self, request_id: str, deliver: Deliver | None = None) -> None:
        """With `deliver`, only if the id still belongs to that receiver."""
        with self._lock:
            if request_id in self._receivers and deliver in (None, self._receivers[request_id]):
                self._send(lambda: self.engine.abort(request_id))

    def stop(self) -> None:
        self._send(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send(self, command: Callable[[], None] | None) -> None:
        self._commands.put(command)
        self.engine.wake.set()

    def _main(self, args: EngineArgs, started: Future[tuple[Intake, Engine]]) -> None:
        try:
            intake, engine = start(args)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result((intake, engine))
        dead = EngineDeadError("the engine has been shut down")
        try:
            self._loop(engine)
        except BaseException as error:
            logger.exception("the engine has stopped")
            dead = EngineDeadError(f"the engine has stopped: {error}")
        with self._lock:
            self.dead, receivers, self._receivers = dead, self._receivers, {}
        for deliver in receivers.values():
            deliver(EngineDeadError(*dead.args))

    def _loop(self, engine: Engine) -> None:
        while True:
            while not engine.busy or not self._commands.empty():
                command = self._commands.get()
                if command is None:
                    return
                command()
            for request_id, result in engine.step():
                with self._lock:
                    last = not isinstance(result, RequestOutput) or result.finished
                    deliver = self._receivers.pop(request_id) if last else self._receivers[request_id]
                deliver(result)
