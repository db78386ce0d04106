"""transformers' layout, against transformers, and repositories that mix the two layouts."""

import json
import shutil

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from tilewise import LLM, InputError, SamplingParams, testing
from tilewise.contract import Checkpoint, CheckpointError, ImageEmbeddings, Size
from tilewise.plugins import registry
from tilewise.testing import Case, picture
from tilewise_pixtral import tilewise_model
from tilewise_pixtral.tokenizer import from_tekken

from . import mistral_layout as mistral

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
SHORT = {"size": {"longest_edge": 300}}

TEXT = {"model_type": "mistral", "hidden_size": 5120, "head_dim": 128, "num_attention_heads": 32}
TEXT |= {"num_key_value_heads": 8, "num_hidden_layers": 40, "vocab_size": 131072, "max_position_embeddings": 131072}
TEXT |= {"rms_norm_eps": 1e-5, "rope_theta": 1e9, "sliding_window": None}
TOWER = {"model_type": "pixtral", "head_dim": 64, "hidden_act": "silu", "rope_theta": 1e4}
CONFIGS = {
    "pixtral": {
        "model_type": "llava",
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "text_config": TEXT | {"intermediate_size": 14336},
        "vision_config": TOWER | {"image_size": 1024, "patch_size": 16},
    },
    "small": {
        "model_type": "mistral3",
        "spatial_merge_size": 2,
        "text_config": TEXT | {"intermediate_size": 32768},
        "vision_config": TOWER | {"image_size": 1540, "patch_size": 14},
    },
}


def describe(variant, tokenizer=None):
    """None of the image tokens has the id that it has in the published models."""
    controls = ["[IMG_END]", "[IMG]", "[IMG_BREAK]", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    tokenizer = tokenizer or testing.small_tokenizer(controls, bos="<s>", add_bos=True)
    config = CONFIGS[variant] | {"image_token_index": tokenizer.convert_tokens_to_ids("[IMG]")}
    tower = config["vision_config"]
    files = {
        "preprocessor_config.json": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": tower["patch_size"],
            "size": {"longest_edge": tower["image_size"]},
        },
        "processor_config.json": {
            "processor_class": "PixtralProcessor",
            "patch_size": tower["patch_size"],
            "spatial_merge_size": config.get("spatial_merge_size", 1),
        },
    }
    return config, tokenizer, files


def save(folder, variant, tokenizer=None):
    config, tokenizer, files = describe(variant, tokenizer)
    small = testing.shrink(config, tokenizer, width=32, vision_width=16)
    return testing.save_checkpoint(folder, small, tokenizer, files)


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    folders = {variant: save(tmp_path_factory.mktemp(variant), variant) for variant in CONFIGS}
    return {variant: testing.Subject(folder, options=[SHORT, {}], patches=2500) for variant, folder in folders.items()}


@pytest.fixture(params=CONFIGS)
def subject(request, subjects):
    return subjects[request.param]


@pytest.mark.parametrize("law", [*testing.LAWS, testing.sensitivity])
def test_the_plugin_obeys_the_law(subject, law):
    law(subject)


def test_bfloat16_is_as_accurate_as_the_references(subject):
    testing.bfloat16(subject, Case((200, 120), (90, 150)))


def test_plans_have_the_references_token_counts(subject):
    assert testing.sweep(subject, 60) > 80


def test_tiny_images_are_not_mistaken_for_channels(subject):
    testing.parity(subject, Case((1, 1), (3, 1), (3, 3)))


@pytest.mark.parametrize(("size", "tile"), [((1, 5000), (16, 1024)), ((5000, 1), (1024, 16))])
def test_a_side_that_the_reference_shrinks_to_nothing_is_one_patch(subjects, size, tile):
    subject = subjects["pixtral"]
    assert subject.plans(Case(size))[0].tiles == (tile,)
    assert len(subject.answer(Case(size)).tokens) == 4


@pytest.mark.parametrize(("size", "tile"), [((1080, 675), (1092, 700)), ((675, 1080), (700, 1092))])
def test_mistral_smalls_sides_are_multiples_of_a_merged_patch(subjects, size, tile):
    assert subjects["small"].plans(Case(size))[0].tiles == (tile,)
    testing.parity(subjects["small"], Case(size))


def test_two_images_in_one_encoder_call_do_not_attend_to_each_other(subject):
    testing.independence(subject, Case((100, 60), (50, 130)))


def test_pixtral_starts_with_profiling_beside_llava_and_serves_images_of_different_sizes(subjects):
    pytest.importorskip("tilewise_llava")
    assert {"llava", "pixtral"} <= {plugin.name for plugin in registry().plugins if not plugin.error}
    llm = LLM(subjects["pixtral"].checkpoint.folder, skip_mm_profiling=False, dtype="float32", max_model_len=8192)
    prompts = [
        {
            "prompt": f"<s>[INST]{'[IMG]' * len(sizes)}What is this?[/INST]",
            "multi_modal_data": {"image": [picture(size) for size in sizes]},
        }
        for sizes in [[(400, 300), (200, 300), (1300, 150), (17, 17)], [(500, 500), (1, 1)]]
    ]
    together = llm.generate(prompts, GREEDY, use_tqdm=False)
    row = llm.get_tokenizer().convert_tokens_to_ids("[IMG]")
    assert [output.prompt_token_ids.count(row) for output in together] == [25 * 19 + 13 * 19 + 64 * 8 + 4, 32 * 32 + 1]
    for prompt, batched in zip(prompts, together, strict=True):
        llm.reset_prefix_cache()
        [alone] = llm.generate(prompt, GREEDY, use_tqdm=False)
        assert batched.outputs[0].token_ids == alone.outputs[0].token_ids
        assert batched.outputs[0].cumulative_logprob == pytest.approx(alone.outputs[0].cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize(
    ("item", "options", "error"),
    [
        (ImageEmbeddings(torch.zeros(6, 32)), {}, "give the image's size in image_sizes"),
        (ImageEmbeddings(torch.zeros(6, 32), Size(64, 32)), {}, "have 6 rows, but their image takes 8"),
        (picture((8, 8)), {"size": {"longest_edge": 0}}, "longest_edge"),
        (picture((8, 8)), {"size": {"longest_edge": 10**9}}, "4096"),
        (picture((1100, 1100)), {"size": {"longest_edge": 2048}}, "give them to the engine"),
    ],
)
def test_bad_embeddings_and_options_are_refused_with_the_reason(subjects, item, options, error):
    prompt = {"prompt": "[IMG]", "multi_modal_data": {"image": [item]}, "mm_processor_kwargs": options}
    with pytest.raises(InputError, match=error):
        subjects["pixtral"].llm({}).generate(prompt, use_tqdm=False)


def chat_prompt(folder):
    parts = [{"type": "image", "image": picture((8, 8))}, {"type": "text", "text": "What?"}]
    messages = [{"role": "system", "content": "Look."}, {"role": "user", "content": parts}]
    llm = LLM(folder, max_model_len=64, load_format="dummy")
    return llm.chat(messages, GREEDY, use_tqdm=False)[0].prompt


@pytest.mark.parametrize(
    ("variant", "prompt"),
    [
        ("pixtral", "<s>[INST]Look.\n\n[IMG]What?[/INST]"),
        ("small", "<s>[SYSTEM_PROMPT]Look.[/SYSTEM_PROMPT][INST][IMG]What?[/INST]"),
    ],
)
def test_a_checkpoint_whose_template_knows_no_images_chats_in_mistrals_format(subjects, tmp_path, variant, prompt):
    shutil.copytree(subjects[variant].checkpoint.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert chat_prompt(tmp_path) == prompt


@pytest.mark.parametrize("key", ["text", "content"])
def test_the_checkpoints_template_is_used_whichever_key_it_reads_text_from(subjects, tmp_path, key):
    shutil.copytree(subjects["pixtral"].checkpoint.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(
        "Q:{% for chunk in messages[-1].content %}{% if chunk.type == 'image' %}[IMG]{% else %}"
        '{{- chunk["' + key + '"] }}{% endif %}{% endfor %}'
    )
    assert chat_prompt(tmp_path) == "Q:[IMG]What?"


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("config.json", {"vision_feature_layer": -2}),
        ("config.json", {"vision_feature_select_strategy": "default"}),
        ("preprocessor_config.json", {"do_resize": False}),
        ("preprocessor_config.json", {"do_center_crop": True}),
        ("preprocessor_config.json", {"size": {"height": 512, "width": 256}}),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, file, setting):
    path = testing.save_metadata(tmp_path, *describe("pixtral")) / file
    path.write_text(json.dumps(json.loads(path.read_bytes()) | setting))
    with pytest.raises(CheckpointError, match=f"^{next(iter(setting))} is "):
        tilewise_model(Checkpoint.open(tmp_path))


def test_mistral_small_3_1s_tokenizer_splits_words_as_the_model_was_trained(tmp_path):
    config, _, files = describe("small")
    # transformers mends only a vocabulary of the real size.
    tokens = ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "in", "Brief", "inBrief", *map(str, range(100_000))]
    backend = Tokenizer(models.WordLevel({token: id_ for id_, token in enumerate(tokens)}))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated")])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend)
    testing.save_metadata(tmp_path, config | {"image_token_index": 0}, tokenizer, files)
    assert tilewise_model(Checkpoint.open(tmp_path)).processor.hf.encode("inBrief") == (3, 4)


def test_llava_with_another_tower_is_not_claimed(tmp_path):
    config = {"model_type": "llava", "vision_config": {"model_type": "clip_vision_model"}}
    assert tilewise_model(Checkpoint.open(testing.save_metadata(tmp_path, config, None))) is None


@pytest.mark.parametrize("variant", CONFIGS)
def test_every_weight_is_consumed_at_full_size_as_saved_and_as_in_a_state_dict(variant, tmp_path):
    folder = testing.save_metadata(tmp_path, *describe(variant))
    testing.check_weight_names(folder, testing.transformers_weight_names(folder))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(Checkpoint.open(folder).load_config())
    testing.check_weight_names(folder, list(model.state_dict()))


@pytest.mark.parametrize("name", ["mistral-community/pixtral-12b", "unsloth/Pixtral-12B-2409"])
def test_a_published_config_takes_the_weights_that_transformers_saves(published, name, tmp_path):
    from_tekken(mistral.tekken("pixtral")).save_pretrained(tmp_path)
    folder = published(name)
    testing.check_weight_names(folder, testing.transformers_weight_names(folder), tokenizer=tmp_path)


@pytest.fixture
def both(tmp_path):
    """As Mistral Small 3.1 is published. The two sets of weights differ in width, so neither passes for the other."""
    return mistral.write(save(tmp_path / "both", "small", from_tekken(mistral.tekken("small"))), "small")


def without(folder, *patterns):
    return shutil.copytree(folder, folder.with_name("rest"), ignore=shutil.ignore_patterns(*patterns))


# transformers shrinks its short side to 28 pixels and mistral-common to 29, which takes a second row.
TELLING = Case((4620, 86))


def test_a_repository_with_both_layouts_follows_transformers(both):
    testing.parity(
        testing.Subject(both, reference=testing.TransformersReference(without(both, "tekken.json"))), TELLING
    )


def test_with_only_mistrals_weights_downloaded_it_follows_mistral(both):
    subject = testing.Subject(without(both, "model.safetensors"), reference=None)
    assert subject.spec.decoder.width == 40
    assert subject.plans(TELLING)[0].tiles == ((1540, 56),)
    assert len(subject.answer(TELLING).tokens) == 4


def test_mistral_small_3_2_runs_transformers_weights_on_mistral_commons_images(both):
    folder = without(both, "*processor_config.json", "tokenizer*", "chat_template*")
    (both / "tekken.json").unlink()  # or the reference would prefer mistral-common, if that is installed
    subject = testing.Subject(folder, reference=testing.TransformersReference(both))
    assert subject.plans(TELLING)[0].tiles == ((1540, 56),)
    testing.parity(subject, Case((84, 56), (28, 140)))  # which neither resizes
