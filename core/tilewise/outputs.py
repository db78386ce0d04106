"""What a request returns, with vLLM's names."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself first, then the likeliest
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_reason: int | str | None = None  # the stop string or stop token; None for the model's own end

    def finished(self) -> bool:
        return self.finish_reason is not None

    def copy(self) -> "CompletionOutput":
        logprobs = None if self.logprobs is None else list(self.logprobs)
        return replace(self, token_ids=list(self.token_ids), logprobs=logprobs)

    def extend(self, delta: "CompletionOutput") -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        if self.logprobs is not None:
            self.logprobs += delta.logprobs or []
        self.cumulative_logprob = delta.cumulative_logprob
        self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]  # with each placeholder replaced by its image's tokens
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token and for image rows
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int

    def copy(self) -> "RequestOutput":
        return replace(self, outputs=[completion.copy() for completion in self.outputs])

    def extend(self, delta: "RequestOutput") -> None:
        """Takes in what the same request produced next."""
        for completion in delta.outputs:
            at = bisect_left(self.outputs, completion.index, key=lambda earlier: earlier.index)
            if at < len(self.outputs) and self.outputs[at].index == completion.index:
                self.outputs[at].extend(completion)
            else:
                self.outputs.insert(at, completion.copy())
        self.prompt_logprobs, self.num_cached_tokens = delta.prompt_logprobs, delta.num_cached_tokens
        self.finished = delta.finished
