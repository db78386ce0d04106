"""The forms of a raw prompt, and where its images go."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from tilewise.contract.errors import InputError
from tilewise.intake.embeddings import split_images
from tilewise.intake.tokenizer import PLACEHOLDER


class _Extras(TypedDict):
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]
    cache_salt: NotRequired[str | None]


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: Sequence[int]


type Prompt = str | TextPrompt | TokensPrompt

_KEYS = ("prompt", "prompt_token_ids", *_Extras.__annotations__)


@dataclass(frozen=True)
class Parsed:
    """A raw prompt or a rendered chat."""

    text: str | None
    images: Sequence[object]
    options: Mapping[str, Any] | None
    cache_salt: str | None
    ids: Sequence[int] | None = None  # in place of the text


def parse(prompt: object) -> Parsed:
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(fields, Mapping):
        raise InputError(f"a prompt is a string or a dict, not {reprlib.repr(prompt)}")
    if unknown := [key for key in fields if key not in _KEYS]:
        raise InputError(f"{reprlib.repr(unknown)} is not supported; a prompt takes {', '.join(_KEYS)}")
    if fields.get("prompt_token_ids") is None and not isinstance(fields.get("prompt"), str):
        raise InputError("a prompt needs text under 'prompt' or ids under 'prompt_token_ids'")
    data = fields.get("multi_modal_data") or {}
    if not isinstance(data, Mapping) or not data.keys() <= {"image"}:
        given = list(data) if isinstance(data, Mapping) else type(data).__name__
        raise InputError(f"multi_modal_data is a dict whose only key is 'image', not {reprlib.repr(given)}")
    text, images = fields.get("prompt"), split_images(data.get("image"))
    if not isinstance(text, str | None):
        raise InputError(f"'prompt' is text, not {reprlib.repr(text)}")
    return Parsed(text, images, *map(fields.get, ("mm_processor_kwargs", "cache_salt", "prompt_token_ids")))


def checked_ids(ids: Any, vocabulary: int, name: str) -> list[int]:
    try:
        whole = [operator.index(id_) for id_ in ids]
    except TypeError:
        raise InputError(f"{name} must be a list of whole numbers, not {reprlib.repr(ids)}") from None
    for id_ in whole:
        if not 0 <= id_ < vocabulary:
            raise InputError(f"{name} holds {id_}, but token ids run from 0 to {vocabulary - 1}")
    return whole


def mark_images(ids: list[int], placeholder: Sequence[int], expansions: Sequence[Sequence[int]]) -> list[int]:
    """Puts `PLACEHOLDER` where token ids hold an image, either as its placeholder or already expanded."""
    expanded = _replace(ids, expansions)
    if expansions and expanded.count(PLACEHOLDER) == len(expansions):
        ids = expanded
    return _replace(ids, [placeholder] * len(ids))


def _replace(ids: list[int], runs: Sequence[Sequence[int]]) -> list[int]:
    """Replaces each of the runs in turn, until one is not found."""
    marked, at, found = [], 0, 0
    while at < len(ids):
        run = runs[found] if found < len(runs) else ()
        if run and ids[at] == run[0] and ids[at : at + len(run)] == list(run):
            marked.append(PLACEHOLDER)
            at, found = at + len(run), found + 1
        else:
            marked.append(ids[at])
            at += 1
    return marked
