"""An engine on a thread of its own, driven from others."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from queue import Empty, SimpleQueue

from tilewise.engine.engine import Engine
from tilewise.engine.startup import start
from tilewise.engine.stats import Stats
from tilewise.engine_args import EngineArgs
from tilewise.hosts.host import Host
from tilewise.intake.intake import Intake
from tilewise.intake.request import Request

logger = logging.getLogger(__name__)


class EngineThread(Host):
    """The model is loaded on that thread too: a second thread that has run torch slows the CPU's thread pool."""

    def __init__(self, args: EngineArgs) -> None:
        super().__init__()
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._step_begun: float | None = None
        started: Future[tuple[Intake, Engine]] = Future()
        self._thread = threading.Thread(target=self._main, args=(args, started), name="tilewise-engine", daemon=True)
        self._thread.start()
        try:
            self.intake, self._engine = started.result()
        except BaseException:
            self._commands.put(None)
            raise

    def stats(self) -> Stats:
        begun = self._step_begun
        return replace(self._engine.stats(), seconds_in_step=time.monotonic() - begun if begun else 0.0)

    def stop(self) -> None:
        self._send(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send_request(self, request_id: str, request: Request) -> None:
        self._send(lambda: self._engine.add(request_id, request))

    def _send_abort(self, request_id: str) -> None:
        self._send(lambda: self._engine.abort(request_id))

    def _send(self, command: Callable[[], None] | None) -> None:
        self._commands.put(command)
        self._engine.wake.set()

    def _main(self, args: EngineArgs, started: Future[tuple[Intake, Engine]]) -> None:
        try:
            intake, engine = start(args)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result((intake, engine))
        try:
            self._loop(engine)
        except BaseException as error:
            logger.exception("the engine has stopped")
            self._die(f"the engine has stopped: {error}")
        self._die("the engine has been shut down")
        engine.close()

    def _loop(self, engine: Engine) -> None:
        while True:
            while not engine.busy or not self._commands.empty():
                try:
                    command = self._commands.get(timeout=1)
                except Empty:
                    command = engine.check
                if command is None:
                    return
                command()
            self._step_begun = time.monotonic()
            results, self._step_begun = engine.step(), None
            for request_id, result in results:
                self._deliver(request_id, result)
