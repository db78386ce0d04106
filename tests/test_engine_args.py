import shutil
from dataclasses import asdict, replace

import pytest
import torch

from tilewise import LLM, EngineArgs, SamplingParams


def test_options_reach_the_engine_in_each_way_that_programs_for_vllm_pass_them(tiny_folder):
    args = EngineArgs(model=tiny_folder, dtype=torch.float32, limit_mm_per_prompt={"image": 2}, swap_space=0)
    args.seed = 3
    args = replace(args, max_model_len=256)
    for llm in (LLM(**asdict(args)), LLM(**dict(args)), LLM(**vars(args)), LLM.from_engine_args(args)):
        assert (llm.max_model_len, llm.args.seed, llm.intake.max_images) == (256, 3, 2)


def test_an_assigned_option_is_checked():
    with pytest.raises(ValueError, match="max_num_seqs"):
        EngineArgs().max_num_seqs = 0


def test_a_hub_model_and_its_weights_are_kept_in_download_dir(tiny_folder, tmp_path, monkeypatch):
    def download(name, *, allow_patterns, cache_dir, **settings):
        for file in (file for pattern in allow_patterns for file in tiny_folder.glob(pattern)):
            shutil.copy(file, cache_dir)
        return cache_dir

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    [output] = LLM("someone/tiny", download_dir=tmp_path).generate("a", SamplingParams(max_tokens=1))
    assert output.finished
    assert (tmp_path / "model.safetensors").is_file()
