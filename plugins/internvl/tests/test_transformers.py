"""The -hf layout, against transformers."""

import pytest
from safetensors.torch import load_file, save_file

from tilewise import LLM, SamplingParams, testing
from tilewise.contract import Checkpoint, CheckpointError
from tilewise.testing import Case
from tilewise_internvl import tilewise_model

MARKERS = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
QWEN2 = {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
VARIANTS = {
    "300M-qwen2": {"vision_config": {"attention_bias": True}, "text_config": QWEN2, "tie_word_embeddings": False},
    "6B-qwen3": {
        "vision_config": {"norm_type": "rms_norm", "use_qk_norm": True, "use_mask_token": True},
        "text_config": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
        "vision_feature_layer": -2,
    },
}
OPTIONS = [{}, {"min_dynamic_patch": 2, "max_dynamic_patch": 4}, {"dynamic_image_size": False}]


class Reference(testing.TransformersReference):
    def processor_kwargs(self, options):
        names = {
            "min_dynamic_patch": "min_patches",
            "max_dynamic_patch": "max_patches",
            "dynamic_image_size": "crop_to_patches",
        }
        return {names[name]: value for name, value in options.items()}


def tokenizer():
    named = MARKERS | {"video_token": "<video>"}
    return testing.small_tokenizer(["<|im_start|>", "<|im_end|>"], eos="<|endoftext|>", named_tokens=named)


def describe(variant="300M-qwen2", side=448, **settings):
    small = tokenizer()
    config = {"model_type": "internvl", "image_token_id": small.context_image_token_id} | VARIANTS[variant] | settings
    pixels = {
        "image_processor_type": "GotOcr2ImageProcessorFast",
        "crop_to_patches": False,
        "size": {"height": side, "width": side},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    files = {"preprocessor_config.json": pixels, "processor_config.json": {"image_seq_length": (side // 28) ** 2}}
    return testing.shrink(config, small), small, files


def subject_of(folder, **settings):
    return testing.Subject(folder, reference=Reference(folder), patches=6144, **settings)


@pytest.fixture(scope="module", params=VARIANTS)
def subject(request, tmp_path_factory):
    return subject_of(testing.save_checkpoint(tmp_path_factory.mktemp("hf"), *describe(request.param)), options=OPTIONS)


@pytest.mark.parametrize("law", [*testing.LAWS, testing.sensitivity])
def test_the_plugin_obeys_the_law(subject, law):
    law(subject)


def test_bfloat16_is_as_near_to_float32_as_transformers_is(subject):
    testing.bfloat16(subject, Case((640, 330)))


def test_plans_have_the_references_token_counts(subject):
    assert testing.sweep(subject, 100) > 250


def test_tiles_of_another_size_than_the_towers_get_resampled_positions(tmp_path):
    testing.parity(subject_of(testing.save_checkpoint(tmp_path, *describe(side=224))), Case((400, 210)))


def test_weights_under_the_names_of_transformers_modules_load(tmp_path):
    file = testing.save_checkpoint(tmp_path, *describe(side=112)) / "model.safetensors"
    weights = {f"model.{name}".replace("_model.model", "_model"): value for name, value in load_file(file).items()}
    weights["lm_head.weight"] = weights.pop("model.language_model.lm_head.weight")
    save_file({name: value.clone() for name, value in weights.items()}, file, {"format": "pt"})
    testing.parity(subject_of(tmp_path), Case((200, 110)))


@pytest.mark.parametrize(
    ("files", "start"),
    [
        ({"chat_template.jinja": "own {{ messages[0].content }}"}, "own <IMG_CONTEXT>\nHello"),
        ({}, "<|im_start|>system\n你是书生·万象"),
    ],
)
def test_chat_takes_the_checkpoints_template_or_else_the_authors(tmp_path, files, start):
    config, small, usual = describe(side=112)
    llm = LLM(testing.save_metadata(tmp_path, config, small, usual | files), load_format="dummy")
    content = [{"type": "image_pil", "image_pil": testing.picture((9, 9))}, {"type": "text", "text": "Hello"}]
    params = SamplingParams(max_tokens=3, logit_bias={small.convert_tokens_to_ids("<|im_end|>"): 100})
    [output] = llm.chat([{"role": "user", "content": content}], params)
    assert output.prompt.startswith(start)
    assert (output.outputs[0].finish_reason, output.outputs[0].text) == ("stop", "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vision_feature_select_strategy": "full"}, "vision_feature_select_strategy is 'full'"),
        ({"vision_feature_layer": [-2, -1]}, r"vision_feature_layer is \[-2, -1\]"),
        ({"vision_config": {"use_mean_pooling": False}}, "use_mean_pooling is False"),
        ({"vision_config": {"use_absolute_position_embeddings": False}}, "use_absolute_position_embeddings is False"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        tilewise_model(Checkpoint.open(testing.save_metadata(tmp_path, *describe(**settings))))


@pytest.mark.parametrize("name", ["InternVL3-1B-hf", "InternVL3-38B-hf"])
def test_every_weight_that_transformers_saves_is_consumed_at_full_size(published, tmp_path, name):
    tokenizer().save_pretrained(tmp_path)
    folder = published(f"OpenGVLab/{name}")
    testing.check_weight_names(folder, testing.transformers_weight_names(folder), tokenizer=tmp_path)
