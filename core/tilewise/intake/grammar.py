"""Structured outputs, through llguidance."""

import json
from collections.abc import Collection
from functools import cached_property
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from tilewise.contract.errors import InputError
from tilewise.sampling_params import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 2**18

# With free whitespace a model can pad for ever, and each space costs a step.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Guide:
    """Where one answer stands in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy())

    def allowed(self) -> NDArray[np.bool_]:  # [vocabulary]
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            raise InputError(f"structured_outputs cannot be followed: {self._matcher.get_error()[:500]}")
        return mask

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():  # under ignore_eos, end tokens go on after the grammar is complete
            self._matcher.consume_token(token)


class Grammars:
    def __init__(self, hf_tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._hf_tokenizer, self._vocabulary, self._end_tokens = hf_tokenizer, vocabulary, sorted(end_tokens)

    def compile(self, params: StructuredOutputsParams) -> Guide:
        try:
            grammar = _grammar(params)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"structured_outputs is not valid: {str(error)[:500]}") from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        guide = Guide(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))
        guide.allowed()  # raises here, at intake, for a grammar that is wrong or too complex
        return guide

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        """It takes up to a second to build, so that waits until it is needed."""
        backend = self._hf_tokenizer.backend_tokenizer
        settings = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        size = max(self._vocabulary, backend.get_vocab_size())
        return llguidance.LLTokenizer(json.dumps(settings), n_vocab=size, eos_token=self._end_tokens)


def _grammar(params: StructuredOutputsParams) -> str:
    schema = {"type": "object"} if params.json_object else params.json_schema
    given = next(value for value in (schema, params.regex, params.choice, params.grammar) if value is not None)
    text = given if isinstance(given, str) else json.dumps(given)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, but the limit is {MAX_GRAMMAR_CHARACTERS}")
    if schema is not None:
        return llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_LAYOUT)
    if params.regex is not None:  # whoever writes \d wants 0 to 9, not every script's digits
        return llguidance.LLMatcher.grammar_from_lark(f"start: /{llguidance.regex_to_lark(text, 'd')}/")
    return llguidance.grammar_from("choice" if params.choice else "grammar", text)
