"""One answer to a request: what the runner needs to continue it, and what each new token means for it."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from tilewise.engine.detokenizer import Detokenizer
from tilewise.engine.scheduler import Chunk
from tilewise.engine.sequence import Sequence, Span
from tilewise.engine.speculation import Drafter
from tilewise.intake.request import Request
from tilewise.intake.tokenizer import PromptTokenizer
from tilewise.outputs import CompletionOutput, Logprob
from tilewise.runner.sampler import Draw, Scored
from tilewise.runner.step import Piece, Rows


class Generation(Sequence):
    def __init__(self, request_id: str, request: Request, index: int, seed: int, tokenizer: PromptTokenizer) -> None:
        params = request.params
        scores_prompt = params.prompt_logprobs is not None and index == 0
        spans = tuple(Span(p.places[0], p.places[-1] + 1, p.image.key) for p in request.images)
        salt, adapter = request.scope.salt, request.scope.adapter
        super().__init__(
            list(request.tokens),
            spans,
            salt,
            request.max_length,
            reads_cache=not scores_prompt,
            adapter=adapter.key if adapter else None,
        )
        self._shift = 0 if request.positions is None else int(request.positions.max()) + 1 - self.prompt_length
        self._drafter: Drafter | None = None
        self.request_id, self.request, self.index = request_id, request, index
        self.finished = False
        self.pending_token: Tensor | None = None
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._unscored: list[int] = []
        if scores_prompt:
            self.prompt_logprobs = [None] * self.prompt_length
            rows = {position for placed in request.images for position in placed.places}
            self._unscored = [position for position in range(1, self.prompt_length) if position not in rows]
        self._seed, self._tokenizer = seed, tokenizer
        self._detokenizer = Detokenizer(tokenizer, request.tokens, params)
        self._stop_tokens = request.end_tokens.union(params.stop_token_ids)
        self._counts: Counter[int] = Counter()
        self._seen = array("q", set(request.tokens) if params.repetition_penalty != 1 else ())
        self._cumulative_logprob = 0.0
        self._guide = request.guide and request.guide.copy()

    def piece(self, chunk: Chunk["Generation"], ready: Mapping[bytes, Tensor]) -> Piece:
        """The runner's input for a chunk."""
        start, end, request = chunk.start, chunk.end, self.request
        piece = partial(
            Piece,
            self.tokens[start:end] + self.draft[: chunk.drafted],
            start,
            self.table,
            logits=(end == self.length) + chunk.drafted,
            adapter=request.scope.adapter,
            shift=self._shift,
        )
        if start >= self.prompt_length:
            return piece(pending=self.pending_token if end > len(self.tokens) else None)
        rows = []
        for placed in self.request.images:
            first, past = bisect_left(placed.places, start), bisect_left(placed.places, end)
            if first < past:
                rows.append(Rows(ready[placed.image.key][first:past], placed.places[first:past]))
        # The logits at a position score the token after it.
        scored = self._unscored[bisect_left(self._unscored, start + 1) : bisect_left(self._unscored, end + 1)]
        targets = {position - 1: self.tokens[position] for position in scored}
        positions = None if request.positions is None else request.positions[start:end]
        return piece(positions=positions, rows=rows, targets=targets, top=request.params.prompt_logprobs or 0)

    def score_prompt(self, scores: Mapping[int, Scored]) -> None:
        if self.prompt_logprobs is not None:
            for position, scored in scores.items():
                self.prompt_logprobs[position + 1] = self._logprobs(scored, self.request.params.prompt_logprobs)

    def guess(self, most: int) -> None:
        if self.computed >= self.prompt_length:
            self._drafter = self._drafter or Drafter(most)
            self.draft = self._drafter.draft(self.tokens)

    def confirm(self, chunk: Chunk["Generation"]) -> Chunk["Generation"] | None:
        """The chunk's first guessed token as a chunk of its own, if it is the one that was just drawn."""
        draft, self.draft = self.draft, []
        if not (chunk.drafted and draft) or self.finished or self.tokens[-1] != draft[0]:
            return None
        self.draft = draft[1:]
        return Chunk(self, chunk.end, chunk.end + 1, chunk.drafted - 1)

    def draw(self) -> Draw:
        params, drawn = self.request.params, len(self.tokens) - self.prompt_length
        banned = [*self._stop_tokens] if drawn < params.min_tokens else []
        for *beginning, last in self.request.bad_words:
            if len(beginning) <= drawn and self.tokens[len(self.tokens) - len(beginning) :] == beginning:
                banned.append(last)
        allowed = self._guide.allowed() if self._guide else None
        return Draw(params, (self._seed, drawn), self._counts, self._seen, banned, allowed)

    def accept(self, scored: Scored) -> CompletionOutput:
        """Takes the next token, and returns what it adds to the answer."""
        params, token = self.request.params, scored.token
        self.tokens.append(token)
        self.pending, self.pending_token = False, None
        self._counts[token] += 1
        if self._seen and self._counts[token] == 1 and token not in self._seen:
            self._seen.append(token)
        if self._guide:
            self._guide.accept(token)
        delta = CompletionOutput(self.index, token_ids=[token])
        if params.logprobs is not None:
            self._cumulative_logprob += scored.logprob
            delta.logprobs = [self._logprobs(scored, params.logprobs)]
            delta.cumulative_logprob = self._cumulative_logprob

        if token in self._stop_tokens:
            delta.finish_reason, delta.stop_reason = "stop", None if token in self.request.end_tokens else token
            if params.include_stop_str_in_output:
                self._detokenizer.add(token, may_stop=False)
        elif stop := self._detokenizer.add(token, may_stop=len(self.tokens) - self.prompt_length > params.min_tokens):
            delta.finish_reason, delta.stop_reason = "stop", stop
        elif len(self.tokens) >= self.max_length:
            delta.finish_reason = "length"
        self.finished = delta.finished()
        delta.text = self._detokenizer.release(final=self.finished)
        return delta

    def start_over(self) -> None:
        """Drops the draw that is under way, and shares no other's blocks from now on."""
        self.reads_cache, self.pending, self.pending_token, self.draft = False, False, None, []

    def abort(self) -> CompletionOutput:
        self.finished = True
        delta = CompletionOutput(self.index, self._detokenizer.release(final=True), finish_reason="abort")
        if self.request.params.logprobs is not None:
            delta.logprobs, delta.cumulative_logprob = [], self._cumulative_logprob
        return delta

    def _logprobs(self, scored: Scored, count: int | None) -> dict[int, Logprob]:
        ranked = {scored.token: (scored.logprob, scored.rank)}
        ranked |= {token: (logprob, rank) for rank, (token, logprob) in enumerate(scored.top[:count], 1)}
        return {token: Logprob(*entry, self._tokenizer.decode([token])) for token, entry in ranked.items()}
