from itertools import pairwise

import numpy as np
import pytest

from tilewise import testing
from tilewise.runner.runner import Runner
from tiny import answer, assert_same, greedy, mixed, prompt, run


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 3},  # fewer than a tile's rows
        {"max_num_batched_patches": 1},  # fewer than a tile's patches
        {"max_num_batched_tokens": 37, "max_num_batched_patches": 40, "block_size": 5, "max_num_seqs": 2},
        {"skip_mm_profiling": False},
    ],
    ids=str,
)
def test_a_mixed_batch_gives_each_request_its_answer_alone(start, plain, options, overlap):
    llm = start(async_scheduling=overlap, **options)
    lengths = [greedy(tokens) for tokens in (20, 1, 7, 33)]
    assert_same(run(llm, mixed(), lengths), run(plain, mixed(), lengths))
    assert llm.stats().used_blocks == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("caching", [False, True])
def test_a_preempted_request_resumes_with_the_same_tokens_after_its_image_left_the_cache(
    start, plain, overlap, caching
):
    llm = start(
        num_gpu_blocks_override=14, mm_processor_cache_gb=0, enable_prefix_caching=caching, async_scheduling=overlap
    )
    prompts = [prompt((40, 10 + index)) for index in range(4)]
    params = greedy(100, temperature=1, seed=3, frequency_penalty=0.5)
    assert_same(run(llm, prompts, params), run(plain, prompts, params))
    assert llm.stats().preemptions > 0
    assert llm.stats().images > len(prompts)


def test_a_large_image_is_spread_over_steps_while_a_stream_goes_on(start, monkeypatch):
    llm, calls = start(max_num_batched_patches=32, num_speculative_tokens=0), []
    for name in ("encode", "forward"):
        original = getattr(Runner, name)
        monkeypatch.setattr(Runner, name, lambda *a, n=name, f=original: calls.append((n, len(a[1]))) or f(*a))
    run(llm, [prompt(), prompt((90, 90))], [greedy(400), greedy(1)])
    first = calls.index(("encode", 2))
    assert [name for name, _ in calls[first : first + 10]] == ["encode", "forward"] * 5
    assert [size for name, size in calls if name == "encode"] == [2] * 5


def test_questions_sent_together_encode_and_prefill_their_image_once(fresh, plain):
    prompts = [prompt((90, 90), text=f"Question {index}") for index in range(8)]
    outputs = run(fresh, prompts)
    assert_same(outputs, run(plain, prompts))
    assert fresh.stats().tiles_encoded == 10
    assert [output.num_cached_tokens for output in outputs] == [0] + [64] * 7


def test_an_image_whose_tokens_are_cached_is_not_decoded(start):
    llm, question = start(mm_processor_cache_gb=0), prompt((90, 90), text="a question longer than one block")
    first, [second] = run(llm, [question]), run(llm, [question])
    assert_same([second], first)
    assert second.num_cached_tokens == (len(second.prompt_token_ids) - 1) // 16 * 16
    assert llm.stats().images == 1


def test_the_next_turn_reuses_the_blocks_of_the_last_answer(fresh):
    [first] = run(fresh, "What is this?", greedy(40, allowed_token_ids=list(range(50))))
    [second] = run(fresh, {"prompt_token_ids": [*first.prompt_token_ids, *first.outputs[0].token_ids, 1]})
    assert second.num_cached_tokens == 32


def test_an_image_after_other_text_comes_from_the_image_cache(fresh):
    for text in ("Look <image>", "What is <image>"):
        run(fresh, {"prompt": text, "multi_modal_data": {"image": testing.picture((90, 90))}})
    assert (fresh.stats().image_cache_hits, fresh.stats().tiles_encoded) == (1, 10)


def test_equal_tiles_are_encoded_once_within_and_across_images(fresh, plain):
    blank = np.full((96, 96, 3), 255, np.uint8)
    marked = blank.copy()
    marked[40:50, 40:50] = 0
    for page, encoded in ((blank, 1), (marked, 3)):
        assert_same(run(fresh, [prompt(page)]), run(plain, [prompt(page)]))
        assert fresh.stats().tiles_encoded == encoded


def test_near_equal_images_under_one_text_are_never_confused(fresh, plain):
    images = [np.array(testing.picture((96, 96))) for _ in range(12)]
    for index, image in enumerate(images):
        image[index * 7 : index * 7 + 4, 5:9] = 255
    prompts = [prompt(image) for image in images]
    expected = run(plain, prompts)
    assert len({output.outputs[0].cumulative_logprob for output in expected}) == len(images)
    assert_same([run(fresh, [one])[0] for one in prompts[:4]], expected[:4])
    assert_same(run(fresh, prompts), expected)


def test_one_image_under_two_option_sets_has_two_plans_and_two_entries(fresh, plain):
    prompts = [prompt((90, 60)), prompt((90, 60), mm_processor_kwargs={"do_image_splitting": False})]
    expected = run(plain, prompts)
    assert len(expected[0].prompt_token_ids) > len(expected[1].prompt_token_ids)
    for _ in range(2):
        assert_same(run(fresh, prompts), expected)


def test_a_cache_salt_separates_every_cache(fresh):
    outputs = [run(fresh, [prompt((90, 90), cache_salt=salt)])[0] for salt in ("a", "b", None, "a")]
    assert [output.num_cached_tokens > 0 for output in outputs] == [False, False, False, True]
    assert fresh.stats().tiles_encoded == 30


def test_the_image_caches_forget_the_oldest_beyond_their_bytes(start):
    llm = start(mm_processor_cache_gb=40_000 / 2**30, enable_prefix_caching=False)
    for height in (90, 89, 88, 87, 90):
        run(llm, [prompt((90, height))], greedy(1))
    assert (llm.stats().image_cache_hits, llm.stats().tiles_encoded) == (0, 50)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.05, "seed": 1}, {"repetition_penalty": 1.05}], ids=str)
def test_guessing_where_text_repeats_saves_steps_and_changes_nothing(start, plain, settings):
    llm, params = start(block_size=4), greedy(120, allowed_token_ids=[40, 41, 42], **settings)
    prompts = [prompt((30, 30)), prompt(text="Look at")]
    assert_same(run(llm, prompts, params), run(plain, prompts, params))
    assert llm.stats().steps < 110
    assert llm.stats().used_blocks == 0


def test_max_tokens_beyond_the_context_is_cut_to_fit(start):
    llm = start(max_model_len=32, num_gpu_blocks_override=2)
    [output] = run(llm, "What is this?", greedy(8192))
    assert len(output.prompt_token_ids) + len(output.outputs[0].token_ids) == 32
    assert output.outputs[0].finish_reason == "length"


def test_embeddings_stand_in_for_their_images_in_any_mix(fresh, plain):
    images = [testing.picture(size) for size in ((90, 50), (20, 70))]
    first, second = fresh.embed_images(images, use_tqdm=False)
    as_dict = {"image_embeds": [first.values.double(), second.values], "image_sizes": [(90, 50), (20, 70)]}
    prompts = [
        prompt(first, images[1]),
        prompt(first, second),
        prompt(*images) | {"multi_modal_data": {"image": as_dict}},
    ]
    assert_same(run(fresh, prompts), run(plain, [prompt(*images)]) * 3)


def test_embeddings_remember_the_options_that_they_were_made_with(fresh, plain):
    image, options = testing.picture((90, 50)), {"size": {"longest_edge": 64}}
    [embedded] = fresh.embed_images([image], mm_processor_kwargs=options, use_tqdm=False)
    assert_same(run(fresh, [prompt(embedded)]), run(plain, [prompt(image, mm_processor_kwargs=options)]))


def test_token_ids_are_taken_with_placeholders_or_already_expanded(fresh):
    text = prompt((90, 50), (8, 8))
    [expected] = run(fresh, [text])
    for ids in (fresh.get_tokenizer().encode(text["prompt"]), expected.prompt_token_ids):
        assert_same(run(fresh, {"prompt_token_ids": ids, "multi_modal_data": text["multi_modal_data"]}), [expected])


def test_the_start_token_is_added_but_never_doubled(plain):
    assert answer(plain, "<s>What") == answer(plain, "What")
    assert run(plain, "What")[0].prompt_token_ids[0] == plain.get_tokenizer().bos_token_id


def test_many_requests_with_the_same_embeddings_hold_one_copy(fresh):
    question = prompt(*fresh.embed_images([testing.picture((90, 50))], use_tqdm=False))
    first, second = (fresh.intake.request(question, None).images[0].image.source for _ in range(2))
    assert first.values is second.values


def test_a_stream_that_has_waited_for_tiles_waits_for_few_prompt_tokens(start, monkeypatch):
    llm, calls = start(max_num_batched_tokens=50, max_num_batched_patches=16, num_speculative_tokens=0), []
    encode, forward = Runner.encode, Runner.forward
    monkeypatch.setattr(Runner, "encode", lambda *a: calls.append("tiles") or encode(*a))
    monkeypatch.setattr(Runner, "forward", lambda *a: calls.append(sum(p.length for p in a[1])) or forward(*a))
    run(llm, ["a", prompt((90, 90)), prompt((80, 90))], [greedy(400), greedy(1), greedy(1)])
    after_tiles = [tokens for before, tokens in pairwise(calls) if before == "tiles"]
    assert max(after_tiles[1:]) == 1 + 10
    assert after_tiles[-1] == 1  # the last tile holds up no later one, so the prompts can wait for the next step
