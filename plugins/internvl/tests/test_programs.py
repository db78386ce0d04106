"""Programs that crash other engines, where images of different tile counts meet."""

import pytest
import torch

from tilewise import LLM, InputError, SamplingParams

from .authors_layout import WIDTH, picture

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)


def prompt(*images, text="Describe", start="", **options):
    return {
        "prompt": f"{start}<|im_start|>user\n{text}{'<image>' * len(images)}<|im_end|>\n<|im_start|>assistant\n",
        "multi_modal_data": {"image": list(images)},
        "mm_processor_kwargs": options,
    }


def tiles_of(llm, output):
    return output.prompt_token_ids.count(llm.get_tokenizer().convert_tokens_to_ids("<IMG_CONTEXT>")) / 256


def assert_same(ours, theirs):
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    for step, other in zip(ours.outputs[0].logprobs, theirs.outputs[0].logprobs, strict=True):
        expected = {token: entry.logprob for token, entry in other.items()}
        assert {token: entry.logprob for token, entry in step.items()} == pytest.approx(expected, abs=1e-3)


def test_internlm2_serves_800_500_and_800_pixel_images_together(folder, llm):
    engine = LLM(folder("internlm2"), trust_remote_code=True, max_num_seqs=5, max_model_len=8192)
    tokenizer = engine.get_tokenizer()
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|im_start|>", "<|im_end|>"])
    stops += range(3, 259, 8)  # random weights seldom end a turn
    params = SamplingParams(temperature=0.2, max_tokens=8192, top_p=0.5, repetition_penalty=1.0, stop_token_ids=stops)
    texts = {"Describe": 800, "What is this?": 500, "Count": 800}
    prompts = [prompt(picture(side, side), text=text, start="<s>") for text, side in texts.items()]

    outputs = engine.generate(prompts, params)
    assert [tiles_of(engine, output) for output in outputs] == [5, 1, 5]
    for output in outputs:
        assert output.prompt_token_ids[:2] == tokenizer.convert_tokens_to_ids(["<s>", "<|im_start|>"])
        [answer] = output.outputs
        assert answer.token_ids[-1] in stops or len(output.prompt_token_ids) + len(answer.token_ids) == 8192

    exact = llm("internlm2")
    for request, output in zip(prompts, exact.generate(prompts, GREEDY), strict=True):
        assert_same(output, exact.generate(request, GREEDY)[0])


def test_llama3_serves_a_7_tile_and_a_13_tile_image_in_one_request_among_others(llm):
    engine = llm("llama3-6b")
    prompts = [prompt(picture(300, 300)), prompt(picture(900, 600), picture(1200, 1600)), prompt()]
    outputs = engine.generate(prompts, GREEDY)
    assert [tiles_of(engine, output) for output in outputs] == [1, 7 + 13, 0]
    for request, output in zip(prompts, outputs, strict=True):
        assert_same(output, engine.generate(request, GREEDY)[0])


def test_one_image_under_different_options_gets_different_plans_in_one_batch(llm):
    engine, image = llm("qwen2"), picture(600, 300)
    options = [{}, {"max_dynamic_patch": 1}, {"dynamic_image_size": False}, {"min_dynamic_patch": 3}]
    outputs = engine.generate([prompt(image, **each) for each in options], GREEDY)
    assert [tiles_of(engine, output) for output in outputs] == [3, 1, 1, 9]
    assert_same(outputs[1], outputs[2])


def test_an_engine_may_turn_on_tiling_that_its_checkpoint_has_off(folder):
    engine = LLM(folder("phi3-tuned"), mm_processor_kwargs={"dynamic_image_size": True, "max_dynamic_patch": 2})
    assert tiles_of(engine, engine.generate(prompt(picture(600, 300)), GREEDY)[0]) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_dynamic_patch": 5, "max_dynamic_patch": 4}, "min_dynamic_patch is 5, but max_dynamic_patch is only 4"),
        ({"min_dynamic_patch": 0}, "min_dynamic_patch"),
        ({"max_dynamic_patch": 10**9}, "max_dynamic_patch.*128"),
        ({"min_dynamic_patch": 40, "max_dynamic_patch": 40}, "give them to the engine"),
        ({"use_thumbnail": False}, "use_thumbnail"),
    ],
)
def test_bad_options_are_refused_by_name(llm, options, message):
    with pytest.raises(InputError, match=message):
        llm("qwen2").generate(prompt(picture(60, 30), **options))


def test_embeddings_of_different_tile_counts_give_their_images_results_in_either_shape(llm):
    engine, images = llm("qwen2"), [picture(600, 300), picture(200, 200)]
    three, one = (item.values.reshape(-1, 256, WIDTH) for item in engine.embed_images(images))
    requests = [prompt(*images), prompt(three, one), prompt(three.flatten(0, 1).double(), images[1])]
    expected, *outputs = engine.generate(requests, GREEDY)
    for output in outputs:
        assert_same(output, expected)


def test_embeddings_that_are_not_whole_tiles_are_refused_with_both_counts(llm):
    with pytest.raises(InputError, match="300 rows, but a tile has 256"):
        llm("qwen2").generate(prompt(torch.zeros(300, WIDTH)))
