"""Embeddings, options and stop tokens, as a user's program meets them."""

import pytest
import torch

from tilewise import LLM, InputError, SamplingParams
from tilewise.testing import picture

PLACEHOLDER = "(<image>./</image>)"
WIDTH = 256
NINE, THREE = (1920, 1080), (640, 480)  # an overview with 2x4 slices, and one with 1x2
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, best_of=1)


def ask(image=None, images=1, **options):
    question = "" if image is None else f"{PLACEHOLDER}\n" * images
    return {
        "prompt": f"<|im_start|>user\n{question}What is this?<|im_end|>\n<|im_start|>assistant\n",
        "multi_modal_data": {"image": image},
        "mm_processor_kwargs": options,
    }


def embeds(slices, rows=64):
    return torch.randn(slices, rows, WIDTH, generator=torch.Generator().manual_seed(slices)).bfloat16()


def logprobs(output):
    completion = output.outputs[0]
    return [step[token].logprob for token, step in zip(completion.token_ids, completion.logprobs, strict=True)]


def assert_same(ours, theirs, tolerance=1e-3):
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=tolerance)


@pytest.fixture
def llm(subjects):
    return subjects("2.6").llm()


def mixed_requests():
    return [
        ask({"image_embeds": embeds(9), "image_size_list": [NINE]}),
        ask({"image_embeds": embeds(3), "image_size_list": [THREE]}),
        ask(picture((700, 500))),
        ask(),
    ]


def test_nine_and_three_slices_of_embeddings_share_a_batch_with_an_image_and_a_text(llm):
    requests = mixed_requests()
    alone = [llm.generate(request, GREEDY)[0] for request in requests]
    for count in (2, 4):
        for ours, theirs in zip(llm.generate(requests[:count], GREEDY), alone[:count], strict=True):
            assert_same(ours, theirs)
    row = llm.get_tokenizer().unk_token_id
    assert [output.prompt_token_ids.count(row) for output in alone] == [9 * 64, 3 * 64, 3 * 64, 0]


def test_that_batch_is_served_under_vllms_usual_settings(subjects):
    llm = LLM(subjects("2.6").checkpoint.folder, trust_remote_code=True, dtype="auto", gpu_memory_utilization=0.9)
    requests = mixed_requests()
    first = GREEDY.model_copy(update={"max_tokens": 1})
    together = llm.generate(requests[:2], first) + llm.generate(requests, first)
    for request, ours in zip(requests[:2] + requests, together, strict=True):
        llm.reset_prefix_cache()
        assert_same(ours, llm.generate(request, first)[0], tolerance=0.05)  # auto may be bfloat16


def test_the_profiling_run_serves_the_costliest_image(subjects):
    llm = LLM(subjects("2.6").checkpoint.folder, skip_mm_profiling=False, dtype="float32", max_num_seqs=4)
    request = ask(picture(THREE))
    assert_same(llm.generate(request, GREEDY)[0], subjects("2.6").llm().generate(request, GREEDY)[0])


def test_every_form_of_an_images_embeddings_gives_its_answer(llm):
    image = picture(THREE)
    flat = llm.embed_images([image])[0].values
    sliced = flat.reshape(3, 64, WIDTH)
    forms = [
        {"image_embeds": sliced, "image_size_list": [THREE]},
        {"image_embeds": sliced, "image_sizes": [THREE]},
        {"image_embeds": [sliced], "image_sizes": torch.tensor([THREE])},
        {"image_embeds": sliced[None], "image_sizes": [THREE]},
        {"image_embeds": flat.reshape(-1, WIDTH), "image_sizes": THREE},
    ]
    expected, *outputs = llm.generate([ask(item) for item in (image, *forms)], GREEDY)
    for output in outputs:
        assert_same(output, expected)


def test_the_embeddings_of_unsliced_images_need_no_sizes(llm):
    images = [picture((200, 300)), picture((400, 100))]
    stacked = torch.stack([item.values.reshape(64, WIDTH) for item in llm.embed_images(images)])
    assert_same(*llm.generate([ask(stacked, images=2), ask(images, images=2)], GREEDY))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (ask({"image_embeds": embeds(9), "image_size_list": [THREE]}), "have 9 slices, but a 640x480 image has 3"),
        (ask({"image_embeds": embeds(3), "image_sizes": [NINE]}), "have 3 slices, but a 1920x1080 image has 9"),
        (ask({"image_embeds": embeds(3), "image_sizes": [THREE]}, max_slice_nums=1), "has 1,.*max_slice_nums=1"),
        (ask({"image_embeds": embeds(2, rows=96), "image_sizes": [THREE]}), r"\[2, 96, 256\] are not \[slices, 64"),
        (ask([embeds(3)]), "grid of these 192 rows is unknown.*image_sizes"),
        (ask([torch.zeros(100, WIDTH)]), "100 rows, but a tile has 64"),
        (ask(picture(THREE), max_slice_nums=0), "max_slice_nums=0"),
        (ask(picture(THREE), max_slice_nums=10**9), "max_slice_nums=1000000000.*36"),
    ],
)
def test_a_request_that_contradicts_itself_fails_alone(llm, request_, message):
    failed, served = llm.generate([request_, ask()], GREEDY, return_exceptions=True)
    assert len(served.outputs[0].token_ids) == 6
    with pytest.raises(InputError, match=message):
        raise failed


@pytest.mark.parametrize(
    "habit",
    [{"truncation": True, "max_length": 2}, {"split_special_tokens": True}],
)
def test_a_programs_own_call_of_the_tokenizer_does_not_change_an_images_tokens(llm, habit):
    request = ask(picture(THREE))
    [before] = llm.generate(request, GREEDY)
    llm.get_tokenizer()("its own text", **habit)
    assert llm.generate(request, GREEDY)[0].prompt_token_ids == before.prompt_token_ids


def test_version_2_5_refuses_to_number_images(subjects):
    with pytest.raises(InputError, match=r"use_image_id=True, but MiniCPM-V 2\.5"):
        subjects("2.5").llm().generate(ask(picture((9, 9)), use_image_id=True))


@pytest.mark.parametrize(
    ("version", "marker"),
    [("2.5", "<|eot_id|>"), ("2.5", "<|end_of_text|>"), ("2.6", "<|im_end|>"), ("2.6", "<|endoftext|>")],
)
def test_a_chat_stops_at_the_end_of_the_turn_without_showing_it(subject, marker):
    end = subject.spec.processor.hf.token_id(marker)
    params = SamplingParams(temperature=0, min_tokens=2, logit_bias={end: 100})
    completion = subject.llm().chat([{"role": "user", "content": "Hi"}], params)[0].outputs[0]
    assert (completion.finish_reason, completion.token_ids[2:]) == ("stop", [end])
    assert marker not in completion.text


def test_grounding_tags_stay_in_the_answer(subject):
    params = SamplingParams(temperature=0, max_tokens=2, logit_bias={subject.spec.processor.hf.token_id("<box>"): 100})
    assert subject.llm().chat([{"role": "user", "content": "Where?"}], params)[0].outputs[0].text == "<box><box>"
