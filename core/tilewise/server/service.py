"""What the generating endpoints do, apart from HTTP."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tilewise.async_llm import AsyncLLM
from tilewise.outputs import RequestOutput
from tilewise.server.admission import Admission, Ticket
from tilewise.server.fetch import Fetcher
from tilewise.server.media import Media
from tilewise.server.metrics import Metrics, Stopwatch
from tilewise.server.options import RequestArgs
from tilewise.server.protocol import ChatBody, CompletionBody
from tilewise.server.replies import ChatReply, CompletionReply, Json
from tilewise.server.translate import Translator


class Service:
    """Enter `media` before the first request."""

    def __init__(self, llm: AsyncLLM, args: RequestArgs) -> None:
        self._llm, self._started = llm, int(time.time())
        self.admission, self.media = Admission(args), Media(llm.intake, args, Fetcher(args))
        self.translator = Translator(llm, args, self.media)
        self.metrics = Metrics(self.translator.model(None), llm.stats, self.admission)

    async def answer(self, body: ChatBody | CompletionBody, ticket: Ticket) -> Json:
        stopwatch = Stopwatch(self.metrics)
        reply = await self._reply(body, ticket)
        outputs: dict[int, RequestOutput] = {}
        async with aclosing(self._deltas(reply)) as deltas:
            async for prompt, delta in deltas:
                stopwatch.observe(delta)
                if outputs.setdefault(prompt, delta) is not delta:
                    outputs[prompt].extend(delta)
        return await asyncio.to_thread(reply.whole, [outputs[prompt] for prompt in sorted(outputs)])

    async def stream(self, body: ChatBody | CompletionBody, ticket: Ticket) -> AsyncGenerator[list[Json], None]:
        """Yields nothing before the first token, so a fault up to then can still set the status."""
        stopwatch = Stopwatch(self.metrics)
        reply = await self._reply(body, ticket)
        async with aclosing(self._deltas(reply)) as deltas:
            async for prompt, delta in deltas:
                stopwatch.observe(delta)
                yield reply.chunks(prompt, delta)
        yield reply.last_chunks()

    def card(self, name: str) -> Json:
        self.translator.model(name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tilewise",
            "max_model_len": self._llm.max_model_len,
        }

    async def _reply(self, body: ChatBody | CompletionBody, ticket: Ticket) -> ChatReply | CompletionReply:
        model, tokenizer = self.translator.model(body.model), self._llm.intake.tokenizer
        requests = await self.translator.requests(body, ticket)
        if isinstance(body, ChatBody):
            return ChatReply(body, model, requests, tokenizer)
        return CompletionReply(body, model, requests, tokenizer)

    async def _deltas(self, reply: ChatReply | CompletionReply) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """The outputs of all its prompts as they come. Closing this aborts them."""
        streams = [self._llm.generate(request) for request in reply.requests]
        if len(streams) == 1:
            async with aclosing(streams[0]):
                async for delta in streams[0]:
                    yield 0, delta
            return
        pending = {asyncio.ensure_future(anext(stream)): prompt for prompt, stream in enumerate(streams)}
        try:
            while pending:
                done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    prompt, delta = pending.pop(task), task.result()
                    if not delta.finished:
                        pending[asyncio.ensure_future(anext(streams[prompt]))] = prompt
                    yield prompt, delta
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            for stream in streams:
                await stream.aclose()
