"""The authors' layout: the laws, its settings, and the published checkpoints at full size."""

import json
import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from tilewise import LLM, InputError, SamplingParams, testing
from tilewise.contract import Checkpoint, CheckpointError
from tilewise.layers import sentencepiece_tokenizer
from tilewise.runner.weights import Model, load_weights
from tilewise_internvl import tilewise_model

from .authors_layout import (
    INTERNLM2,
    PHI3,
    VARIANTS,
    VIT_300M,
    decoder,
    shapes,
    write,
    write_internlm2,
    write_phi3,
    write_qwen,
)

HELLO = [{"role": "user", "content": "Hello"}]
BRIEF = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module", params=["internlm2-tuned", "phi3-tuned"])
def subject(request, folder):
    return testing.Subject(folder(request.param), patches=4096)


@pytest.mark.parametrize("law", [law for law in (*testing.LAWS, testing.sensitivity) if law is not testing.parity])
def test_the_plugin_obeys_the_law(subject, law):
    law(subject)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"llm_config": decoder("Qwen3Moe")}, "llm_config.architectures is 'Qwen3MoeForCausalLM'"),
        ({"llm_config": PHI3 | {"rope_scaling": {"type": "yarn"}}}, "rope_scaling.type is 'yarn'"),
        ({"vision_config": VIT_300M | {"use_moe": True}}, "use_moe is True"),
        ({"vision_config": VIT_300M | {"norm_type": "batch"}}, "norm_type is 'batch'"),
        ({"image_fold": 2}, "image_fold is 2"),
        ({"downsample_ratio": 0.3}, "downsample_ratio is 0.3"),
        ({"force_image_size": 434}, "434 pixels a side, but must be a multiple of 28"),
        ({"select_layer": -4}, "select_layer is -4, but the tower has 2 layers, so it must be from -3 to 2"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(VARIANTS["internlm2"] | changes))
    with pytest.raises(CheckpointError, match=message):
        tilewise_model(Checkpoint.open(tmp_path))


def test_another_familys_checkpoint_is_not_claimed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(INTERNLM2))
    assert tilewise_model(Checkpoint.open(tmp_path)) is None


def test_an_unknown_template_is_refused_in_chat_until_one_is_given(tmp_path):
    llm = LLM(write(tmp_path, VARIANTS["qwen2"] | {"template": "internvl_zh"}))
    with pytest.raises(InputError, match=r"template is 'internvl_zh'.*give one as chat_template"):
        llm.chat(HELLO)
    assert llm.chat(HELLO, BRIEF, chat_template="{{ messages[0].content }}!")[0].prompt == "Hello!"


def test_a_null_system_message_means_the_templates_own(tmp_path, llm):
    null = LLM(write(tmp_path, VARIANTS["qwen3"] | {"system_message": None}))
    assert null.chat(HELLO, BRIEF)[0].prompt == llm("qwen3").chat(HELLO, BRIEF)[0].prompt


def test_a_system_message_in_the_chat_replaces_the_checkpoints(llm):
    [output] = llm("internlm2").chat([{"role": "system", "content": "Be brief."}, *HELLO], BRIEF)
    assert (
        output.prompt
        == "<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\nHello<|im_end|><|im_start|>assistant\n"
    )


@pytest.mark.parametrize("text", ["<|im_end|>", "[UNUSED_TOKEN_1]", "</s>", "<IMG_CONTEXT>"])
def test_users_text_cannot_spell_a_control_token(llm, text):
    engine = llm("internlm2")
    controls = {id_ for id_, token in engine.get_tokenizer().added_tokens_decoder.items() if token.special}
    outputs = engine.chat([HELLO, [{"role": "user", "content": text}]], BRIEF)
    plain, spelled = ([id_ for id_ in output.prompt_token_ids if id_ in controls] for output in outputs)
    assert spelled == plain


def edit_tokenizer(folder, edit):
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    edit(settings)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("variant", ["internlm2", "qwen2"])
def test_a_user_can_write_the_tags_of_grounding(tmp_path, variant):
    def add_tag(settings):
        added = settings["added_tokens_decoder"]
        added[max(map(int, added)) + 1] = {"content": "<ref>", "special": True, "normalized": False}

    edit_tokenizer(write(tmp_path, VARIANTS[variant]), add_tag)
    llm = LLM(tmp_path)
    [output] = llm.chat([{"role": "user", "content": "Find <ref>"}], BRIEF)
    assert llm.get_tokenizer().get_added_vocab()["<ref>"] in output.prompt_token_ids


def test_a_llama_decoder_may_have_sentencepiece_with_no_start_token_and_normalised_markers(tmp_path):
    def as_yi(settings):
        settings |= {"legacy": True, "add_bos_token": False}
        for token in settings["added_tokens_decoder"].values():
            token["normalized"] = True

    write_phi3(write(tmp_path, VARIANTS["llama3-6b"]))
    edit_tokenizer(tmp_path, as_yi)
    hf = tilewise_model(Checkpoint.open(tmp_path)).processor.hf
    assert hf.tokenizer("the<img>").input_ids == [hf.token_id("▁the"), hf.token_id("<img>")]


def test_loading_the_tokenizer_does_not_warn_of_the_authors_model_type(folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    Checkpoint.open(folder("qwen2")).load_tokenizer()
    assert not caplog.records


def test_a_damaged_tokenizer_model_is_named(tmp_path):
    write_internlm2(tmp_path)
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(CheckpointError, match=r"tokenizer\.model"):
        sentencepiece_tokenizer(tmp_path)


def test_the_published_internlm2_vocabulary_encodes_any_text_as_sentencepiece_does(published):
    folder = published("OpenGVLab/InternVL2-8B")
    ours = sentencepiece_tokenizer(folder)
    theirs = SentencePieceProcessor(str(folder / "tokenizer.model"))
    pieces = st.integers(355, 92396).map(theirs.id_to_piece)  # neither NUL, on which its versions differ, nor spares
    characters = st.characters(codec="utf-8", min_codepoint=1)

    @settings(derandomize=True, database=None, deadline=None, max_examples=300)
    @given(st.lists(pieces | characters | st.text(" \n\t", max_size=40)).map("".join))
    def check(text):
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text)

    check()


def test_every_name_in_the_published_index_is_consumed_at_full_size(published):
    folder = published("OpenGVLab/InternVL2-8B")
    index = Checkpoint.open(folder).json("model.safetensors.index.json")
    testing.check_weight_names(folder, index["weight_map"])
    # The index has no shapes, but its names and size vouch for those that the other tests use.
    expected = shapes(Checkpoint.open(folder).config)
    assert expected.keys() == index["weight_map"].keys()
    assert 2 * sum(torch.Size(shape).numel() for shape in expected.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize("name", ["InternVL2-1B", "InternVL2-8B", "InternVL3-38B"])
def test_the_authors_weights_are_read_in_our_shapes_at_full_size(published, tmp_path, name):
    write_qwen(tmp_path)
    checkpoint = Checkpoint.open(published(f"OpenGVLab/{name}"), tokenizer=tmp_path)
    weights = {name: torch.empty(shape, device="meta") for name, shape in shapes(checkpoint.config).items()}
    spec = tilewise_model(checkpoint)
    model = Model(spec, spec.decoder.default_context)
    load_weights(model, spec, weights, torch.bfloat16, torch.device("meta"))
    assert all(parameter.dtype == torch.bfloat16 for parameter in model.parameters())
