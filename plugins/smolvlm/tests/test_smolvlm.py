"""SmolVLM and Idefics3 on small random checkpoints with the published image geometries."""

import pytest

from tilewise import testing
from tilewise.contract import Checkpoint, CheckpointError, InputError
from tilewise.testing import Case
from tilewise_smolvlm import tilewise_model

CELLS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
MARKERS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]

# model type, tile, patch, merge, longest edge, tokens beside the markers
VARIANTS = {
    "SmolVLM2-256M": ("smolvlm", 512, 16, 4, 2048, ["<global-img>", *CELLS]),
    "SmolVLM-2B": ("idefics3", 384, 14, 3, 1536, ["<global-img>", *CELLS]),
    "Idefics3-8B": ("idefics3", 364, 14, 2, 1456, []),
}


def describe(variant):
    model_type, tile, patch, merge, edge, tokens = VARIANTS[variant]
    tokenizer = testing.small_tokenizer([*MARKERS, *tokens], bos="<|begin_of_text|>", add_bos=not tokens)
    config = {
        "model_type": model_type,
        "scale_factor": merge,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.pad_token_id,
        "tie_word_embeddings": False,
        "vision_config": {"image_size": tile, "patch_size": patch},
        "text_config": {"model_type": "llama", "max_position_embeddings": 8192, "rope_theta": 100000},
    }
    family = {"smolvlm": "SmolVLM", "idefics3": "Idefics3"}[model_type]
    files = {
        "preprocessor_config.json": {
            "image_processor_type": f"{family}ImageProcessor",
            "max_image_size": {"longest_edge": tile},
            "size": {"longest_edge": edge},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "resample": 1,
        },
        "processor_config.json": {"image_seq_len": (tile // patch // merge) ** 2},
    }
    return config, tokenizer, files


@pytest.fixture(scope="module", params=VARIANTS)
def subject(request, tmp_path_factory):
    config, tokenizer, files = describe(request.param)
    folder = testing.save_checkpoint(
        tmp_path_factory.mktemp("model"), testing.shrink(config, tokenizer), tokenizer, files
    )
    return testing.Subject(folder, options=[{"size": {"longest_edge": 700}}, {}, {"do_image_splitting": False}])


@pytest.mark.parametrize("law", testing.LAWS)
def test_the_plugin_obeys_the_law(subject, law):
    law(subject)


def test_a_wrong_image_changes_the_result(subject):
    testing.sensitivity(subject)


def test_plans_have_the_references_token_counts(subject):
    assert testing.sweep(subject, 100) > 250


def test_tiny_images_are_not_mistaken_for_channels(subject):
    testing.parity(subject, Case((1, 1), (3, 1), options={"size": {"longest_edge": 300}}))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_weight_is_consumed_at_full_size(variant, tmp_path):
    folder = testing.save_metadata(tmp_path, *describe(variant))
    testing.check_weight_names(folder, testing.transformers_weight_names(folder))


@pytest.mark.parametrize("habit", [{"truncation": True, "max_length": 8}, {"padding": "max_length", "max_length": 999}])
def test_a_tokenizer_saved_while_it_truncates_or_pads_gives_the_same_plans(habit, tmp_path):
    config, tokenizer, files = describe("SmolVLM2-256M")
    usual = testing.Subject(testing.save_metadata(tmp_path / "usual", config, tokenizer, files))
    tokenizer("as in fine-tuning", **habit)
    tuned = testing.Subject(testing.save_metadata(tmp_path / "tuned", config, tokenizer, files))
    assert tuned.plans(Case((900, 200))) == usual.plans(Case((900, 200)))


def test_an_edge_beyond_the_references_limit_is_refused(subject):
    with pytest.raises(InputError, match=r"longest_edge.*4096"):
        subject.parsed({"size": {"longest_edge": 4097}})


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [("preprocessor_config.json", "do_resize", False), ("processor_config.json", "image_seq_len", 169)],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(file, name, value, tmp_path):
    config, tokenizer, files = describe("SmolVLM2-256M")
    files[file][name] = value
    with pytest.raises(CheckpointError, match=name):
        tilewise_model(Checkpoint.open(testing.save_metadata(tmp_path, config, tokenizer, files)))
