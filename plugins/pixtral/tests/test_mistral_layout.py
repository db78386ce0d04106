"""Mistral's layout, against numbers from mistral-common and mistral-inference."""

import json
import shutil

import numpy as np
import pytest
import torch

from tilewise import LLM, InputError, SamplingParams, testing
from tilewise.contract import Checkpoint, CheckpointError, Grid, Size, Slot
from tilewise.runner.weights import Model, load_weights
from tilewise_pixtral import tilewise_model

from . import mistral_layout as mistral
from .mistral_layout import noise

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=20, ignore_eos=True)


@pytest.fixture(scope="module", params=["pixtral", "small"])
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def folder(variant, tmp_path_factory):
    return mistral.write(tmp_path_factory.mktemp(variant), variant)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, dtype="float32", max_model_len=4096)


@pytest.fixture(scope="module")
def subject(folder):
    return testing.Subject(folder, reference=None, options=[{"size": {"longest_edge": 300}}, {}], patches=2500)


@pytest.fixture(scope="module")
def processor(subject):
    return subject.spec.processor


def plan(processor, size):
    return processor.plan(Size(*size), Slot(0, 1, processor.options_type()))


def edited(folder, copy, file, edit):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    content = json.loads((copy / file).read_bytes())
    edit(content)
    (copy / file).write_text(json.dumps(content))
    return Checkpoint.open(copy)


def messages(turns):
    def part(value):
        return value if isinstance(value, str) else {"type": "image", "image": noise(*value)}

    return [{"role": role, "content": [part(value) for value in parts]} for role, *parts in turns]


@pytest.mark.parametrize("law", [law for law in (*testing.LAWS, testing.sensitivity) if law is not testing.parity])
def test_the_plugin_obeys_the_law(subject, law):
    law(subject)


@pytest.mark.parametrize("name", mistral.golden("pixtral")["chats"])
def test_a_chat_has_mistral_commons_tokens(llm, variant, name):
    chat = mistral.golden(variant)["chats"][name]
    [output] = llm.chat(messages(chat["turns"]), SamplingParams(max_tokens=1), use_tqdm=False)
    assert list(output.prompt_token_ids) == chat["tokens"]


@pytest.mark.parametrize("name", mistral.golden("pixtral")["answers"])
def test_an_answer_has_mistral_inferences_logprobs(llm, variant, name):
    answer = mistral.golden(variant)["answers"][name]
    [output] = llm.chat(messages(answer["turns"]), GREEDY, use_tqdm=False)
    assert len(output.prompt_token_ids) == answer["prompt_length"]
    for ours, theirs in zip(output.outputs[0].logprobs, answer["top_logprobs"], strict=True):
        assert {token: ours[token].logprob for token, _ in theirs} == pytest.approx(dict(theirs), abs=1e-3)


def test_plans_have_mistral_commons_grids(processor, variant):
    for width, height, columns, rows in mistral.golden(variant)["grids"]:
        planned = plan(processor, (width, height))
        assert planned.tiles == (Grid(rows, columns).size({"pixtral": 16, "small": 28}[variant]),)
        assert list(planned.tokens) == ([10] * columns + [12]) * (rows - 1) + [10] * columns + [13]


def test_tiles_have_mistral_commons_pixels(processor, variant):
    for case in mistral.golden(variant)["pixels"]:
        [tile] = processor.tiles(noise(*case["size"]), plan(processor, case["size"]))
        assert list(tile.shape) == case["shape"]
        samples = tile.numpy().ravel()[np.linspace(0, tile.numel() - 1, len(case["samples"])).astype(int)]
        # The golden files keep two decimals, and OpenCV is less exact for an image that is one pixel wide.
        assert samples == pytest.approx(case["samples"], abs=0.1 if 1 in case["size"] else 0.01)


def test_a_raw_prompt_starts_with_one_start_token(llm):
    outputs = llm.generate(["[INST]is[/INST]", "<s>[INST]is[/INST]"], SamplingParams(max_tokens=1), use_tqdm=False)
    assert [list(output.prompt_token_ids) for output in outputs] == [[1, 3, 281, 4]] * 2


def test_a_chat_stops_at_the_end_token_and_does_not_show_it(llm):
    [output] = llm.chat(messages([["user", [20, 10], "is"]]), SamplingParams(logit_bias={2: 100}), use_tqdm=False)
    assert (output.outputs[0].finish_reason, output.outputs[0].text) == ("stop", "")


def test_the_assistants_last_message_can_be_continued(llm):
    chat = messages([["user", "What"], ["assistant", "is"]])
    [output] = llm.chat(chat, GREEDY, use_tqdm=False, add_generation_prompt=False, continue_final_message=True)
    assert output.prompt == "<s>[INST]What[/INST]is"


@pytest.mark.parametrize(
    ("turn", "error"),
    [(["system", [8, 8]], "may hold images"), (["assistant", [8, 8]], "may hold images"), (["assistant", ""], "empty")],
)
def test_a_chat_that_mistral_common_refuses_is_refused(llm, turn, error):
    with pytest.raises(InputError, match=error):
        llm.chat(messages([["user", "What"], turn, ["user", "is"]]), use_tqdm=False)


def test_break_and_end_ids_come_from_the_checkpoint(tmp_path):
    params, tekken = mistral.params("small"), mistral.tekken("small")
    params["vision_encoder"] |= {"image_break_token_id": 14, "image_end_token_id": 15}
    for rank, token in enumerate(["[PREFIX]", "[MIDDLE]", "[IMG_BREAK]", "[IMG_END]"], 12):
        tekken["special_tokens"][rank]["token_str"] = token
    (tmp_path / "params.json").write_text(json.dumps(params))
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    assert plan(tilewise_model(Checkpoint.open(tmp_path)).processor, (28, 56)).tokens == (10, 14, 10, 15)


@pytest.mark.parametrize(
    ("file", "edit", "named"),
    [
        ("params.json", lambda p: p.update(moe={"num_experts": 8}), "moe"),
        ("params.json", lambda p: p.update(yarn={"factor": 16}), "yarn"),
        ("params.json", lambda p: p.update(sliding_window=[4096, None]), "sliding_window"),
        ("params.json", lambda p: p.pop("dim"), "dim"),
        ("params.json", lambda p: p["vision_encoder"].update(mm_projector_id="pool"), "mm_projector_id"),
        ("params.json", lambda p: p["vision_encoder"].update(mm_projector_id="", spatial_merge_size=2), "merge_size"),
        ("params.json", lambda p: p["vision_encoder"].update(image_end_token_id=15), "image_end_token_id is 15"),
        ("tekken.json", lambda t: t["config"].update(version="v15"), "v15"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(folder, tmp_path, file, edit, named):
    with pytest.raises(CheckpointError, match=named):
        tilewise_model(edited(folder, tmp_path, file, edit))


def test_features_that_are_saved_as_off_are_not_refused(folder, tmp_path):
    checkpoint = edited(folder, tmp_path, "params.json", lambda p: p.update(moe=None, lora=None, max_batch_size=0))
    assert tilewise_model(checkpoint).decoder.width == 40


def test_a_missing_tokenizer_is_named(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(mistral.params("pixtral")))
    with pytest.raises(CheckpointError, match=r"neither tokenizer\.json nor tekken\.json"):
        tilewise_model(Checkpoint.open(tmp_path))


def test_a_mistral_model_without_a_tower_is_not_claimed(folder, tmp_path):
    assert tilewise_model(edited(folder, tmp_path, "params.json", lambda p: p.pop("vision_encoder"))) is None


def test_at_full_size_mistral_inferences_weights_fill_the_model(folder, variant, tmp_path):
    settings = mistral.FULL_SIZE[variant]
    spec = tilewise_model(edited(folder, tmp_path, "params.json", lambda p: p.update(settings)))
    shapes = mistral.every_layer(mistral.golden(variant)["full_size_shapes"], settings)
    weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    model = Model(spec, spec.decoder.max_context)
    assert sum(p.numel() for p in model.parameters()) == sum(weight.numel() for weight in weights.values())
    load_weights(model, spec, weights, torch.bfloat16, torch.device("meta"))
