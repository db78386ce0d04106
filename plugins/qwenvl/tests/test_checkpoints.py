"""Layouts of weights, published metadata, chat, and settings that are refused."""

import json
import re

import pytest

from tilewise import LLM, CheckpointError, SamplingParams, testing
from tilewise.contract import Checkpoint
from tilewise.testing import Case
from tilewise_qwenvl import tilewise_model

from .variants import CONFIGS, IMAGE, full_size, small, tokenizer

MESSAGES = [{"role": "user", "content": ["Look at", {"type": "image", "image": testing.picture((60, 60))}, "this"]}]
TURN = f"<|im_start|>user\nLook at{IMAGE}this<|im_end|>\n<|im_start|>assistant\n"
SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"


def flat(name):
    return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


def nested(name):
    return re.sub(r"^visual\.", "model.visual.", re.sub(r"^model\.", "model.language_model.", flat(name)))


@pytest.mark.parametrize("rename", [flat, nested])
def test_both_layouts_of_weights_give_the_references_answer(subject_of, rename, tmp_path):
    def edit(weights):
        return {rename(name): tensor for name, tensor in weights.items()}

    folder = testing.save_checkpoint(tmp_path, *small("2.5"), edit=edit)
    assert testing.parity(testing.Subject(folder, reference=subject_of("2.5").reference), Case((150, 90))) == 1


def test_a_checkpoint_that_transformers_has_saved_again_is_read(subject, tmp_path):
    checkpoint = subject.checkpoint
    for part in (checkpoint.load_config(), checkpoint.load_tokenizer(), checkpoint.load_image_processor()):
        part.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").symlink_to(checkpoint.folder / "model.safetensors")
    assert testing.parity(testing.Subject(tmp_path, reference=subject.reference), Case((650, 490))) == 1


def test_settings_inside_the_processors_file_come_first_and_may_name_a_size_in_the_old_way(tmp_path):
    config, own, files = small("2")
    inner = files["preprocessor_config.json"] | {"size": {"min_pixels": 1, "max_pixels": 2}, "max_pixels": 112**2}
    folder = testing.save_metadata(tmp_path, config, own, files | {"processor_config.json": {"image_processor": inner}})
    subject = testing.Subject(folder)
    assert subject.plans(Case((900, 900)))[0].tiles == ((112, 112),)
    assert testing.sweep(subject, 10) > 0


@pytest.mark.parametrize("generation", CONFIGS)
def test_every_weight_is_consumed_at_full_size(generation, tmp_path):
    folder = testing.save_metadata(tmp_path, *full_size(generation))
    testing.check_weight_names(folder, testing.transformers_weight_names(folder))


@pytest.mark.parametrize(("name", "generation"), [("Qwen2.5-VL-7B-Instruct", "2.5"), ("Qwen3-VL-8B-Instruct", "3")])
def test_every_weight_of_a_published_index_is_consumed(published, name, generation, tmp_path):
    checkpoint = Checkpoint.open(published(f"Qwen/{name}"))
    folder = testing.save_metadata(tmp_path, checkpoint.config, *full_size(generation)[1:])
    testing.check_weight_names(folder, checkpoint.json("model.safetensors.index.json")["weight_map"])


@pytest.mark.parametrize(("generation", "system"), [("2", SYSTEM), ("2.5", SYSTEM), ("3", "")])
def test_a_checkpoint_without_a_template_chats_in_its_generations_format(subject_of, generation, system):
    [output] = subject_of(generation).llm().chat(MESSAGES, SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.prompt == system + TURN


@pytest.mark.parametrize(
    ("name", "generation", "system"), [("Qwen2.5-VL-7B-Instruct", "2.5", SYSTEM), ("Qwen3-VL-4B-Instruct", "3", "")]
)
def test_a_published_template_and_preprocessor_serve_a_chat(published, name, generation, system, tmp_path):
    names = ("chat_template.json", "preprocessor_config.json")
    files = {file: json.loads((published(f"Qwen/{name}") / file).read_text()) for file in names}
    folder = testing.save_metadata(tmp_path, small(generation)[0], tokenizer(), files)
    llm = LLM(folder, load_format="dummy", max_model_len=512)
    assert llm.chat(MESSAGES, SamplingParams(max_tokens=1), use_tqdm=False)[0].prompt == system + TURN


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|endoftext|>"])
def test_an_answer_stops_at_the_end_of_the_turn(subject_of, marker):
    subject = subject_of("3")
    params = SamplingParams(temperature=0, logit_bias={subject.spec.processor.hf.token_id(marker): 100})
    answer = subject.llm().chat(MESSAGES, params, use_tqdm=False)[0].outputs[0]
    assert (answer.finish_reason, answer.text, len(answer.token_ids)) == ("stop", "", 1)


@pytest.mark.parametrize(
    ("place", "name", "value", "message"),
    [
        ("config", "model_type", "qwen3_vl_moe", "qwen3_vl_moe is a mixture of experts"),
        ("vision", "deepstack_visual_indexes", [1, 0], "deepstack_visual_indexes"),
        ("vision", "deepstack_visual_indexes", [3], "deepstack_visual_indexes"),
        ("rope", "mrope_section", [1, 1, 1], "mrope_section"),
        ("pixels", "do_resize", False, "do_resize"),
        ("pixels", "merge_size", 1, "merge_size"),
        ("pixels", "patch_size", 14, "patch_size"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(place, name, value, message, tmp_path):
    config, own, files = small("3")
    places = {"config": config, "vision": config["vision_config"], "rope": config["text_config"]["rope_scaling"]}
    places.get(place, files["preprocessor_config.json"])[name] = value
    with pytest.raises(CheckpointError, match=message):
        tilewise_model(Checkpoint.open(testing.save_metadata(tmp_path, config, own, files)))
