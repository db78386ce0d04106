"""Which checkpoints load, and what is refused."""

import json

import pytest
import torch

from tilewise import SamplingParams, testing
from tilewise.contract import CheckpointError
from tilewise.testing import Case, Subject

NAMES = {"2.5": "openbmb/MiniCPM-Llama3-V-2_5", "2.6": "openbmb/MiniCPM-V-2_6"}
SMALL = Case((300, 200))
HELLO = [{"role": "user", "content": "Hi"}]


def rendered(subject, **options):
    return subject.llm().chat(HELLO, SamplingParams(max_tokens=1), **options)[0].prompt


def test_every_published_weight_is_consumed_at_full_size(published, subject, version):
    folder = published(NAMES[version])
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    testing.check_weight_names(folder, names, tokenizer=subject.checkpoint.folder)


def test_the_published_settings_give_the_plans_of_the_small_checkpoint(published, subject, version):
    full = Subject(published(NAMES[version]), engine={"tokenizer": subject.checkpoint.folder})
    case = Case((1084, 820), (365, 211))
    assert full.plans(case) == subject.plans(case)


def test_a_fine_tune_without_a_preprocessor_takes_the_settings_of_its_config(save, subject, version):
    config = {"slice_config": {"max_slice_nums": 4}}
    tuned = Subject(save(version, config=config, files={"preprocessor_config.json": None}, weights=False))
    assert tuned.plans(Case((2000, 1500))) == subject.plans(Case((2000, 1500), options={"max_slice_nums": 4}))


def test_the_first_release_of_2_5_is_known_without_a_version(save, subjects):
    first = Subject(save("2.5", config={"version": None}, weights=False))
    assert first.plans(Case((900, 700))) == subjects("2.5").plans(Case((900, 700)))


def test_a_template_that_cannot_open_the_assistants_turn_is_replaced(save):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tuned = Subject(save("2.5", files={"tokenizer_config.json": {"chat_template": template}}))
    assert rendered(tuned).endswith("Hi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n")
    assert rendered(tuned, add_generation_prompt=False).endswith("Hi<|eot_id|>")


def test_a_fine_tunes_own_template_is_kept(save):
    template = "Q: {{ messages[0].content }}{% if add_generation_prompt %} A:{% endif %}"
    assert rendered(Subject(save("2.6", files={"tokenizer_config.json": {"chat_template": template}}))) == "Q: Hi A:"


def test_a_dropped_last_layer_is_not_run_even_if_its_weights_were_saved(save, subjects):
    usual = subjects("2.6")
    deeper = {**usual.checkpoint.config["vision_config"], "num_hidden_layers": 3}
    extra = {"vpm.encoder.layers.2.mlp.fc1.bias": torch.ones(64)}
    folder = save("2.6", config={"drop_vision_last_layer": True, "vision_config": deeper}, edit=lambda w: w | extra)
    torch.testing.assert_close(Subject(folder).answer(SMALL).logprobs, usual.answer(SMALL).logprobs)


@pytest.mark.parametrize(
    ("config", "preprocessor", "message"),
    [
        ({"version": 4.5}, {}, "it is MiniCPM-V 4.5, but only MiniCPM-V 2.5 and 2.6"),
        ({"version": None, "vision_config": None}, {}, "MiniCPM-V 2.0 or earlier"),
        ({"model_type": "minicpmo"}, {}, "MiniCPM-o 2.6"),
        ({"model_type": "minicpmv4_6", "version": None}, {}, "minicpmv4_6"),
        ({"scale_emb": 12}, {}, "scale_emb"),
        ({}, {"slice_mode": False}, "slice_mode=False"),
        ({}, {"image_feature_size": 96}, "image_feature_size is 96, but the model's is 64"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(save, config, preprocessor, message):
    files = {"preprocessor_config.json": {"version": 2.6, **preprocessor}}
    with pytest.raises(CheckpointError, match=message):
        Subject(save("2.6", config=config, files=files, weights=False)).plans(SMALL)
