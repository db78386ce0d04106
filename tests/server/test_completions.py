"""/v1/completions, /tokenize and /detokenize."""

import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from small_internvl import CONTEXT, ROWS_PER_TILE
from tilewise import AsyncLLM

from .harness import chunks, image, image_file, refusal, server_thread, user


@pytest.fixture
def complete(client):
    defaults = {"temperature": 0, "ignore_eos": True}
    return lambda prompt, **fields: client.post("/v1/completions", json={"prompt": prompt, **defaults, **fields})


def test_several_prompts_are_answered_in_order_as_each_is_alone(complete):
    prompts, fields = ["One", "Another one", "3"], {"n": 2, "temperature": 1, "seed": 1}
    alone = [choice["text"] for prompt in prompts for choice in complete(prompt, **fields).json()["choices"]]
    together = complete(prompts, **fields).json()
    assert [(choice["index"], choice["text"]) for choice in together["choices"]] == list(enumerate(alone))
    assert together["usage"]["completion_tokens"] == 6 * 16
    streamed = [""] * 6
    for chunk in chunks(complete(prompts, stream=True, **fields)):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == alone


def test_token_ids_give_what_their_text_gives(client, complete):
    tokens = client.post("/tokenize", json={"prompt": "the image 你好"}).json()["tokens"]
    assert client.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "the image 你好"}
    texts = [complete(prompt).json()["choices"][0]["text"] for prompt in ("the image 你好", tokens, [tokens])]
    assert len(set(texts)) == 1


def test_add_special_tokens_decides_whether_the_start_token_is_added(tiny_folder, tmp_path, ports):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, token = next(iter(tokenizer.get_added_tokens_decoder().items()))
    tokenizer.post_processor = TemplateProcessing(f"{token.content} $A", special_tokens=[(token.content, start)])
    tokenizer.save(str(folder / "tokenizer.json"))
    llm = AsyncLLM(folder, dtype="float32", device="cpu")
    with server_thread(llm, ports) as client:
        fields = {"prompt": "the cat", "max_tokens": 1, "return_token_ids": True}
        answers = (client.post("/v1/completions", json=fields | {"add_special_tokens": add}) for add in (True, False))
        added, bare = (answer.json()["choices"][0]["prompt_token_ids"] for answer in answers)
    llm.shutdown()
    assert added == [start, *bare]


def test_a_tokenizer_that_was_left_truncating_cuts_no_prompt(tiny_folder, ports):
    llm, body = AsyncLLM(tiny_folder, dtype="float32", device="cpu"), {"prompt": "What is this? " * 10}
    with server_thread(llm, ports) as client:
        whole = client.post("/tokenize", json=body).json()["tokens"]
        llm.get_tokenizer().backend_tokenizer.enable_truncation(8)
        again = client.post("/tokenize", json=body).json()["tokens"]
    llm.shutdown()
    assert again == whole


def test_echo_scores_the_prompt_as_generation_scored_it(complete):
    [made] = complete([5, 6], max_tokens=4, logprobs=1, return_token_ids=True).json()["choices"]
    scored = complete([5, 6, *made["token_ids"]], max_tokens=0, logprobs=1, echo=True).json()
    first, _, *rest = scored["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None
    assert rest == pytest.approx(made["logprobs"]["token_logprobs"], abs=1e-3)
    assert scored["usage"]["completion_tokens"] == 0


def test_echo_puts_the_prompt_first_and_offsets_point_at_each_token(complete):
    fields = {"echo": True, "logprobs": 0, "guided_choice": ["!?"], "max_tokens": 2, "ignore_eos": False}
    [choice] = complete("the cat", **fields).json()["choices"]
    assert choice["text"] == "the cat!?"
    for token, offset in zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True):
        assert choice["text"][offset:].startswith(token)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks(complete("the cat", stream=True, **fields))) == (
        "the cat!?"
    )


def test_prompt_logprobs_are_null_at_the_first_token_and_at_image_rows(client):
    answer = client.chat(image(image_file()), prompt_logprobs=1).json()
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]
    assert answer["prompt_logprobs"].count(None) == 1 + ROWS_PER_TILE


@pytest.mark.parametrize(
    ("prompt", "fields", "named"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([10**6], {}, "token ids run from"),
        (["a"] * 33, {"n": 2}, "66 answers"),
        ("a", {"suffix": "b"}, "suffix is not supported"),
        ("a", {"max_tokens": 0}, "max_tokens=0"),
        ("a", {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ],
)
def test_a_bad_completion_is_refused_by_name(complete, prompt, fields, named):
    assert named in refusal(complete(prompt, **fields))


def test_tokenize_gives_each_images_cost_and_the_prompt_that_chat_would_run(client):
    parts = [image(image_file((300, 200))), "and", image(image_file((400, 300)))]
    planned = client.post("/tokenize", json={"messages": user(*parts), "return_token_strs": True}).json()
    assert planned["tokens"] == client.chat(*parts, return_token_ids=True).json()["prompt_token_ids"]
    assert [(each["width"], len(each["tiles"]), each["rows"], each["count"]) for each in planned["images"]] == [
        (300, 7, 7 * ROWS_PER_TILE, 7 * ROWS_PER_TILE + 2),
        (400, 13, 13 * ROWS_PER_TILE, 13 * ROWS_PER_TILE + 2),
    ]
    assert planned["token_strs"].count("<img>") == 2


def test_tile_boxes_say_where_each_tile_was_cut(client):
    fields = {"messages": user(image(image_file((900, 600))), image(image_file((1, 1)))), "return_tile_boxes": True}
    planned, dot = client.post("/tokenize", json=fields).json()["images"]
    assert [tile["box"] for tile in dot["tiles"]] == [[0, 0, 1, 1]]
    crops = [(x / 3, y / 2, (x + 1) / 3, (y + 1) / 2) for y in range(2) for x in range(3)]
    assert np.allclose([tile["box"] for tile in planned["tiles"]], [*crops, (0, 0, 1, 1)], atol=2 / 256)


def test_tokenize_counts_a_text_that_is_too_long_for_the_model(client):
    counted = client.post("/tokenize", json={"prompt": "\1" * 5000}).json()
    assert (counted["count"], counted["max_model_len"]) == (5000, CONTEXT)
