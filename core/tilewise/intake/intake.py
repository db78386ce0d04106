"""The gate: all that can be known to be wrong with a request is found here, before any model work."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tilewise.contract.checkpoint import Checkpoint
from tilewise.contract.errors import InputError, RequestError
from tilewise.contract.spec import ModelSpec
from tilewise.engine_args import EngineArgs
from tilewise.intake.chat import Chat, ChatTemplate, read_template
from tilewise.intake.grammar import Grammars
from tilewise.intake.lora import Adapter, LoRARequest, open_adapter
from tilewise.intake.planning import PlannedImage, Planner, Scope
from tilewise.intake.prompts import Parsed, Prompt, checked_ids, mark_images, parse
from tilewise.intake.request import PlacedImage, Request, rope_positions
from tilewise.intake.tokenizer import PLACEHOLDER, PromptTokenizer
from tilewise.sampling_params import SamplingParams

_CHARACTERS_PER_TOKEN = 64  # far above any real text; a longer prompt is refused without being tokenized
_GENERATION_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


class Intake:
    """Safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, args: EngineArgs, context: int) -> None:
        self.context = context
        self.hf_tokenizer = spec.processor.hf.tokenizer
        self.placeholder = spec.processor.placeholder
        self.tokenizer = PromptTokenizer(self.hf_tokenizer, self.placeholder)
        self.planner = Planner(spec, args.mm_processor_kwargs)
        self.max_images = args.limit_mm_per_prompt.get("image", 999)
        self._vocabulary, self._args = spec.decoder.vocabulary, args

        source = args.chat_template and read_template(args.chat_template)
        source = source or spec.chat_template or checkpoint.chat_template() or self.hf_tokenizer.chat_template
        self._template_source: str = (source["default"] if isinstance(source, dict) else source) or ""
        self._template = self._compile(self._template_source, {})

        generation = checkpoint.json("generation_config.json")
        ends = generation.get("eos_token_id", spec.decoder.hf.eos_token_id)
        ends = [*(ends if isinstance(ends, list) else [ends]), self.hf_tokenizer.eos_token_id]
        ends += map(spec.processor.hf.token_id, spec.stop_tokens)
        self._end_tokens = frozenset(end for end in ends if end is not None and 0 <= end < self._vocabulary)
        self.grammars = Grammars(self.hf_tokenizer, self._vocabulary, self._end_tokens)
        self.sampling_defaults: dict[str, Any] = {
            name.replace("_new", ""): generation[name]
            for name in _GENERATION_DEFAULTS
            if generation.get(name) is not None and args.generation_config == "auto"
        }

    def request(self, prompt: Prompt | Chat, params: SamplingParams | None, lora: LoRARequest | None = None) -> Request:
        with _failing_alone():
            params = self._checked(SamplingParams(**self.sampling_defaults) if params is None else params)
            parsed = self._render(prompt) if isinstance(prompt, Chat) else parse(prompt)
            scope = Scope.of(parsed.cache_salt, self._adapter(lora))
            self.check_image_count(len(parsed.images))
            images = self.planner.plan(parsed.images, self.planner.options(parsed.options), scope)
            tokens, placed = self._place(self._tokenize(parsed, images), images)
            spellings = (ids for word in params.bad_words for ids in self.tokenizer.spellings(word))
            return Request(
                prompt=parsed.text and self.tokenizer.unescape(parsed.text),
                tokens=tokens,
                images=placed,
                positions=rope_positions(len(tokens), placed),
                scope=scope,
                params=params,
                max_length=min(self.context, len(tokens) + (params.max_tokens or self.context)),
                end_tokens=frozenset() if params.ignore_eos else self._end_tokens,
                bad_words=tuple(ids for ids in spellings if max(ids) < self._vocabulary),  # no other can be drawn
                guide=self.grammars.compile(params.structured_outputs) if params.structured_outputs else None,
            )

    def image(self, item: object, options: dict[str, Any] | None, lora: LoRARequest | None = None) -> PlannedImage:
        """An image to embed, planned as if it were alone in a prompt."""
        with _failing_alone():
            return self.planner.plan([item], self.planner.options(options), Scope.of(None, self._adapter(lora)))[0]

    def check_image_count(self, count: int) -> None:
        if count > self.max_images:
            raise InputError(f"{count} images, but the limit is {self.max_images}; raise limit_mm_per_prompt")

    def _adapter(self, lora: LoRARequest | None) -> Adapter | None:
        if lora is not None and not self._args.enable_lora:
            raise InputError("the request has an adapter, but the engine was started without enable_lora")
        return None if lora is None else open_adapter(lora, self._args.max_lora_rank)

    def _compile(self, source: str, arguments: Mapping[str, Any]) -> ChatTemplate:
        return ChatTemplate(source, arguments, self.hf_tokenizer, self.tokenizer, self.placeholder)

    def _render(self, chat: Chat) -> Parsed:
        template, source = self._template, chat.chat_template or self._template_source
        if not source:
            raise InputError("this checkpoint has no chat template; give one as chat_template")
        if chat.chat_template or chat.chat_template_kwargs:
            self._check_characters(len(repr(chat.chat_template_kwargs)))
            template = self._compile(source, chat.chat_template_kwargs or {})
        return Parsed(*template.render(chat, self._check_characters), chat.mm_processor_kwargs, chat.cache_salt)

    def _tokenize(self, parsed: Parsed, images: Sequence[PlannedImage]) -> list[int]:
        text = parsed.text or ""
        if parsed.ids is not None:
            ids = checked_ids(parsed.ids, self._vocabulary, "prompt_token_ids")
            self._check_length(len(ids), 0)
            marked = mark_images(ids, self.tokenizer.placeholder_ids, [image.plan.tokens for image in images])
            if marked.count(PLACEHOLDER) >= len(images) or len(self.tokenizer.placeholder_ids) == 1:
                return marked
            text = self.tokenizer.decode(ids)  # a placeholder of several tokens may have merged with its neighbours
        self._check_characters(len(text))
        return self.tokenizer.encode(text)

    def _check_characters(self, count: int) -> None:
        if count > _CHARACTERS_PER_TOKEN * self.context:
            raise InputError(
                f"a prompt of {count} characters cannot fit in {self.context} tokens; shorten it or raise max_model_len"
            )

    def _place(self, marked: list[int], images: Sequence[PlannedImage]) -> tuple[list[int], tuple[PlacedImage, ...]]:
        if (placeholders := marked.count(PLACEHOLDER)) != len(images):
            raise InputError(
                f"{len(images)} images, but {placeholders} placeholders; write {self.placeholder} once for each image"
            )
        of_images = sum(len(image.plan.tokens) for image in images)
        self._check_length(len(marked) - placeholders + of_images, of_images)
        tokens: list[int] = []
        placed: list[PlacedImage] = []
        for token in marked:
            if token == PLACEHOLDER:
                placed.append(PlacedImage(images[len(placed)], len(tokens)))
                tokens += placed[-1].image.plan.tokens
            else:
                tokens.append(token)
        if max(tokens) >= self._vocabulary:
            raise InputError(
                f"the prompt holds token {max(tokens)}, but the model has only {self._vocabulary} tokens; "
                "pass the model's own tokenizer"
            )
        return tokens, tuple(placed)

    def _check_length(self, length: int, of_images: int) -> None:
        if length == 0:
            raise InputError("the prompt is empty")
        if length >= self.context:
            share = f" ({of_images} for images)" if of_images else ""
            raise InputError(
                f"the prompt has {length} tokens{share}, but it and its answer must fit in {self.context}; "
                "shorten it or raise max_model_len"
            )

    def _checked(self, params: SamplingParams) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params is a SamplingParams, not {type(params).__name__}")
        checked_ids(params.stop_token_ids, self._vocabulary, "stop_token_ids")
        checked_ids(params.logit_bias or (), self._vocabulary, "logit_bias")
        checked_ids(params.allowed_token_ids or (), self._vocabulary, "allowed_token_ids")
        for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count and count > self._args.max_logprobs:
                raise InputError(f"{name}={count}, but the limit is {self._args.max_logprobs}; raise max_logprobs")
        return params.clone()


@contextmanager
def _failing_alone() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        raise RequestError.wrap(error) from error
