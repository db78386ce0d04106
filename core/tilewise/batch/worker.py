"""One engine that answers rows."""

import asyncio
import json
import reprlib
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from tilewise.async_llm import AsyncLLM
from tilewise.batch.media import OwnMedia
from tilewise.batch.options import AnswerArgs
from tilewise.batch.rows import Call, Json, Question, Row
from tilewise.contract.errors import EngineDeadError, InputError, RequestError
from tilewise.engine_args import EngineArgs
from tilewise.intake.chat import Chat
from tilewise.intake.lora import LoRARequest
from tilewise.intake.request import Request
from tilewise.outputs import RequestOutput
from tilewise.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tilewise.server.admission import Admission, Ticket
from tilewise.server.errors import ApiError, reported
from tilewise.server.options import RequestArgs
from tilewise.server.protocol import ChatBody, CompletionBody, ImageUrl, Part, validate
from tilewise.server.replies import ChatReply, CompletionReply
from tilewise.server.translate import Translator

_LOADING_AT_ONCE = 32  # rows; more would share the bandwidth until each runs out of time
_MOST_FETCHED = 1 << 30  # bytes in the rows that are under way, beyond which no more are fetched


class Worker:
    """An `Answerer` in this process."""

    def __init__(self, engine: EngineArgs, args: AnswerArgs, base: str) -> None:
        self.width = 2 * engine.max_num_seqs * engine.data_parallel_size
        self._args, self._lora = args, LoRARequest(args.lora, 1, args.lora) if args.lora else None
        self._llm = AsyncLLM.from_engine_args(engine.model_copy(update={"enable_lora": True}) if args.lora else engine)
        form = None if args.json_schema is None else StructuredOutputsParams(json=args.json_schema)
        own = {"max_tokens": args.max_tokens, "temperature": args.temperature, "structured_outputs": form}
        self._params = SamplingParams(**self._llm.intake.sampling_defaults | own)
        try:
            self._llm.intake.request("?", self._params, self._lora)  # a bad schema or adapter would fail every row
        except RequestError:
            self._llm.shutdown()
            raise

        # A job waits where a server would refuse.
        unlimited = dict.fromkeys(["max_queued_requests", "max_queued_bytes", "max_image_pixels", "max_n"], sys.maxsize)
        shared = args.model_dump(include=set(RequestArgs.model_fields))
        limits = RequestArgs(**shared, **unlimited, trust_request_chat_template=True)
        self._admission, self._media = Admission(limits), OwnMedia(self._llm.intake, limits, base)
        self._translator = _Translator(self._llm, limits, self._media, self._lora)
        self._loading, self._freed = asyncio.Semaphore(_LOADING_AT_ONCE), asyncio.Event()

    async def __aenter__(self) -> Self:
        await self._media.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._media.__aexit__()
        self._llm.shutdown()

    async def answer(self, row: Row) -> Json:
        try:
            if row.fault:
                raise InputError(f"{row.place}: {row.fault}")
            with self._admission.ticket() as ticket:
                if isinstance(row, Call):
                    return await self._call(row, ticket)
                assert isinstance(row, Question)
                return await self._question(row, ticket)
        except EngineDeadError:  # no fault of the row's, so it gets no line
            raise
        except Exception as error:
            return row.failure(reported(error if isinstance(error, ApiError) else RequestError.wrap(error)))
        finally:
            self._freed.set()

    async def _question(self, row: Question, ticket: Ticket) -> Json:
        prompt, system = row.prompt or self._args.prompt, self._args.system_prompt
        async with self._turn_to_load():
            parts = [Part(image_url=ImageUrl(url=image)) for image in row.images if isinstance(image, str)]
            loaded = iter(await self._media.resolve(parts, ticket))
            images = [{"type": "image", "image": next(loaded) if isinstance(x, str) else x} for x in row.images]
            messages: list[Json] = [{"role": "system", "content": system}] if system else []
            chat = Chat([*messages, {"role": "user", "content": [*images, prompt]}])
            request = await self._translator.prepare(chat, self._params)
        answer = (await self._generate(request)).outputs[0]
        fields = {
            "text": answer.text.strip(),
            "finish_reason": answer.finish_reason,
            "prompt_tokens": len(request.tokens),
            "completion_tokens": len(answer.token_ids),
        }
        if self._args.json_schema is None:
            return row.head() | fields
        if answer.finish_reason == "length":
            message = f"the JSON is cut off after {len(answer.token_ids)} tokens; it needs a job with more --max-tokens"
            return row.failure(ApiError(400, message, code="incomplete_json")) | fields
        # A number beyond a float's range would be written back as Infinity, which is not JSON.
        return row.head() | fields | {"json": json.loads(json.dumps(json.loads(answer.text)), parse_constant=str)}

    async def _call(self, row: Call, ticket: Ticket) -> Json:
        if row.url not in ("/v1/chat/completions", "/v1/completions"):
            raise InputError(f"url is {reprlib.repr(row.url)}; use /v1/chat/completions or /v1/completions")
        fields = row.body
        if isinstance(fields, dict):
            given = self._args.model_dump(include={"max_tokens", "temperature"}, exclude_unset=True)
            fields = given | {name: value for name, value in fields.items() if value is not None}
        body = validate(CompletionBody, fields) if row.url == "/v1/completions" else validate(ChatBody, fields)
        if body.stream:
            raise InputError("stream is not supported in a batch; leave it out")
        try:
            model, tokenizer = self._translator.model(body.model), self._llm.intake.tokenizer
        except ApiError as error:
            raise ApiError(404, f"{error}, or add it to --served-model-name", code=error.code, param="model") from None
        async with self._turn_to_load():
            requests = await self._translator.requests(body, ticket)
        outputs = [await self._generate(request) for request in requests]
        if isinstance(body, ChatBody):
            return row.reply(200, ChatReply(body, model, requests, tokenizer).whole(outputs))
        return row.reply(200, CompletionReply(body, model, requests, tokenizer).whole(outputs))

    @asynccontextmanager
    async def _turn_to_load(self) -> AsyncIterator[None]:
        async with self._loading:
            while self._admission.bytes > _MOST_FETCHED:
                self._freed.clear()
                await self._freed.wait()
            yield

    async def _generate(self, request: Request) -> RequestOutput:
        request.params.output_kind = RequestOutputKind.FINAL_ONLY
        (output,) = [output async for output in self._llm.generate(request)]
        return output


class _Translator(Translator):
    """Gives every request the job's adapter."""

    def __init__(self, llm: AsyncLLM, args: RequestArgs, media: OwnMedia, lora: LoRARequest | None) -> None:
        super().__init__(llm, args, media)
        self._lora = lora

    def adapter(self, model: str | None) -> LoRARequest | None:
        return self._lora
