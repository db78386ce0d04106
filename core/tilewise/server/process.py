"""The server as a process: it listens, drains on a signal, and exits when its engine is lost."""

import asyncio
import logging
import os
import signal
import socket
import threading

import psutil
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from tilewise.async_llm import AsyncLLM
from tilewise.engine_args import EngineArgs
from tilewise.intake.lora import LoRARequest
from tilewise.sampling_params import SamplingParams
from tilewise.server.app import create_app
from tilewise.server.options import ServerArgs
from tilewise.server.supervisor import Halt

logger = logging.getLogger(__name__)

_TICKS_PER_SECOND = 10  # uvicorn's
_LAST_WORDS_SECONDS = 2  # for errors to reach their clients
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so that they are the ones to close


def serve(engine_args: EngineArgs, args: ServerArgs) -> int:
    """Returns the exit status."""
    if hasattr(psutil, "RLIMIT_NOFILE"):  # the usual soft limit of 1024 is below what a full queue needs
        _, most = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (most, most))
    with bind(args) as listener:  # a port that is taken should not wait for the model to load
        adapters = [LoRARequest(name, 1, path) for name, path in args.adapters().items()]
        llm = AsyncLLM.from_engine_args(
            engine_args.model_copy(update={"enable_lora": True}) if adapters else engine_args
        )
        asyncio.run(_try_each(llm, adapters))
        server = Server(llm, args)
        # uvicorn raises the signal again after draining, which would make a clean stop look like a kill.
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.run([listener])
    stopping = threading.Thread(target=llm.shutdown, daemon=True)
    stopping.start()
    stopping.join(_LAST_WORDS_SECONDS if server.lost else args.step_timeout)
    if server.lost or stopping.is_alive():
        logger.error("exiting without waiting for the engine")
        logging.shutdown()
        os._exit(1)  # an ordinary exit would wait for the engine's thread, which may never return from the device
    return 0


async def _try_each(llm: AsyncLLM, adapters: list[LoRARequest]) -> None:
    """An adapter that does not fit the model is the operator's to hear of, and not each client's."""
    for adapter in adapters:
        async for _ in llm.generate("?", SamplingParams(max_tokens=1), lora_request=adapter):
            pass


def bind(args: ServerArgs) -> socket.socket:
    """Connections are refused until the server runs."""
    # asyncio turns Nagle's algorithm off only for sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in args.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((args.host, args.port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {args.host} port {args.port}: {error}; change --host or --port") from None
    return listener


class Server(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, args: ServerArgs) -> None:
        self._llm, self._args, self._halt = llm, args, Halt()
        self._idle: set[tuple[object, object]] = set()
        self.lost = False
        config = uvicorn.Config(
            create_app(llm, args, self._halt),
            loop="asyncio",
            http=H11Protocol,  # the other parser puts no bound on headers
            ws="none",
            log_config=None,
            log_level=args.uvicorn_log_level,
            access_log=not args.disable_uvicorn_access_log,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=args.shutdown_timeout + _LAST_WORDS_SECONDS,
            ssl_certfile=args.ssl_certfile,
            ssl_keyfile=args.ssl_keyfile,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port, *_ = self.servers[0].sockets[0].getsockname()
        scheme, host = "https" if self.config.is_ssl else "http", f"[{host}]" if ":" in host else host
        logger.info("serving %s at %s://%s:%d", self._llm.args.model, scheme, host, port)

    async def on_tick(self, counter: int) -> bool:
        if counter % (_KEEP_ALIVE_SECONDS * _TICKS_PER_SECOND) == 0:
            self._drop_idle_connections()
        if reason := self._loss():
            logger.error("%s", reason)
            self.lost, self.config.timeout_graceful_shutdown = True, _LAST_WORDS_SECONDS
            self._halt.set(reason)
        return self.lost or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._args.shutdown_timeout, self._halt.set, "the server has shut down")
        await super().shutdown(sockets)

    def _drop_idle_connections(self) -> None:
        """Those that have had no request in progress since the last call.

        uvicorn itself waits for ever on one that never ends its headers, or never reads what is left for it.
        """
        before, self._idle = self._idle, set()
        for connection in list(self.server_state.connections):
            assert isinstance(connection, H11Protocol)
            if not connection.cycle or connection.cycle.response_complete or connection.transport.is_closing():
                self._idle.add((connection, connection.cycle))
                if (connection, connection.cycle) in before:
                    connection.transport.abort()

    def _loss(self) -> str | None:
        if self._llm.errored:
            return "the engine has stopped"
        if self._llm.stats().seconds_in_step > self._args.step_timeout:
            return f"the engine has finished no step in {self._args.step_timeout:g} s (--step-timeout)"
        return None
