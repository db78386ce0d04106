"""Messages to a prompt, through the model's chat template."""

import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from tilewise.contract.errors import InputError
from tilewise.intake.embeddings import split_images
from tilewise.intake.planning import LowDetail
from tilewise.intake.tokenizer import PromptTokenizer

type Messages = Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_IMAGE_KEYS = {  # a part's type -> the keys that may hold its image, as OpenAI, vLLM and transformers write them
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image_embeds": ("image_embeds",),
    "image": ("image", "url", "path"),
}


@dataclass(frozen=True)
class Chat:
    """A conversation, with vLLM's arguments to `chat`."""

    messages: Messages
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    cache_salt: str | None = None

    @staticmethod
    def of(messages: Messages, options: Mapping[str, Any]) -> "Chat":
        given = {name: value for name, value in options.items() if value is not None}
        given.pop("chat_template_content_format", None)  # the template is probed instead
        if unknown := given.keys() - Chat.__annotations__.keys():
            raise InputError(f"{', '.join(sorted(unknown))} is not supported in chat")
        return Chat(messages, **given)


@dataclass(frozen=True)
class _Message:
    role: str
    parts: tuple[str | None, ...]  # text, or None for an image
    marked: bool = False  # its own text says where the images go


def read_template(template: str | Path) -> str:
    if isinstance(template, str) and "{" in template and not os.path.isfile(template):  # noqa: PTH113 (any length)
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"chat_template is neither Jinja text nor a UTF-8 file: {error}") from error


class ChatTemplate:
    """Templates take a message's content as a string, as parts, or both. Rendering a probe tells which."""

    def __init__(
        self, source: str, arguments: Mapping[str, Any], hf_tokenizer: Any, tokenizer: PromptTokenizer, placeholder: str
    ) -> None:
        self._source, self._hf_tokenizer = source, hf_tokenizer
        self._tokenizer, self._placeholder = tokenizer, placeholder
        self._arguments = {name: self._escaped(value) for name, value in arguments.items()}

    def render(self, chat: Chat, check_characters: Callable[[int], None]) -> tuple[str, list[object]]:
        """The prompt, with users' text escaped, and its images in order."""
        if not isinstance(chat.messages, list | tuple) or not chat.messages:
            raise InputError(f"a conversation is a list of one or more messages, not {reprlib.repr(chat.messages)}")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise InputError("continue_final_message needs add_generation_prompt=False")
        images: list[object] = []
        messages = [self._parse(message, images) for message in chat.messages]
        # Before the text is escaped, which is slow and can make it many times as long.
        check_characters(sum(len(part) for message in messages for part in message.parts if part))
        conversation = [{"role": message.role, "content": self._content(message)} for message in messages]
        try:
            return self._apply(conversation, chat), images
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template refuses these messages: {error}") from error

    def _parse(self, message: object, images: list[object]) -> _Message:
        if not isinstance(message, Mapping):
            raise InputError(f"a message is a dict with a role and content, not {reprlib.repr(message)}")
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or role not in _ROLES:
            raise InputError(f"a message's role is {reprlib.repr(role)}, but must be one of {', '.join(_ROLES)}")
        if message.get("tool_calls"):
            raise InputError("tool_calls are not supported")
        parts: list[str | None] = []
        for part in content if isinstance(content, list | tuple) else [content]:
            text, found = _read_part(part)
            parts += [None] * len(found) if text is None else [text]
            images += found

        texts = [part for part in parts if part is not None]
        marked = 0 < sum(text.count(self._placeholder) for text in texts) == parts.count(None)
        if marked:
            parts = [piece for text in texts for piece in self._split_at_placeholders(text)]
        return _Message(_ROLES[role], tuple(parts), marked)

    def _split_at_placeholders(self, text: str) -> list[str | None]:
        first, *rest = text.split(self._placeholder)
        return [piece for piece in [first, *(p for after in rest for p in (None, after))] if piece != ""]

    def _content(self, message: _Message) -> str | list[dict[str, str]]:
        """The message in a form that this template renders with its parts in order."""
        parts = tuple(part and self._tokenizer.escape(part) for part in message.parts)
        if self._takes_strings and (self._between_parts is None or (len(parts) == 1 and parts[0] is not None)):
            return self._joined(parts, marked=message.marked)
        # Some templates move a message's images to its front, as the model was trained. That is right unless the
        # images' places among the text carry meaning.
        interleaved = len(list(groupby(parts, type))) > 2
        moved = self._reorders if message.marked else interleaved and self._reorders_interleaved
        if self._between_parts is None or moved:
            parts = (self._joined(parts, marked=message.marked),)
        elif message.marked:  # the template writes this after each image by itself
            parts = tuple(
                part.removeprefix(self._between_parts) if part and before is None else part
                for before, part in zip(("", *parts), parts, strict=False)
            )
        return _as_parts(parts or ("",))

    def _joined(self, parts: Sequence[str | None], *, marked: bool) -> str:
        pieces = (self._placeholder if part is None else part for part in parts)
        return ("" if marked else "\n").join(pieces)

    @cached_property
    def _takes_strings(self) -> bool:
        return "PROBE" in self._probe("PROBE")

    @cached_property
    def _between_parts(self) -> str | None:
        """What the template writes between an image and the text after it; None if it does not take parts."""
        _, image, after = self._probe(_as_parts((None, "PROBE"))).partition(self._placeholder)
        return after.partition("PROBE")[0] if image and "PROBE" in after else None

    @cached_property
    def _reorders(self) -> bool:
        return "PROBE" in self._probe(_as_parts(("PROBE", None))).partition(self._placeholder)[2]

    @cached_property
    def _reorders_interleaved(self) -> bool:
        """Mistral's format moves an image only if it is the last part."""
        return "PROBE" in self._probe(_as_parts(("PROBE", None, "after"))).partition(self._placeholder)[2]

    def _probe(self, content: object) -> str:
        try:
            return self._apply([{"role": "user", "content": content}], Chat([]))
        except Exception:
            return ""

    def _apply(self, conversation: list[dict[str, Any]], chat: Chat) -> str:
        """transformers renders in Jinja's sandbox."""
        return self._hf_tokenizer.apply_chat_template(
            conversation,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            **self._arguments,
        )

    def _escaped(self, value: object) -> object:
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item) for item in value]
        return self._tokenizer.escape(value) if isinstance(value, str) else value


def _as_parts(parts: Sequence[str | None]) -> list[dict[str, str]]:
    return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]


def _read_part(part: object) -> tuple[str | None, list[object]]:
    """A part's text, or its images."""
    if isinstance(part, str):
        return part, []
    if not isinstance(part, Mapping):
        raise InputError(f"a message's content is text or a list of parts, not {reprlib.repr(part)}")
    kind = str(part.get("type") or next(iter(part), None))
    if kind in ("text", "input_text"):
        if not isinstance(part.get("text"), str):
            raise InputError(f"a text part needs a string under 'text', not {reprlib.repr(part.get('text'))}")
        return part["text"], []
    if kind not in _IMAGE_KEYS:
        raise InputError(f"a part of type {reprlib.repr(kind)} is not supported; use text or {', '.join(_IMAGE_KEYS)}")
    image = next((part[key] for key in _IMAGE_KEYS[kind] if part.get(key) is not None), None)
    detail = part.get("detail")
    if kind == "image_url" and isinstance(image, Mapping):
        detail = image.get("detail", detail)
        image = image.get("url")
    if image is None:
        raise InputError(f"a part of type {kind} needs its image under {' or '.join(_IMAGE_KEYS[kind])}")
    return None, [LowDetail(image)] if detail == "low" else split_images(image)
