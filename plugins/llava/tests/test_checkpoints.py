"""Which checkpoints load, and how the others are refused."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import transformers
from safetensors.torch import load_file, save_file

import tilewise_llava
from tilewise import LLM, testing
from tilewise.contract import Checkpoint, CheckpointError
from tilewise.testing import Case

from .variants import INTERLEAVE, LLAVA, NEXT, ONEVISION, SIGLIP, VARIANTS, pinpoints

SMALL = Case((300, 100))


def claim(folder):
    return tilewise_llava.tilewise_model(Checkpoint.open(folder))


def test_finding_the_plugin_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, tilewise_llava; assert 'torch' not in sys.modules"], check=True)


def test_pixtral_is_left_to_its_own_plugin(tmp_path):
    config = {"model_type": "llava", "vision_config": {"model_type": "pixtral"}}
    assert claim(testing.save_metadata(tmp_path, config, None)) is None


@pytest.mark.parametrize("name", VARIANTS)
def test_an_older_checkpoint_without_processor_settings_has_the_same_plans(subject_of, tmp_path, name):
    older = testing.Subject(replace(VARIANTS[name], processor={}).write(tmp_path))
    assert older.plans(SMALL) == subject_of(VARIANTS[name]).plans(SMALL)


@pytest.mark.parametrize("original", [True, False], ids=["original format", "module names"])
@pytest.mark.parametrize("variant", [NEXT, INTERLEAVE], ids=["NeXT", "Interleave"])
def test_a_checkpoint_saved_again_by_transformers_gives_the_same_answer(subject_of, tmp_path, variant, original):
    subject = subject_of(variant)
    model = transformers.AutoModelForImageTextToText.from_pretrained(subject.checkpoint.folder)
    model.save_pretrained(tmp_path, save_original_format=original)
    subject.reference.processor.save_pretrained(tmp_path)
    testing.parity(testing.Subject(tmp_path, reference=subject.reference), SMALL)


def test_tower_layers_after_the_one_that_is_read_are_not_built(subject_of):
    subject = subject_of(LLAVA)
    assert subject.checkpoint.config["vision_config"]["num_hidden_layers"] == 2
    assert len(subject.spec.vision().tower.layers) == 1


def test_siglips_pooling_head_is_passed_over(subject_of):
    testing.parity(subject_of(INTERLEAVE.but(config={"vision_config": SIGLIP | {"vision_use_head": True}})), SMALL)


def test_a_missing_weight_and_a_layer_too_many_are_named(subject_of, tmp_path):
    folder = shutil.copytree(subject_of(NEXT).checkpoint.folder, tmp_path / "model")
    weights, extra = load_file(folder / "model.safetensors"), "vision_tower.vision_model.encoder.layers.10.mlp.fc1.bias"
    weights[extra] = weights.pop("image_newline")
    save_file(weights, tmp_path / "edited")
    (tmp_path / "edited").replace(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=re.escape(f"image_newline is missing; {extra} is left over")):
        LLM(folder)


REFUSED = {
    "the vision tower is 'dinov2'": LLAVA.but(config={"vision_config": {"model_type": "dinov2"}}),
    "vision_feature_layer is -4": LLAVA.but(config={"vision_feature_layer": -4}),
    "vision_feature_layer is []": LLAVA.but(config={"vision_feature_layer": []}),
    "vision_feature_select_strategy is 'full'": NEXT.but(config={"vision_feature_select_strategy": "full"}),
    "vision_aspect_ratio is 'pad'": ONEVISION.but(config={"vision_aspect_ratio": "pad"}),
    "image_processor_type is 'CLIPImageProcessor'": NEXT.but(images={"image_processor_type": "CLIPImageProcessor"}),
    "do_resize is False": LLAVA.but(images={"do_resize": False}),
    "do_center_crop is False": LLAVA.but(images={"do_center_crop": False}),
    "size is {'shortest_edge': 400}": LLAVA.but(images={"size": {"shortest_edge": 400}}),
    "crop_size is {'height': 224": LLAVA.but(images={"crop_size": 224}),
    "image_grid_pinpoints is [[336, 336]]": NEXT.but(images=pinpoints(336, [(1, 1)])),
    "must be multiples of 336": NEXT.but(config=pinpoints(400, [(1, 2)]), images=pinpoints(400, [(1, 2)])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_setting_that_would_not_be_honoured_is_refused_by_name(tmp_path, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        claim(REFUSED[message].write(tmp_path))


def test_the_authors_own_layout_is_pointed_to_its_conversion(tmp_path):
    config = {"model_type": "llava", "mm_vision_tower": "openai/clip-vit-large-patch14-336"}
    with pytest.raises(CheckpointError, match="llava-hf"):
        claim(testing.save_metadata(tmp_path, config, None))


def test_every_name_in_the_published_index_is_consumed_at_full_size(published, tmp_path):
    folder = published("llava-hf/llava-1.5-7b-hf")
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    testing.check_weight_names(folder, names, tokenizer=LLAVA.write(tmp_path))


@pytest.mark.parametrize("name", ["llava-onevision-qwen2-0.5b-ov-hf", "llava-onevision-qwen2-7b-ov-hf"])
def test_every_name_that_transformers_saves_for_onevision_is_consumed_at_full_size(published, tmp_path, name):
    folder = published(f"llava-hf/{name}")
    testing.check_weight_names(folder, testing.transformers_weight_names(folder), tokenizer=ONEVISION.write(tmp_path))


def test_every_name_that_transformers_saves_for_next_is_consumed_at_full_size(published, tmp_path):
    folder = NEXT.write(tmp_path)
    shutil.copyfile(
        published("llava-hf/llava-v1.6-mistral-7b-hf") / "config.reconstructed.json", folder / "config.json"
    )
    testing.check_weight_names(folder, testing.transformers_weight_names(folder))
