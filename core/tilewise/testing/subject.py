"""A checkpoint under test, with its engine and its reference."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tilewise.contract import Checkpoint, ImagePlan, ModelSpec, Options, Slot
from tilewise.intake.planning import Planner
from tilewise.intake.tokenizer import PromptTokenizer
from tilewise.llm import LLM
from tilewise.plugins import registry
from tilewise.runner.runner import Runner
from tilewise.sampling_params import SamplingParams
from tilewise.testing.cases import Case
from tilewise.testing.reference import Reference, TransformersReference
from tilewise.testing.verdicts import NotChecked

_CONTEXT = 16384
_ALTERNATIVES = 20
_ANSWER = {torch.float32: 4, torch.bfloat16: 24}  # rounding errors are compared by their mean, which takes more
_TEXT = 64


@dataclass(frozen=True, eq=False)
class Answer:
    """A greedy answer, with the likeliest tokens at each of its steps."""

    prompt: list[int]
    tokens: list[int]
    likeliest: Tensor  # [len(tokens), alternatives]
    logprobs: Tensor  # float32, of the same shape


class Subject:
    """Everything loads when a check first needs it, and only once.

    `reference` is transformers on the same checkpoint by default, if it has the model. `options` are the
    `mm_processor_kwargs` to try, each at least once. `examples` is the number of prompts for each law, by default
    `TILEWISE_EXAMPLES` or 2. Prompts that cost at most `patches` are preferred. `engine` goes to `LLM`.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        reference: Reference | Literal["transformers"] | None = "transformers",
        options: Sequence[Mapping[str, Any]] = ({},),
        examples: int | None = None,
        patches: int = 16384,
        engine: Mapping[str, Any] | None = None,
    ) -> None:
        self.examples = int(os.environ.get("TILEWISE_EXAMPLES", 2)) if examples is None else examples
        if self.examples < 1 or not options:
            raise ValueError(f"{self.examples} examples and {len(options)} option sets; give at least one of each")
        self._settings = dict(engine or {})
        self._defaults = self._settings.pop("mm_processor_kwargs", None) or {}
        self.options = [{**self._defaults, **each} for each in options]
        self.patches = patches
        source = {name: self._settings.get(name) for name in ("revision", "tokenizer", "download_dir")}
        self.checkpoint = Checkpoint.open(model, **source)
        self.reference: Reference | None = None
        if not isinstance(reference, str):
            self.reference = reference
        elif self.checkpoint.config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            self.reference = TransformersReference(self.checkpoint)
        self._engines: dict[tuple[torch.dtype, str], LLM] = {}

    @cached_property
    def spec(self) -> ModelSpec:
        return registry().claim(self.checkpoint)

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.spec.processor.hf.tokenizer, self.spec.processor.placeholder)

    @cached_property
    def context(self) -> int:
        return self._settings.get("max_model_len") or min(_CONTEXT, self.spec.decoder.default_context)

    def llm(self, options: Mapping[str, Any] | None = None, dtype: torch.dtype = torch.float32) -> LLM:
        """The engine, with caches off. Options that cost more than the checkpoint's own get an engine of their own."""
        asked, usual = Planner(self.spec, options), self._planner
        costlier = asked.most_patches > usual.most_patches or asked.largest_tile > usual.largest_tile
        defaults = dict(options) if options and costlier else None
        key = (dtype, repr(defaults))
        if key not in self._engines:
            small = {"max_model_len": self.context, "max_num_seqs": 8, "num_gpu_blocks_override": self.context // 8 + 8}
            fixed = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0, "max_logprobs": _ALTERNATIVES}
            settings = small | self._settings | fixed | {"dtype": dtype, "mm_processor_kwargs": defaults}
            self._engines[key] = LLM(self.checkpoint.name, **settings)
        return self._engines[key]

    def needed_reference(self) -> Reference:
        if self.reference is None:
            raise NotChecked(f"there is no reference for {self.checkpoint.name}")
        return self.reference

    def fits(self, case: Case) -> bool:
        """Whether the context holds the case's images, its text and an answer."""
        return sum(len(plan.tokens) for plan in self.plans(case)) + _TEXT <= self.context

    def runner(self) -> Runner:
        """The engine's own. Which tiles share a step depends on its threads' timing, and the laws must choose."""
        return self.llm()._engine._runner

    def parsed(self, options: Mapping[str, Any]) -> Options:
        return self._planner.options(options)

    def plans(self, case: Case) -> list[ImagePlan]:
        options, count = self.parsed(case.options), len(case.sizes)
        return [self.spec.processor.plan(size, Slot(at, count, options)) for at, size in enumerate(case.sizes)]

    def tiles(self, case: Case) -> list[list[Tensor]]:
        return [self.spec.processor.tiles(*pair) for pair in zip(case.images(), self.plans(case), strict=True)]

    def answer(self, case: Case, images: Sequence[object] | None = None, dtype: torch.dtype = torch.float32) -> Answer:
        """`images` stand in for the case's own."""
        prompt: Any = {
            "prompt": case.text(self.spec.processor.placeholder),
            "multi_modal_data": {"image": case.images() if images is None else list(images)},
            "mm_processor_kwargs": case.options,
        }
        # Fed back to a reference, a row token would be taken for one more row of the image.
        banned = {plan.row_token: -100.0 for plan in self.plans(case)}
        params = SamplingParams(
            temperature=0, max_tokens=_ANSWER[dtype], ignore_eos=True, logprobs=_ALTERNATIVES, logit_bias=banned
        )
        [output] = self.llm(case.options, dtype).generate([prompt], params, use_tqdm=False)
        completion = output.outputs[0]
        steps = [
            sorted(((entry.logprob, token) for token, entry in step.items()), reverse=True)[:_ALTERNATIVES]
            for step in completion.logprobs or []
        ]
        return Answer(
            output.prompt_token_ids,
            completion.token_ids,
            torch.tensor([[token for _, token in step] for step in steps]),
            torch.tensor([[logprob for logprob, _ in step] for step in steps]),
        )

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.spec, None)
