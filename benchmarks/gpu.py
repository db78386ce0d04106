"""Runs the GPU tests, then measures six models with random weights against the targets in docs/gpu.md.

It needs no network. The file is rewritten after each job, so a run that is cut short keeps what it found.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import real_sizes
from gpu_jobs import MARK, ON_GPU

HERE = Path(__file__).resolve().parent
LAUNCHED = "LLaVA-1.5-7B"
REMOTE_CODE = "MiniCPM-V-2.6"  # the other engines need the checkpoint's own code for it
_FALLBACKS = ("the Triton kernel", "no more CUDA graphs")


def run(arguments: list[Any], limit: float) -> dict[str, Any]:
    """A job that fails or hangs is recorded, and the others still run."""
    start, environment = time.monotonic(), os.environ | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, arguments)]
        try:
            status: int | str = subprocess.call(command, stdout=log, stderr=log, env=environment, timeout=limit)
        except subprocess.TimeoutExpired:
            status = f"stopped after {limit} s"
        log.seek(0)
        lines = log.read().splitlines()
    return {
        "status": status,
        "seconds": round(time.monotonic() - start, 1),
        "findings": [json.loads(line.partition(MARK)[2]) for line in lines if MARK in line],
        "fallbacks": [line for line in lines if any(words in line for words in _FALLBACKS)],
        "log": [line for line in lines if MARK not in line][-200 if status else -3 :],
    }


def summary(jobs: dict[str, dict[str, Any]], models: list[str]) -> Iterator[str]:
    def best(job: str, row: str, key: str) -> float:
        findings = jobs.get(job, {}).get("findings", [])
        return max((found[key] for found in findings if found["row"] == row and key in found), default=float("nan"))

    for model in models:
        ours = f"tilewise {model}"
        decode = best(ours, "decode", "bytes_per_s") / best("ceilings", "ceilings", "bytes_per_s")
        prefill = best(ours, "prefill", "flop_per_s") / best("ceilings", "ceilings", "flop_per_s")
        rate = best(ours, "mixed", "requests_per_s")
        yield f"{model}: decode at {decode:.0%} of the bandwidth (target 80%)"
        yield f"{model}: vision and prefill at {prefill:.0%} of the matrix peak (target 60%)"
        yield f"{model}: mixed requests at {rate:.1f}/s, busy {best(ours, 'mixed', 'busy'):.0%} (target 90%)"
        for peer, target in (("transformers", " (target 5x)"), ("vllm", ""), ("sglang", "")):
            if (theirs := f"{peer} {model}") in jobs:
                yield f"{model}: {rate / best(theirs, 'mixed', 'requests_per_s'):.1f}x {peer}{target}"
        yield f"{model}: 12-megapixel JPEGs, busy {best(ours, 'large', 'busy'):.0%} (target 90%)"
        if model == LAUNCHED:
            yield f"{model}: first token after {best(f'launch {model}', 'launch', 'seconds'):.1f} s (target 20 s)"
    for name, job in jobs.items():
        yield from (f"{name}: {line}" for line in job["fallbacks"])
        if job["status"]:
            yield f"{name} failed: {job['status']}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--models", nargs="+", choices=real_sizes.MODELS, default=list(real_sizes.MODELS))
    parser.add_argument("--small", action="store_true", help="shrink the models and the loads, to try the script")
    args = parser.parse_args()
    if not (ON_GPU or args.small):
        parser.error("torch finds no GPU; pass --small to try the script on a CPU")
    jobs: dict[str, dict[str, Any]] = {}

    def record(name: str, arguments: list[Any], limit: float) -> None:
        jobs[name] = job = run(arguments, limit)
        report = {"small": args.small, "summary": list(summary(jobs, args.models)), "jobs": jobs}
        args.output.write_text(json.dumps(report, indent=2))
        print(f"{name}: status {job['status']}, {job['seconds']} s", flush=True)

    tests = HERE.parent / "tests" / "gpu"
    record("tests", ["-m", "pytest", "-q", "--tb=short", tests if ON_GPU else tests / "test_graphs.py"], 240)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        mixed, large, answer = (2, 2, 4) if args.small else (256, 96, 128)
        real_sizes.write_images(folder, mixed, large)

        def measure(job: str, model: str = "", limit: float = 180) -> None:
            record(f"{job} {model}".strip(), [HERE / "gpu_jobs.py", job, folder / model, folder, answer], limit)

        measure("ceilings")
        for model in args.models:
            real_sizes.write_metadata(model, folder / model, small=args.small)
            measure("tilewise", model)
        if LAUNCHED in args.models:
            measure("save_weights", LAUNCHED)
            measure("launch", LAUNCHED)
        for peer in filter(find_spec, ("transformers", "vllm", "sglang")):
            for model in args.models:
                if model != REMOTE_CODE:
                    measure(peer, model, limit=90 if peer == "transformers" else 400)
        measure("vision_attention")
    print(*summary(jobs, args.models), sep="\n")
    return any(job["status"] or job["fallbacks"] for job in jobs.values())


if __name__ == "__main__":
    sys.exit(main())
