import torch
from safetensors.torch import save_file

from tilewise.runner.weight_files import WeightFiles


def test_a_weight_that_a_reader_changed_is_read_again_as_it_was_saved(tmp_path):
    save_file({"a": torch.zeros(4)}, tmp_path / "model.safetensors")
    files = WeightFiles([tmp_path / "model.safetensors"])
    changed = files["a"].add_(1)
    assert (files["a"].tolist(), changed.tolist()) == ([0] * 4, [1] * 4)
