"""From the engine's outputs to OpenAI response bodies, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewise.intake.request import Request
from tilewise.intake.tokenizer import PromptTokenizer
from tilewise.outputs import CompletionOutput, Logprob, RequestOutput
from tilewise.server.protocol import ChatBody, CompletionBody

type Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply[BodyT: (ChatBody, CompletionBody)](ABC):
    """The answer to one body. Call `whole` once, or `chunks` for each delta and then `last_chunks`."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: BodyT, model: str, requests: Sequence[Request], tokenizer: PromptTokenizer) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.requests = requests
        self._body: BodyT = body
        self._tokenizer = tokenizer
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._generated, self._cached = 0, [0] * len(requests)
        self._begun: set[int] = set()

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """From one finished output for each request."""
        choices = [choice for prompt, output in enumerate(outputs) for choice in self._choices(prompt, output)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, prompt: int, delta: RequestOutput) -> list[Json]:
        choices, options = list(self._choices(prompt, delta)), self._body.stream_options
        usage = {"usage": self._usage() if options.continuous_usage_stats else None} if options.include_usage else {}
        return [{**self._head, "object": self.chunk_object, "choices": [choice], **usage} for choice in choices]

    def last_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [{**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}]

    @abstractmethod
    def _content(self, index: int, output: RequestOutput, answer: CompletionOutput, *, first: bool) -> Json:
        """The fields of a choice that differ between the endpoints."""

    def _choices(self, prompt: int, output: RequestOutput) -> Iterator[Json]:
        self._cached[prompt] = output.num_cached_tokens
        for answer in output.outputs:
            index = prompt * self._body.n + answer.index
            first = index not in self._begun
            self._begun.add(index)
            self._generated += len(answer.token_ids)
            choice = {"index": index, **self._content(index, output, answer, first=first)}
            choice |= {"finish_reason": answer.finish_reason, "stop_reason": answer.stop_reason}
            if self._body.return_token_ids:
                choice["token_ids"] = answer.token_ids
            yield choice

    def _prompt_fields(self, output: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": output.prompt_token_ids} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [
                scores and {str(token): vars(score) | {"logprob": _finite(score)} for token, score in scores.items()}
                for scores in output.prompt_logprobs or []
            ]
        return fields

    def _token_text(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_bytes(token).decode(errors="replace")

    def _usage(self) -> Json:
        prompt = sum(len(request.tokens) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached)},
        }


class ChatReply(Reply[ChatBody]):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        return super().whole(outputs) | self._prompt_fields(outputs[0])

    def chunks(self, prompt: int, delta: RequestOutput) -> list[Json]:
        extra = {} if self._begun else self._prompt_fields(delta)
        first, *rest = super().chunks(prompt, delta)
        return [first | extra, *rest]

    def _content(self, index: int, output: RequestOutput, answer: CompletionOutput, *, first: bool) -> Json:
        logprobs = None
        if answer.logprobs is not None:
            logprobs = {"content": list(map(self._scored, answer.token_ids, answer.logprobs))}
        message = {"role": "assistant", "content": answer.text} if first else {"content": answer.text}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _scored(self, token: int, scores: Mapping[int, Logprob]) -> Json:
        def entry(each: int) -> Json:
            data = list(self._tokenizer.token_bytes(each))
            return {"token": self._token_text(each), "logprob": _finite(scores[each]), "bytes": data}

        likeliest = sorted(scores, key=lambda each: scores[each].rank)[: self._body.top_logprobs]
        return entry(token) | {"top_logprobs": list(map(entry, likeliest))}


class CompletionReply(Reply[CompletionBody]):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, body: CompletionBody, model: str, requests: Sequence[Request], tokenizer: PromptTokenizer
    ) -> None:
        super().__init__(body, model, requests, tokenizer)
        self._offsets: Counter[int] = Counter()

    def _choices(self, prompt: int, output: RequestOutput) -> Iterator[Json]:
        if self._body.only_scores:  # the engine has drawn one token, which nobody asked for
            output = output.copy()
            output.outputs = [CompletionOutput(answer.index, finish_reason="length") for answer in output.outputs]
        return super()._choices(prompt, output)

    def _content(self, index: int, output: RequestOutput, answer: CompletionOutput, *, first: bool) -> Json:
        text, tokens = answer.text, answer.token_ids
        scores: Sequence[Mapping[int, Logprob] | None] = answer.logprobs or []
        if self._body.echo and first:
            text = (output.prompt or self._tokenizer.decode(output.prompt_token_ids)) + text
            tokens, scores = output.prompt_token_ids + tokens, [*(output.prompt_logprobs or []), *scores]
        logprobs = None if self._body.logprobs is None else self._logprobs(index, tokens, scores)
        return {"text": text, "logprobs": logprobs, **(self._prompt_fields(output) if first else {})}

    def _logprobs(self, index: int, tokens: list[int], scores: Sequence[Mapping[int, Logprob] | None]) -> Json:
        texts, offsets = list(map(self._token_text, tokens)), []
        for text in texts:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return {
            "tokens": texts,
            "text_offset": offsets,
            "token_logprobs": [each and _finite(each[token]) for token, each in zip(tokens, scores, strict=True)],
            "top_logprobs": [
                each and {self._token_text(token): _finite(score) for token, score in each.items()} for each in scores
            ],
        }


def _finite(score: Logprob) -> float:
    return max(score.logprob, _LEAST_LOGPROB)
