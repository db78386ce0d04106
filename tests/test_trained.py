"""The default model's trained weights on real photographs, against transformers."""

from importlib.resources import files

import pytest
import torch
import transformers
from PIL import Image

from tilewise import LLM, SamplingParams, testing
from tilewise.cli import main
from tilewise.engine_args import DEFAULT_MODEL

pytestmark = pytest.mark.trained

PHOTOGRAPHS = files("skimage") / "data"
WHOLE = {"do_image_splitting": False}
GREEDY = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True, logprobs=0)


def photograph(name):
    return Image.open(PHOTOGRAPHS / name).convert("RGB")


@pytest.fixture(scope="module")
def questions():
    """A panorama at the default size (5 tiles), a 3-tile portrait, two images in one prompt, and no image."""
    return [
        ([photograph("motorcycle_left.png").crop((0, 170, 741, 340))], "Describe this picture.", {}),
        ([photograph("astronaut.png").crop((90, 0, 340, 512))], "Who is this?", {"size": {"longest_edge": 1000}}),
        ([photograph("chelsea.png"), photograph("coffee.png")], "How do these differ?", WHOLE),
        ([], "Name three colours.", {}),
    ]


@pytest.fixture(scope="module")
def reference():
    return testing.TransformersReference(DEFAULT_MODEL)


def text_of(reference, images, question):
    content = [*[{"type": "image"}] * len(images), {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    return reference.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.fixture(scope="module")
def prompts(reference, questions):
    return [
        {
            "prompt": text_of(reference, images, text),
            "multi_modal_data": {"image": images},
            "mm_processor_kwargs": kwargs,
        }
        for images, text, kwargs in questions
    ]


@pytest.fixture(scope="module")
def expected(reference, prompts):
    model = transformers.AutoModelForImageTextToText.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    answers = []
    for prompt in prompts:
        images = prompt["multi_modal_data"]["image"] or None
        inputs = reference.processor(images, prompt["prompt"], return_tensors="pt", **prompt["mm_processor_kwargs"])
        result = model.generate(**inputs, max_new_tokens=32, output_logits=True, return_dict_in_generate=True)
        logprobs = torch.cat(result.logits).log_softmax(-1).max(-1).values
        answers.append((result.sequences[0].tolist(), logprobs.tolist()))
    return answers


def assert_equals_transformers(outputs, expected):
    for output, (tokens, logprobs) in zip(outputs, expected, strict=True):
        [answer] = output.outputs
        assert output.prompt_token_ids + answer.token_ids == tokens
        ours = [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)]
        assert ours == pytest.approx(logprobs, abs=1e-3)


def test_answers_equal_transformers_alone_and_from_the_caches(prompts, expected):
    llm = LLM(dtype="float32")
    assert_equals_transformers([llm.generate(prompt, GREEDY, use_tqdm=False)[0] for prompt in prompts], expected)
    encoded, again = llm.stats().tiles_encoded, llm.generate(prompts, GREEDY, use_tqdm=False)
    assert_equals_transformers(again, expected)
    assert llm.stats().tiles_encoded == encoded
    assert all(output.num_cached_tokens > 100 for output in again[:3])


def test_answers_equal_transformers_batched_in_chunks_that_end_inside_tiles(prompts, expected):
    llm = LLM(dtype="float32", max_num_batched_tokens=50, max_num_batched_patches=3072)
    assert_equals_transformers(llm.generate(prompts, GREEDY, use_tqdm=False), expected)


def test_answers_equal_transformers_when_preempted(prompts, expected):
    llm = LLM(dtype="float32", num_gpu_blocks_override=98, block_size=4, enable_prefix_caching=False)
    order = [2, 1, 0, 3]
    outputs = llm.generate([prompts[index] for index in order], GREEDY, use_tqdm=False)
    assert_equals_transformers(outputs, [expected[index] for index in order])
    assert llm.stats().preemptions > 0


class QuickProducts(torch.overrides.TorchFunctionMode):
    """torch sums bfloat16 products in float32 too, but takes minutes where the processor has no instruction for it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return function(*(None if each is None else each.float() for each in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


def test_the_bfloat16_error_is_at_most_one_and_a_half_times_that_of_transformers(reference, prompts, expected):
    llm, errors = LLM(dtype="bfloat16"), []
    params = GREEDY.model_copy(update={"logprobs": 5})
    for prompt, output in zip(prompts[1:3], llm.generate(prompts[1:3], params, use_tqdm=False), strict=True):
        [answer] = output.outputs
        prepared = reference.prepare(
            prompt["prompt"], prompt["multi_modal_data"]["image"], prompt["mm_processor_kwargs"]
        )
        exact = reference.logprobs(prepared, answer.token_ids, torch.float32)
        with QuickProducts():
            theirs = reference.logprobs(prepared, answer.token_ids, torch.bfloat16)
        errors += [
            (entry.logprob - exact[at, token], theirs[at, token] - exact[at, token])
            for at, step in enumerate(answer.logprobs)
            for token, entry in step.items()
        ]
    ours, theirs = torch.tensor(errors).square().mean(0).sqrt()
    assert ours <= 1.5 * theirs


def test_ask_names_what_is_in_a_photograph(capsys):
    arguments = [str(PHOTOGRAPHS / "chelsea.png"), "What is this?", "--mm_processor_kwargs=do_image_splitting=false"]
    assert main(["ask", *arguments]) == 0
    assert "cat" in capsys.readouterr().out.lower()
