import json

import pytest

from tilewise.contract import Checkpoint


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"bits": 4, "group_size": 128}, "gptq_model-4bit-128g.safetensors"),
        ({"bits": 8, "group_size": -1, "model_file_base_name": None}, "gptq_model-8bit--1g.bin"),
        ({"bits": 4, "group_size": 128, "model_file_base_name": "tuned"}, "tuned.safetensors"),
    ],
)
def test_weights_are_found_under_the_names_that_autogptq_gives_them(tmp_path, settings, file):
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    (tmp_path / file).touch()
    assert Checkpoint.open(tmp_path).weight_files() == [tmp_path / file]


def test_a_range_of_pixels_does_not_outlive_its_checkpoint(tmp_path):
    def size(**settings):
        saved = {"image_processor_type": "Qwen2VLImageProcessor", **settings}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(saved))
        return dict(Checkpoint.open(tmp_path).load_image_processor().size)

    usual = size()
    assert size(max_pixels=5000) == usual | {"longest_edge": 5000}
    assert size() == usual
