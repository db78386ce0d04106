"""What decides a job's results besides its rows. Every line records it, and a job resumes only with the same."""

import hashlib
import json
import os
from pathlib import Path

from tilewise.batch.options import AnswerArgs
from tilewise.batch.rows import Json, digest
from tilewise.contract.checkpoint import Checkpoint
from tilewise.engine_args import EngineArgs

# These change how fast a row is answered, or whether it is. Any option that is not listed counts as changing answers.
_HARMLESS = {
    *("device", "tensor_parallel_size", "data_parallel_size", "distributed_executor_backend"),
    *("max_num_seqs", "max_num_batched_tokens", "max_num_batched_patches", "async_scheduling", "enforce_eager"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "block_size", "skip_mm_profiling"),
    *("enable_prefix_caching", "mm_processor_cache_gb", "num_speculative_tokens"),
    *("max_logprobs", "limit_mm_per_prompt", "enable_lora", "max_lora_rank", "max_loras"),
    *("trust_remote_code", "disable_log_stats", "download_dir", "served_model_name"),
    *("allowed_media_domains", "media_timeout", "max_media_redirects", "max_request_bytes"),
}
_CHECKPOINT_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".safetensors", ".bin")
_LONGEST = 80
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def settings(engine: EngineArgs, args: AnswerArgs, *, for_calls: bool) -> Json:
    """OpenAI's requests take no defaults from `args` but those that were given."""
    model = _identity(engine.model, engine.revision, engine.download_dir)
    found = engine.model_dump(exclude_defaults=True, exclude=_HARMLESS | {"revision"})
    found = {"model": model} | {k: v for k, v in found.items() if k != "model"}
    found |= args.model_dump(by_alias=True, exclude_none=True, exclude_unset=for_calls, exclude=_HARMLESS)
    for name in found.keys() & {"tokenizer", "lora"}:
        found[name] = _identity(found[name], None, engine.download_dir if name == "tokenizer" else None)
    if "chat_template" in found and os.path.isfile(found["chat_template"]):  # noqa: PTH113  Path raises on long text
        found["chat_template"] = Path(found["chat_template"]).read_text(encoding="utf-8-sig")
    return {
        name: value if name == "model" or len(json.dumps(value)) <= _LONGEST else f"sha256:{digest(value)}"
        for name, value in found.items()
    }


def _identity(name: str | Path, revision: str | None, download_dir: str | Path | None) -> str:
    """A hub model's commit, or a digest of a folder's files, which may therefore move."""
    folder = Checkpoint.open(name, revision=revision, download_dir=download_dir).folder
    if not Path(name).expanduser().is_dir():
        return f"{name}@{folder.name}"
    files = sorted(file for file in folder.iterdir() if file.suffix in _CHECKPOINT_SUFFIXES and file.is_file())
    return f"sha256:{digest([[file.name, _sampled(file)] for file in files])}"


def _sampled(path: Path) -> str:
    """All of a file up to 1 MiB, and as much spread over a larger one: weights take minutes to read."""
    size = path.stat().st_size
    found = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            found.update(file.read(_SAMPLE_BYTES))
    return found.hexdigest()
