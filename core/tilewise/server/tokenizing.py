"""What a prompt costs, without running it."""

import asyncio

from tilewise.async_llm import AsyncLLM
from tilewise.intake.images import ImageSource
from tilewise.intake.planning import PlannedImage
from tilewise.intake.prompts import checked_ids
from tilewise.intake.tile_boxes import tile_boxes
from tilewise.server.admission import Ticket
from tilewise.server.media import Media
from tilewise.server.protocol import DetokenizeBody, TokenizeBody
from tilewise.server.replies import Json
from tilewise.server.translate import Translator


class Tokenizing:
    def __init__(self, llm: AsyncLLM, translator: Translator, media: Media) -> None:
        self._llm, self._translator, self._media = llm, translator, media

    async def tokenize(self, body: TokenizeBody, ticket: Ticket) -> Json:
        self._translator.model(body.model)
        tokenizer = self._llm.get_tokenizer()
        if body.prompt is None:
            request = await self._translator.prepare(await self._translator.chat(body, ticket), model=body.model)
            tokens = request.tokens
            images = [await self._describe(placed.image, body.return_tile_boxes) for placed in request.images]
        else:
            tokens, images = await self._translator.encode(body.prompt, body.add_special_tokens is not False), []
        return {
            "count": len(tokens),
            "max_model_len": self._llm.max_model_len,
            "tokens": tokens,
            "token_strs": tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None,
            "images": images,
        }

    async def detokenize(self, body: DetokenizeBody) -> Json:
        self._translator.model(body.model)
        tokens = checked_ids(body.tokens, len(self._llm.get_tokenizer()), "tokens")
        return {"prompt": await asyncio.to_thread(self._llm.intake.tokenizer.decode, tokens)}

    async def _describe(self, image: PlannedImage, with_boxes: bool) -> Json:
        size, plan = image.source.size, image.plan
        tiles: list[Json] = [tile._asdict() for tile in plan.tiles]
        if with_boxes and isinstance(image.source, ImageSource):
            boxes = await self._media.heavy(tile_boxes, self._llm.intake.planner.processor, size, plan)
            tiles = [tile | {"box": box} for tile, box in zip(tiles, boxes, strict=True)]
        return {**(size._asdict() if size else {}), "count": len(plan.tokens), "rows": plan.rows, "tiles": tiles}
