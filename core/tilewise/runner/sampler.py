"""From logits to tokens, in vLLM's order: bias, penalties, temperature, min_p, top_k, top_p."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional as F

import tilewise_kernels as kernels
from tilewise.runner.device import upload
from tilewise.sampling_params import SamplingParams


class Draw(NamedTuple):
    params: SamplingParams
    entropy: tuple[int, int]  # the seed, and how many tokens came before; nothing else decides the random numbers
    counts: Mapping[int, int]  # of the answer's tokens
    seen: Sequence[int]  # the distinct tokens of the prompt and the answer
    banned: Collection[int]
    allowed: NDArray[np.bool_] | None = None  # [vocabulary or more], from a grammar


class Scored(NamedTuple):
    """A token. Its log-probability is the model's own, before any sampling setting, and is there only if asked for."""

    token: int
    logprob: float = 0.0
    rank: int = 0
    top: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True, eq=False)
class Scores:
    """Log-probabilities of one token in each row, and of the row's likeliest."""

    ids: Tensor  # [rows, 1 + top]
    logprobs: Tensor  # [rows, 1 + top]
    ranks: Tensor  # [rows]

    @staticmethod
    def of(logits: Tensor, tokens: Tensor, top: int) -> "Scores":
        logprobs = logits.log_softmax(-1)
        ids = torch.cat([tokens[:, None], logprobs.topk(min(top, logits.shape[1])).indices], dim=1)
        chosen = logprobs.gather(1, ids)
        return Scores(ids, chosen, (logprobs > chosen[:, :1]).sum(-1) + 1)

    def fetch(self) -> list[Scored]:
        return [
            Scored(ids[0], logprobs[0], rank, list(zip(ids[1:], logprobs[1:], strict=True)))
            for ids, logprobs, rank in zip(self.ids.tolist(), self.logprobs.tolist(), self.ranks.tolist(), strict=True)
        ]


class Drawn:
    """Tokens on the device, with a copy on its way to the host."""

    def __init__(self, tokens: Tensor, finite: Tensor, scores: Scores | None, scored_rows: list[int]) -> None:
        self.tokens, self._scored_rows = tokens, scored_rows
        self._host = tokens.where(finite, -1).to("cpu", non_blocking=True)
        self._scores = scores and Scores(*(t.to("cpu", non_blocking=True) for t in vars(scores).values()))
        self._copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def fetch(self) -> list[Scored | None]:
        """Waits for these tokens, but not for work launched since. None stands for a row that was not finite."""
        if self._copied:
            self._copied.synchronize()
        scores = dict(zip(self._scored_rows, self._scores.fetch(), strict=True)) if self._scores else {}
        return [None if id_ < 0 else scores.get(row) or Scored(id_) for row, id_ in enumerate(self._host.tolist())]


@torch.inference_mode()
def sample(logits: Tensor, rows: list[int], draws: Sequence[Draw]) -> Drawn:
    """One draw from each of these rows of `logits`, float32 `[rows or more, vocabulary]`, which is left unchanged."""
    logits = _some(logits, rows)
    adjusted = _restrict(_adjust(logits, draws), draws)
    # On a CPU, numpy's search is vectorised and torch's is not.
    tokens = torch.from_numpy(adjusted.numpy().argmax(-1)) if adjusted.is_cpu else adjusted.argmax(-1)
    best = adjusted.gather(1, tokens[:, None])
    if rows := [row for row, draw in enumerate(draws) if not draw.params.greedy]:
        weights = _weights(_some(adjusted, rows) - _some(best, rows), [draws[row].params for row in rows])
        tokens[upload(rows, logits.device)] = _race(weights, [draws[row].entropy for row in rows])
    scores = None
    if rows := [row for row, draw in enumerate(draws) if draw.params.logprobs is not None]:
        top = max(draws[row].params.logprobs or 0 for row in rows)
        scores = Scores.of(_some(logits, rows), _some(tokens, rows), top)
    return Drawn(tokens, best[:, 0].isfinite(), scores, rows)


def _some(values: Tensor, rows: list[int]) -> Tensor:
    """These rows, which are in ascending order."""
    return values if len(rows) == len(values) else values.index_select(0, upload(rows, values.device))


def _adjust(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each setting touches few tokens, so each is a sparse update of the flattened logits."""
    bias, repetition, penalty = _Sparse(), _Sparse(), _Sparse()
    for row, (params, _, counts, seen, banned, _) in enumerate(draws):
        base = row * logits.shape[1]
        if params.logit_bias or banned:
            values = {token: max(-100.0, min(100.0, value)) for token, value in (params.logit_bias or {}).items()}
            values |= dict.fromkeys(banned, -math.inf)
            bias.add(base, list(values), list(values.values()))
        if params.repetition_penalty != 1:
            repetition.add(base, seen, params.repetition_penalty)
        if params.presence_penalty or params.frequency_penalty:
            times = np.fromiter(counts.values(), float)
            penalty.add(base, list(counts), params.presence_penalty + params.frequency_penalty * times)
    if not (bias.places or repetition.places or penalty.places):
        return logits
    flat = logits.flatten().clone()
    bias.apply(flat, torch.add)
    repetition.apply(flat, lambda logit, by: torch.where(logit > 0, logit / by, logit * by))
    penalty.apply(flat, torch.sub)
    return flat.view_as(logits)


class _Sparse:
    def __init__(self) -> None:
        self.places: list[NDArray[np.int64]] = []
        self._values: list[NDArray[np.float64]] = []

    def add(self, base: int, tokens: Sequence[int], values: ArrayLike) -> None:
        self.places.append(np.asarray(tokens, np.int64) + base)
        self._values.append(np.full(len(tokens), values, float))

    def apply(self, flat: Tensor, update: Callable[[Tensor, Tensor], Tensor]) -> None:
        if self.places:
            index = upload(np.concatenate(self.places), flat.device)
            flat[index] = update(flat[index], upload(np.concatenate(self._values), flat.device, torch.float32))


def _restrict(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    rows = [row for row, draw in enumerate(draws) if draw.allowed is not None or draw.params.allowed_token_ids]
    if not rows:
        return logits
    forbidden = np.zeros((len(rows), logits.shape[1]), bool)
    for mask, draw in zip(forbidden, (draws[row] for row in rows), strict=True):
        if draw.params.allowed_token_ids:
            mask[:] = True
            mask[draw.params.allowed_token_ids] = False
        if draw.allowed is not None:
            mask |= ~draw.allowed[: len(mask)]
    index = upload(rows, logits.device)
    return logits.index_put(
        (index,), logits[index].masked_fill_(upload(forbidden, logits.device, torch.bool), -math.inf)
    )


def _weights(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Probabilities relative to the likeliest token's, whose logit is 0; zero where a token is cut off."""
    vocabulary = logits.shape[1]
    settings = [(min(p.temperature, 1e30), p.min_p, p.top_p) for p in params]
    temperature, floor, top_p = upload(settings, logits.device, torch.float32).split(1, dim=1)
    weights = logits.div_(temperature).exp_()
    if any(p.top_k > 0 or p.top_p < 1 for p in params):
        top_k = upload([[p.top_k if 0 < p.top_k < vocabulary else vocabulary] for p in params], logits.device)
        floor = kernels.cutoff(weights, floor, top_k, top_p)
    elif not any(p.min_p for p in params):
        return weights
    return weights.masked_fill_(weights < floor, 0)


def _race(weights: Tensor, entropy: Sequence[tuple[int, int]]) -> Tensor:
    """Draws a group of tokens, then a token in it, each as the winner of a race of exponential clocks.

    Unlike a search of the cumulative sum, a race rarely changes its winner when rounding moves the weights a little.
    In two levels it needs so few random numbers that the host can make them, the same for every device and batch.
    """
    rows, vocabulary = weights.shape
    side = math.isqrt(vocabulary - 1) + 1
    clocks = [np.random.default_rng([seed % 2**64, at]).standard_exponential((2, side), "f") for seed, at in entropy]
    between, within = upload(np.stack(clocks), weights.device, torch.float32).clamp(min=1e-30).unbind(1)
    groups = F.pad(weights, (0, side * side - vocabulary)).view(rows, side, side)
    group = (groups.sum(-1) / between).argmax(-1)
    member = (groups[torch.arange(rows, device=weights.device), group] / within).argmax(-1)
    return (group * side + member).clamp(max=vocabulary - 1)  # a row of NaN may choose the padding
