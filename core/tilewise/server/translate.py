"""From OpenAI request bodies to requests that have passed intake."""

import reprlib
from functools import partial
from typing import Any

from tilewise.async_llm import AsyncLLM
from tilewise.contract.errors import InputError
from tilewise.intake.chat import Chat
from tilewise.intake.images import ImageSource
from tilewise.intake.lora import LoRARequest
from tilewise.intake.prompts import Prompt
from tilewise.intake.request import Request
from tilewise.sampling_params import SamplingParams
from tilewise.server.admission import Ticket
from tilewise.server.errors import ApiError
from tilewise.server.media import Media
from tilewise.server.options import RequestArgs
from tilewise.server.protocol import ChatBody, CompletionBody, Conversation, Part
from tilewise.server.sampling import sampling_params

_MAX_CHARACTERS = 2_000_000


class Translator:
    def __init__(self, llm: AsyncLLM, args: RequestArgs, media: Media) -> None:
        self._llm, self._args, self._media = llm, args, media
        base = args.served_model_name or [str(llm.args.model)]
        self._adapters = {name: LoRARequest(name, 1, path) for name, path in args.adapters().items()}
        self.model_names = [*base, *self._adapters]
        if len(set(self.model_names)) < len(self.model_names):
            raise ValueError(f"two models have one name among {', '.join(self.model_names)}")

    def model(self, name: str | None) -> str:
        """The name under which a request for `name` is answered."""
        if name and name not in self.model_names:
            message = f"the model {reprlib.repr(name)} is not served here; use {' or '.join(self.model_names)}"
            raise ApiError(404, message, code="model_not_found", param="model")
        return name if name in self._adapters else self.model_names[0]

    def adapter(self, model: str | None) -> LoRARequest | None:
        return self._adapters.get(model or "")

    async def requests(self, body: ChatBody | CompletionBody, ticket: Ticket) -> list[Request]:
        """One for each prompt."""
        params = sampling_params(body, self._llm.intake.sampling_defaults)
        if isinstance(body, ChatBody):
            self._check_answers(params.n)
            return [await self.prepare(await self.chat(body, ticket), params, body.model)]
        prompts = _prompts(body)
        self._check_answers(params.n * len(prompts))
        return [await self.prepare(await self._prompt(prompt, body), params, body.model) for prompt in prompts]

    async def chat(self, body: Conversation, ticket: Ticket) -> Chat:
        """Every message is built anew, so nothing reaches intake that was not checked here."""
        if body.chat_template is not None and not self._args.trust_request_chat_template:
            raise InputError("chat_template is not accepted; leave it out or set --trust-request-chat-template")
        parts = [part for message in body.messages for part in message.content if part.text is None]
        images = iter(await self._media.resolve(parts, ticket))

        def rebuilt(part: Part) -> Any:
            return {"type": "image", "image": next(images)} if part.text is None else part.text

        return Chat(
            [{"role": message.role, "content": [*map(rebuilt, message.content)] or ""} for message in body.messages],
            chat_template=body.chat_template,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=body.chat_template_kwargs,
            mm_processor_kwargs=body.mm_processor_kwargs,
            cache_salt=body.cache_salt,
        )

    async def prepare(
        self, prompt: Prompt | Chat, params: SamplingParams | None = None, model: str | None = None
    ) -> Request:
        request = await self._llm.prepare(prompt, params, self.adapter(model))
        for placed in request.images:
            if isinstance(placed.image.source, ImageSource):
                self._media.check_size(placed.image.source.size)
        return request

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Unlike intake, this takes a text that is too long for the model."""
        if len(text) > _MAX_CHARACTERS:
            raise InputError(
                f"a prompt of {len(text):,} characters, but the limit is {_MAX_CHARACTERS:,}; send it in parts"
            )
        # Not through the back end, which truncates and pads as it did when the tokenizer was saved.
        encode = partial(self._llm.get_tokenizer().encode, add_special_tokens=add_special_tokens, verbose=False)
        return await self._media.heavy(encode, text)

    def _check_answers(self, count: int) -> None:
        if count > self._args.max_n:
            message = f"{count} answers, but the limit is {self._args.max_n}; lower n or raise --max-n"
            raise ApiError(400, message, param="n")

    async def _prompt(self, given: str | list[int], body: CompletionBody) -> Prompt:
        if isinstance(given, str) and body.add_special_tokens:
            return {"prompt": given, "cache_salt": body.cache_salt}
        tokens = await self.encode(given, add_special_tokens=False) if isinstance(given, str) else given
        return {"prompt_token_ids": tokens, "cache_salt": body.cache_salt}


def _prompts(body: CompletionBody) -> list[str | list[int]]:
    given: Any = body.prompt
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    return given if several else [given]
