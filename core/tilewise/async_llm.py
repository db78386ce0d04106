"""The engine for asyncio. It runs on a thread of its own, and streams."""

import asyncio
import threading
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewise.contract.errors import EngineDeadError, InputError
from tilewise.engine.engine import Result
from tilewise.engine.stats import Stats
from tilewise.engine_args import DEFAULT_MODEL, EngineArgs
from tilewise.frontend import Frontend
from tilewise.hosts.replicas import Replicas
from tilewise.hosts.thread import EngineThread
from tilewise.intake.chat import Chat, Messages
from tilewise.intake.lora import LoRARequest
from tilewise.intake.prompts import Prompt
from tilewise.intake.request import Request
from tilewise.outputs import RequestOutput
from tilewise.sampling_params import RequestOutputKind, SamplingParams


class AsyncLLM(Frontend):
    """Takes the fields of `EngineArgs`. Closing or cancelling a stream aborts its request."""

    def __init__(self, model: str | Path = DEFAULT_MODEL, **options: Any) -> None:
        args = EngineArgs(model=model, **options)
        self._host = Replicas(args) if args.data_parallel_size > 1 else EngineThread(args)
        self._streams: dict[str, _Stream] = {}
        self._stop = weakref.finalize(self, self._host.stop)
        super().__init__(args, self._host.intake)

    @property
    def errored(self) -> bool:
        return self._host.dead is not None

    def stats(self) -> Stats:
        return self._host.stats()

    def shutdown(self) -> None:
        """Requests in flight get `EngineDeadError`."""
        self._stop()

    async def prepare(
        self,
        prompt: Prompt | Chat,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Request:
        """Intake alone. `generate` takes the result in place of a prompt."""
        return await asyncio.to_thread(self.intake.request, prompt, sampling_params, lora_request)

    async def generate(
        self,
        prompt: Prompt | Chat | Request,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields as `output_kind` says. A slow reader gets fewer, larger outputs and holds up no one."""
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if request_id in self._streams:
            raise InputError(f"a request with the id {request_id!r} is already running")
        if isinstance(prompt, Request) and (sampling_params or lora_request):
            raise InputError("a prepared request has its sampling_params and lora_request; give them to prepare")
        stream = self._streams[request_id] = _Stream()
        try:
            request = (
                prompt if isinstance(prompt, Request) else await self.prepare(prompt, sampling_params, lora_request)
            )
            kind, mailbox = request.params.output_kind, _Mailbox(request.streams)
            self._host.add(stream.key, request, mailbox.put)
            if stream.aborted:  # during intake
                self._host.abort(stream.key)
            whole: RequestOutput | None = None
            while whole is None or not whole.finished:
                delta = await mailbox.get()
                if whole is None or kind is RequestOutputKind.DELTA:
                    whole, delta.request_id = delta, request_id
                else:
                    whole.extend(delta)
                yield whole.copy()
        finally:
            del self._streams[request_id]
            self._host.abort(stream.key)

    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`generate` for one conversation. `options` are the fields of `Chat`."""
        return self.generate(Chat.of(messages, options), sampling_params, request_id, lora_request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The request's stream ends with the finish reason "abort"."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if stream := self._streams.get(each):
                stream.aborted = True
                self._host.abort(stream.key)


@dataclass
class _Stream:
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # for the engine, since a caller may reuse an id at once
    aborted: bool = False


class _Mailbox:
    """From the engine's thread to a coroutine. Unread outputs merge into one."""

    def __init__(self, streaming: bool) -> None:
        self._streaming = streaming
        self._loop, self._full, self._lock = asyncio.get_running_loop(), asyncio.Event(), threading.Lock()
        self._output: RequestOutput | None = None
        self._error: Exception | None = None
        self._signalled = False

    def put(self, result: Result | EngineDeadError) -> None:
        with self._lock:
            if not isinstance(result, RequestOutput):
                assert isinstance(result, Exception)
                self._error = result
            elif self._output is None:
                self._output = result
            else:
                self._output.extend(result)
            if not self._signalled and (self._streaming or not isinstance(result, RequestOutput) or result.finished):
                self._signalled = True
                with suppress(RuntimeError):  # the reader's loop has closed
                    self._loop.call_soon_threadsafe(self._full.set)

    async def get(self) -> RequestOutput:
        await self._full.wait()
        with self._lock:
            self._full.clear()
            output, self._output, self._signalled = self._output, None, False
            if self._error:
                raise self._error
        assert output is not None
        return output
