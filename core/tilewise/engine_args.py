"""The engine's options, declared once for Python and the command line."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from tilewise.validation import explained, without_harmless

if TYPE_CHECKING:
    from tilewise.contract.checkpoint import Checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


SWITCH = (True, False)

# vLLM's options that change nothing here: with any value (None), or with one of those listed.
HARMLESS: dict[str, tuple[object, ...] | None] = {
    **dict.fromkeys(["enable_mm_embeds", "enable_chunked_prefill", "disable_custom_all_reduce"], SWITCH),
    **dict.fromkeys(["disable_mm_preprocessor_cache", "fully_sharded_loras", "enable_tower_connector_lora"], SWITCH),
    **dict.fromkeys(["swap_space", "max_cpu_loras", "num_scheduler_steps", "max_seq_len_to_capture"]),
    **dict.fromkeys(
        ["mm_encoder_tp_mode", "mm_processor_cache_type", "compilation_config", "allowed_local_media_path"]
    ),
    **dict.fromkeys(["tokenizer_mode", "config_format"], ("auto", "hf", "mistral")),
    **dict.fromkeys(["runner", "task"], ("auto", "generate")),
    "use_tqdm_on_load": SWITCH,
    "guided_decoding_backend": ("auto", "guidance", "xgrammar", "outlines"),
    "kv_cache_dtype": ("auto",),
    "pipeline_parallel_size": (1,),
    "cpu_offload_gb": (0, 0.0),
}


@dataclass(init=False, repr=False, eq=False)  # vLLM's is one, and programs call `asdict` and `replace` on it
class EngineArgs(BaseModel):
    """Names and meanings are vLLM's. Each field's docstring is its help on the command line."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, use_attribute_docstrings=True)

    model: str | Path = DEFAULT_MODEL
    """A hub name or a folder."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    tokenizer: str | Path | None = None
    """A hub name or a folder to take the tokenizer from, in place of the model's."""
    download_dir: str | Path | None = None
    """The folder that keeps a hub model and its tokenizer, in place of the hub's cache."""
    chat_template: str | Path | None = None
    """A Jinja template, or its file, in place of the model's."""
    load_format: Literal["auto", "safetensors", "mistral", "bitsandbytes", "dummy"] = "auto"
    """dummy gives random weights. The others mean auto: the format is found from the files."""
    dtype: Any = "auto"
    """auto, bfloat16, float16 or float32. auto is bfloat16 where the device is faster in it."""
    quantization: str | None = None
    """int8 quantizes the weights as they load. A quantized checkpoint is detected and needs no option."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto is CUDA where there is a GPU."""
    seed: int | None = 0
    """Seeds the requests that have no seed of their own."""
    generation_config: Literal["auto", "vllm"] = "auto"
    """auto takes default sampling settings from the checkpoint; vllm does not."""

    max_model_len: PositiveInt | None = None
    """The most tokens in a prompt and its answer. By default the model's, cut to fit memory."""
    max_num_seqs: PositiveInt = 256
    """The most sequences that run at once."""
    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in one step. By default 512 on a CPU and 8192 on a GPU."""
    max_num_batched_patches: PositiveInt | None = None
    """The most image patches in one step; a larger tile runs alone. By default 1024 on a CPU and 16384 on a GPU."""
    max_logprobs: NonNegativeInt = 20
    """The most alternatives that a request may ask for with each token."""
    limit_mm_per_prompt: dict[Literal["image", "video", "audio"], NonNegativeInt] = {}  # noqa: RUF008  it is copied
    """The most images in a request, as image=4. By default 999."""
    mm_processor_kwargs: dict[str, Any] | None = None
    """The model family's image options, for all requests."""

    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The share of memory that the engine may take: of a GPU's total, or of what a CPU has available."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """The size of the KV cache, in place of what gpu_memory_utilization leaves."""
    num_gpu_blocks_override: PositiveInt | None = None
    """The same, in blocks."""
    block_size: PositiveInt = 32
    """Tokens in a block of the KV cache."""
    enable_prefix_caching: bool = True
    """Share the KV blocks of prompts that begin alike."""
    mm_processor_cache_gb: float = Field(1, ge=0, allow_inf_nan=False)
    """GiB for the tile cache and the image cache together. 0 turns both off."""
    skip_mm_profiling: bool | None = None
    """Estimate a step's memory in place of the profiling run. By default a CPU does and a GPU does not."""
    async_scheduling: bool | None = None
    """Launch each step before fetching the last one's tokens. By default a GPU does and a CPU does not."""
    num_speculative_tokens: NonNegativeInt = 6
    """The most tokens guessed ahead where text repeats; answers do not change. Not used with async_scheduling."""
    enforce_eager: bool = False
    """Run without CUDA graphs, and on a CPU without tapes."""

    tensor_parallel_size: PositiveInt = 1
    """The processes, each with a GPU if there are any, that share one copy of the model."""
    data_parallel_size: PositiveInt = 1
    """The copies of the model that share the requests, for AsyncLLM, the server and batch jobs."""
    distributed_executor_backend: Literal["mp", "ray"] = "mp"
    """Where ranks run: mp on this machine, or ray across a Ray cluster."""

    enable_lora: bool = False
    """Let requests name a PEFT adapter."""
    max_lora_rank: PositiveInt = 16
    """The greatest rank of an adapter."""
    max_loras: PositiveInt = 4
    """The most adapters that are loaded, and so in one step, at once."""

    trust_remote_code: bool = False
    """Has no effect: a checkpoint's code is never run."""
    disable_log_stats: bool = False
    """Has no effect."""

    def __init__(self, /, **options: Any) -> None:
        with explained(EngineArgs, "engine options", ValueError):
            fields = EngineArgs.model_fields
            unset = {name for name in fields.keys() - {"seed"} if options.get(name, ...) is None}
            super().__init__(**{k: v for k, v in without_harmless(options, HARMLESS).items() if k not in unset})

    def checkpoint(self) -> "Checkpoint":
        from tilewise.contract.checkpoint import Checkpoint  # it imports transformers, which parsing flags must not

        return Checkpoint.open(
            self.model, revision=self.revision, tokenizer=self.tokenizer, download_dir=self.download_dir
        )

    @field_validator("max_model_len", "max_num_batched_tokens", mode="before")
    @classmethod
    def _as_vllm_writes_it(cls, count: object) -> object:
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kK])", str(count)):
            return int(float(match[1]) * (1000 if match[2] == "k" else 1024))
        return None if str(count) in ("auto", "-1") else count


AsyncEngineArgs = EngineArgs
