"""Embeddings, features and batches, through the Python API."""

import numpy as np
import pytest
import torch
import transformers

from tilewise import LLM, InputError, SamplingParams
from tilewise.contract import ImageEmbeddings
from tilewise.testing import Case, picture

from .variants import LLAVA, NEXT, ONEVISION

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
THREE = Case((640, 480), (200, 500), (336, 336))


def generate(llm, *images, count):
    """A batch, each of whose prompts has `count` images."""
    prompts = [{"prompt": "Look at" + "<image>\n" * count, "multi_modal_data": {"image": each}} for each in images]
    return llm.generate(prompts, GREEDY, use_tqdm=False)


def assert_same(ours, theirs):
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert ours.outputs[0].cumulative_logprob == pytest.approx(theirs.outputs[0].cumulative_logprob, abs=1e-3)


@pytest.fixture(scope="module")
def encoded(subject_of):
    """The features and the embeddings of three images, as transformers computes them."""
    subject = subject_of(LLAVA)
    model = transformers.LlavaForConditionalGeneration.from_pretrained(subject.checkpoint.folder).model
    pixels = subject.reference.processor.image_processor(THREE.images(), return_tensors="pt").pixel_values
    with torch.no_grad():
        features = model.vision_tower(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
        return {"features": features, "embeddings": model.multi_modal_projector(features)}


@pytest.mark.parametrize("kind", ["features", "embeddings"])
def test_one_tensor_in_another_dtype_stands_for_several_images(subject_of, encoded, kind):
    values = encoded[kind].double()
    forms = [THREE.images(), values, {"image_embeds": values}, list(values)]
    expected, *outputs = generate(subject_of(LLAVA).llm(), *forms, count=3)
    for output in outputs:
        assert_same(output, expected)


@pytest.mark.parametrize("kind", ["features", "embeddings"])
@pytest.mark.parametrize(("given", "model"), [(torch.float16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_values_are_cast_to_the_models_dtype(subject_of, encoded, kind, given, model):
    llm, values = subject_of(LLAVA).llm(dtype=model), encoded[kind].to(given)
    ours, theirs = llm.embed_images([ImageEmbeddings(values[0]), ImageEmbeddings(values[0].to(model))], use_tqdm=False)
    assert ours.values.equal(theirs.values)
    [output] = generate(llm, values, count=3)
    assert len(output.outputs[0].token_ids) == GREEDY.max_tokens


def test_images_features_and_embeddings_mix_in_a_prompt_and_a_batch(subject_of, encoded):
    llm, images = subject_of(LLAVA).llm(), THREE.images()
    mixed = [encoded["features"][0], images[1], encoded["embeddings"][2]]
    forward, backward = generate(llm, mixed, mixed[::-1], count=3)
    assert_same(forward, *generate(llm, images, count=3))
    assert_same(backward, *generate(llm, images[::-1], count=3))


def test_embeddings_of_different_lengths_share_a_prompt(subject_of):
    llm, images = subject_of(NEXT).llm(), [picture((300, 100)), picture((100, 400))]
    embeddings = [item.values for item in llm.embed_images(images, use_tqdm=False)]
    assert len(embeddings[0]) != len(embeddings[1])
    assert_same(*generate(llm, embeddings, images, count=2))


def test_a_canvas_cannot_be_given_as_features(subject_of):
    with pytest.raises(InputError, match="are 32 wide, but must be 48"):
        generate(subject_of(NEXT).llm(), torch.zeros(576, 32), count=1)


def test_onevision_answers_one_and_two_images_in_a_batch_as_it_does_alone(subject_of):
    llm = LLM(subject_of(ONEVISION).checkpoint.folder, dtype="float32", max_model_len=4096)
    parts = [{"type": "image", "image": picture(size)} for size in [(500, 200), (200, 500)]]
    chats = [[{"role": "user", "content": [*parts[:n], {"type": "text", "text": "What is this?"}]}] for n in (1, 2)]
    together = llm.chat(chats, GREEDY, use_tqdm=False)
    for chat, output in zip(chats, together, strict=True):
        assert_same(output, *subject_of(ONEVISION).llm().chat(chat, GREEDY, use_tqdm=False))


@pytest.mark.parametrize("size", [(918, 1850), (1850, 918)], ids=str)
def test_single_pixels_beside_a_photograph_are_served_as_arrays_too(subject_of, size):
    images = Case((1, 1), (1, 1), size).images()
    arrays = [np.asarray(image) for image in images]
    assert_same(*generate(subject_of(ONEVISION).llm(), arrays, images, count=3))


def test_the_profiling_run_passes_with_ten_images_allowed(subject_of):
    settings = {"max_model_len": 8192, "limit_mm_per_prompt": {"image": 10}, "skip_mm_profiling": False}
    llm = LLM(subject_of(NEXT).checkpoint.folder, dtype="float32", **settings)
    image = picture((300, 100))
    assert_same(*generate(llm, image, count=1), *generate(subject_of(NEXT).llm(), image, count=1))
