"""What `LLM` and `AsyncLLM` have in common."""

from typing import Any, Self

from tilewise.engine_args import EngineArgs
from tilewise.intake.intake import Intake
from tilewise.sampling_params import SamplingParams


class Frontend:
    def __init__(self, args: EngineArgs, intake: Intake) -> None:
        self.args, self.intake = args, intake

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**dict(engine_args))

    @property
    def max_model_len(self) -> int:
        return self.intake.context

    def get_tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer."""
        return self.intake.hf_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request gets when it brings none."""
        return SamplingParams(**self.intake.sampling_defaults)
