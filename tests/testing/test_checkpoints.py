"""Small tokenizers, configs and checkpoints, and the check of weight names."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tilewise import testing
from tilewise.contract import Checkpoint
from tilewise_smolvlm.model import WEIGHTS, model_spec


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("add_bos", [False, True])
def test_a_saved_tokenizer_spells_any_text(kind, add_bos, tmp_path):
    settings = {"named_tokens": {"image_token": "<img>"}, "chat_template": "{{ messages }}"}
    testing.small_tokenizer(["<x>"], kind=kind, bos="<s>", add_bos=add_bos, **settings).save_pretrained(tmp_path)
    tokenizer = Checkpoint.open(tmp_path).load_tokenizer()
    text = "What is 这张图 🦜?\n\nthis"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert (ids[0] == tokenizer.bos_token_id) == add_bos
    assert tokenizer.tokenize("Look<x><img>") == ["Look" if kind == "bytes" else "▁Look", "<x>", "<img>"]
    assert (tokenizer.image_token, tokenizer.chat_template) == ("<img>", "{{ messages }}")


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 5e6, "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}},
    ],
)
def test_shrinking_makes_every_frequency_turn_where_positions_have_several_axes(rope, tmp_path):
    small = testing.shrink({"model_type": "qwen3_vl", "text_config": rope}, testing.small_tokenizer())
    config = Checkpoint.open(testing.save_metadata(tmp_path, small, None)).load_config()
    assert config.text_config.rope_parameters["rope_theta"] == 100


def test_shrinking_keeps_the_image_geometry_and_what_is_unusual():
    published = {
        "dim": 5120,
        "n_layers": 40,
        "n_heads": 32,
        "n_kv_heads": 8,
        "head_dim": 128,
        "hidden_dim": 14336,
        "vision_encoder": {"hidden_size": 1024, "image_size": 1024, "patch_size": 16},
    }
    small = testing.shrink(published, testing.small_tokenizer())
    assert (small["dim"], small["n_layers"], published["dim"]) == (64, 2, 5120)
    assert small["n_kv_heads"] < small["n_heads"]
    assert small["head_dim"] * small["n_heads"] != small["dim"]
    assert small["vision_encoder"].items() >= {"hidden_size": 32, "image_size": 1024, "patch_size": 16}.items()


def test_transformers_loads_a_checkpoint_whole_and_its_config_stays_as_given(folder, description):
    _, faults = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(faults.values())
    assert Checkpoint.open(folder).config == description[0]
    assert set(testing.transformers_weight_names(folder)) == set(load_file(folder / "model.safetensors"))


def test_the_weights_are_the_same_every_time(folder, description, tmp_path):
    torch.rand(1)
    again = testing.save_checkpoint(tmp_path, *description)
    assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_a_model_that_transformers_lacks_gets_its_plugins_names(folder, description, install, tmp_path):
    names = replace(WEIGHTS, renames={**WEIGHTS.renames, r"^(model\.vision_model.*)qkv_proj": r"\1qkv"})
    install(lambda checkpoint: replace(model_spec(Checkpoint.open(folder)), weights=lambda _: names))
    subject = testing.Subject(testing.save_checkpoint(tmp_path, {"model_type": "unheard_of"}, description[1]))
    saved = load_file(tmp_path / "model.safetensors")
    assert saved["model.vision_model.encoder.layers.0.self_attn.qkv.weight"].shape == (96, 32)
    assert saved["model.text_model.layers.0.self_attn.k_proj.weight"].shape == (32, 64)
    assert subject.reference is None
    assert testing.sensitivity(subject) == 1


def test_a_name_that_is_missing_or_left_over_is_reported(folder):
    names = testing.transformers_weight_names(folder)
    with pytest.raises(testing.LawBroken, match=r"lm_head\.weight is missing; model\.extra is left over"):
        testing.check_weight_names(folder, [*set(names) - {"lm_head.weight"}, "model.extra"])


def test_names_are_checked_through_a_hook_that_needs_other_shapes(folder, install):
    names = replace(WEIGHTS, read=lambda weights, name: weights[name].view(7, 11, 13))
    install(lambda checkpoint: replace(model_spec(checkpoint), weights=lambda _: names))
    *most, last = testing.transformers_weight_names(folder)
    testing.check_weight_names(folder, [*most, last])
    with pytest.raises(testing.LawBroken, match=f"{last} is missing"):
        testing.check_weight_names(folder, most)


def test_padding_is_taken_off_the_references_pixels(folder):
    batch = torch.zeros(2, 2, 3, 8, 8)
    batch[0, 0], batch[0, 1, :, :4], batch[1, 0, :, :, :2] = 1, 1, -1
    tiles = testing.TransformersReference(folder).split_pixels({"pixel_values": batch})
    assert [tuple(tile.shape) for tile in tiles] == [(3, 8, 8), (3, 4, 8), (3, 8, 2)]
