"""From options to an engine whose limits fit the machine."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from tilewise.collector import importing
from tilewise.contract.checkpoint import Checkpoint
from tilewise.contract.spec import ModelSpec
from tilewise.engine.engine import Engine, Limits
from tilewise.engine.profiling import estimate_step, profile_step
from tilewise.engine_args import EngineArgs
from tilewise.intake.intake import Intake
from tilewise.plugins import registry
from tilewise.runner.device import compiling_ahead
from tilewise.runner.runner import Runner

logger = logging.getLogger(__name__)

GIB = 2**30
_WINDOW_ROWS = 2**16


@importing()
def open_model(args: EngineArgs) -> tuple[Checkpoint, ModelSpec, Intake]:
    """All that needs no weights."""
    checkpoint = args.checkpoint()
    spec = registry().claim(checkpoint)
    context = args.max_model_len or spec.decoder.default_context
    if context > spec.decoder.max_context:
        raise ValueError(f"max_model_len={context}, but {checkpoint.name} takes at most {spec.decoder.max_context}")
    return checkpoint, spec, Intake(checkpoint, spec, args, context)


def start(args: EngineArgs) -> tuple[Intake, Engine]:
    with compiling_ahead(args.device, args.dtype):
        checkpoint, spec, intake = open_model(args)
    context = intake.context
    runner = Runner(checkpoint, spec, args, context)
    limits = step_limits(args, intake, runner.device)

    estimated = runner.device.type == "cpu" if args.skip_mm_profiling is None else args.skip_mm_profiling
    if estimated:
        step_bytes = estimate_step(spec, intake, runner.dtype, limits)
    else:
        step_bytes = profile_step(spec, intake, runner, limits)
    limits = _fit(args, runner, limits, context, step_bytes)
    intake.context = min(context, limits.blocks * limits.block_size)
    if intake.context < context:
        logger.warning("the context is cut from %d to %d tokens to fit memory", context, intake.context)
    workers = ThreadPoolExecutor(limits.image_threads, "tilewise-images")
    return intake, Engine(spec.processor, intake.tokenizer, runner, workers, limits, args.seed)


def step_limits(args: EngineArgs, intake: Intake, device: torch.device) -> Limits:
    """All but the size of the KV cache."""
    on_cpu, threads = device.type == "cpu", torch.get_num_threads()
    patches = args.max_num_batched_patches or (1024 if on_cpu else 16384) * args.tensor_parallel_size
    tokens = args.max_num_batched_tokens or (512 if on_cpu else 8192)
    image_threads = max(1, threads // 4) if on_cpu else min(max(threads, 2), 32)
    overlap = not on_cpu if args.async_scheduling is None else args.async_scheduling
    # Room for every thread to cut a large image while another is encoded and a third is read by the decoder.
    window = min((image_threads + 2) * intake.planner.most_rows, max(_WINDOW_ROWS, 2 * intake.planner.most_rows))
    return Limits(
        sequences=args.max_num_seqs,
        adapters=args.max_loras,
        tokens=tokens,
        tokens_after_tiles=-(-tokens // 5) if on_cpu else None,
        patches=patches,
        patches_while_streaming=-(-patches // 2) if on_cpu else None,
        image_window=window + intake.planner.rows_for(patches),
        image_cache_bytes=int(args.mm_processor_cache_gb * GIB),
        image_threads=image_threads,
        block_size=args.block_size,
        blocks=0,
        soft_blocks=0,
        prefix_caching=args.enable_prefix_caching,
        overlap=overlap,
        draft_tokens=0 if overlap else args.num_speculative_tokens,
    )


def _adapter_bytes(args: EngineArgs, runner: Runner) -> int:
    """For adapters on every linear layer of the decoder, and as much again for the vision tower and whole modules."""
    config = runner.config
    per_rank = config.layers * (15 * config.width + 5 * config.hf.intermediate_size) * runner.dtype.itemsize
    return 2 * args.enable_lora * args.max_loras * args.max_lora_rank * per_rank


def _fit(args: EngineArgs, runner: Runner, limits: Limits, context: int, step_bytes: int) -> Limits:
    """Gives the KV cache what the rest leaves."""
    block_bytes = runner.block_bytes
    room = runner.usable_memory(args.gpu_memory_utilization) - step_bytes - _adapter_bytes(args, runner)
    room -= runner.graph_bytes
    image_cache_bytes = min(limits.image_cache_bytes, max(0, room // 4))
    blocks = max(0, args.kv_cache_memory_bytes or room - image_cache_bytes) // block_bytes
    per_context = -(-context // limits.block_size)
    # On a CPU, a block that was never used takes no memory, so few are taken for the sake of the prefix cache.
    frugal = runner.device.type == "cpu" and not args.kv_cache_memory_bytes
    soft_blocks = max(runner.weight_bytes // 3 // block_bytes, per_context) if frugal else blocks
    blocks = args.num_gpu_blocks_override or min(blocks, limits.sequences * (per_context + 1) + soft_blocks)

    where = (
        f"weights {runner.weight_bytes / GIB:.2f} GiB, a step {step_bytes / GIB:.2f} GiB, graphs "
        f"{runner.graph_bytes / GIB:.2f} GiB, image caches {image_cache_bytes / GIB:.2f} GiB, KV cache "
        f"{blocks * block_bytes / GIB:.2f} GiB ({blocks * limits.block_size} tokens)"
    )
    logger.info("memory on %s: %s", runner.device, where)
    if blocks < (per_context if args.max_model_len else 1):
        raise ValueError(
            f"the KV cache cannot hold a context of {context} tokens: {where}; lower max_model_len, "
            "max_num_seqs or max_num_batched_tokens, or raise gpu_memory_utilization"
        )
    return replace(limits, blocks=blocks, soft_blocks=soft_blocks, image_cache_bytes=image_cache_bytes)
