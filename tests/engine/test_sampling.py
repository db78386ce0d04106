import json
import re
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tilewise import InputError, SamplingParams, StructuredOutputsParams, testing
from tilewise.runner.sampler import Draw, sample
from tiny import answer, assert_same, greedy, mixed, prompt, run

LOGITS = torch.tensor([[2.0, 1.5, 1.0, 0.2, -0.5, -1.0, -3.0]])


def draw_many(params, logits=LOGITS, count=4000, counts=None, seen=()):
    draws = [Draw(params, (seed, 0), counts or {}, seen, ()) for seed in range(count)]
    return [scored.token for scored in sample(logits.repeat(count, 1), list(range(count)), draws).fetch()]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.8},
        {"min_p": 0.2},
        {"temperature": 2, "top_k": 5, "top_p": 0.7},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_gives(fields):
    params, scores = SamplingParams(**fields), LOGITS
    for warper in (
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.MinPLogitsWarper(params.min_p),
        transformers.TopKLogitsWarper(params.top_k or 7),
        transformers.TopPLogitsWarper(params.top_p),
    ):
        scores = warper(None, scores)
    expected, drawn = scores.softmax(-1)[0], Counter(draw_many(params))
    assert drawn.keys() <= set(expected.nonzero().flatten().tolist())
    assert [drawn[token] / 4000 for token in range(7)] == pytest.approx(expected.tolist(), abs=0.025)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.floats(-2, 2), st.floats(-2, 2), st.floats(0.5, 2), st.floats(-3, 3))
def test_bias_and_penalties_follow_their_definitions(seed, presence, frequency, repetition, bias):
    logits = torch.randn(1, 6, generator=torch.Generator().manual_seed(seed))
    counts, seen, expected = {1: 3, 2: 1}, [0, 1, 2], logits[0].tolist()
    expected[2] += bias
    for token in seen:
        expected[token] *= 1 / repetition if expected[token] > 0 else repetition
    for token, count in counts.items():
        expected[token] -= presence + frequency * count
    params = greedy(
        presence_penalty=presence, frequency_penalty=frequency, repetition_penalty=repetition, logit_bias={2: bias}
    )
    assert draw_many(params, logits, 2, counts, seen) == [expected.index(max(expected))] * 2


def test_a_seeded_request_draws_the_same_whatever_else_is_in_the_batch(fresh, plain):
    seeded = greedy(30, temperature=1.3, top_p=0.95, seed=7)
    others = [SamplingParams(n=2), greedy(), SamplingParams(top_k=5, seed=7), SamplingParams(presence_penalty=1)]
    assert_same(run(fresh, [*mixed(), prompt((9, 9))], [*others, seeded])[-1:], run(plain, [prompt((9, 9))], seeded))


def test_the_engines_seed_decides_requests_without_one(start):
    texts = [
        [o.outputs[0].token_ids for o in run(start(seed=seed), ["a", "a"], SamplingParams())] for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0][0] != texts[0][1]


def test_n_answers_differ_and_share_their_prompt(fresh, plain):
    [output] = run(fresh, [prompt((90, 90))], greedy(n=3, temperature=1, seed=5))
    alone = [answer(plain, prompt((90, 90)), greedy(temperature=1, seed=5 + index)).token_ids for index in range(3)]
    assert [(each.index, each.token_ids) for each in output.outputs] == list(enumerate(alone))
    assert len(set(map(tuple, alone))) == 3
    assert fresh.stats().tiles_encoded == 10


def test_the_end_token_stops_an_answer_unless_ignored_or_too_early(plain):
    end = plain.get_tokenizer().eos_token_id
    eager = {"temperature": 0, "max_tokens": 6, "logit_bias": {end: 100}}
    stopped = answer(plain, "a", SamplingParams(**eager, skip_special_tokens=False))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason, stopped.stop_reason) == ([end], "", "stop", None)
    assert answer(plain, "a", SamplingParams(**eager, min_tokens=3)).token_ids.index(end) == 3
    assert answer(plain, "a", SamplingParams(**eager, ignore_eos=True)).text == ""
    assert answer(plain, "a", SamplingParams(**eager, ignore_eos=True, skip_special_tokens=False)).text == "</s>" * 6


def test_stop_tokens_and_stop_strings_end_an_answer_and_are_named(plain):
    letters = {"allowed_token_ids": list(range(64, 90)), "temperature": 1, "seed": 0}
    whole = answer(plain, "a", greedy(20, **letters))
    by_token = answer(plain, "a", greedy(20, stop_token_ids=whole.token_ids[5:6], **letters))
    assert by_token.stop_reason == by_token.token_ids[-1] == whole.token_ids[5]
    stop = whole.text[8:11]
    by_text = answer(plain, "a", greedy(20, stop=stop, **letters))
    assert (by_text.text, by_text.finish_reason, by_text.stop_reason) == (whole.text[:8], "stop", stop)


def test_bad_words_are_never_completed(plain):
    letters = {"allowed_token_ids": [64, 65], "temperature": 5, "seed": 0}
    assert "ab" in answer(plain, "a", greedy(40, **letters)).text
    assert "ab" not in answer(plain, "a", greedy(40, bad_words=["ab"], **letters)).text


def test_a_bad_word_may_name_a_control_token(plain):
    token = plain.get_tokenizer().convert_tokens_to_ids("<global-img>")
    assert list(answer(plain, "a", greedy(1, logit_bias={token: 100})).token_ids) == [token]
    assert list(answer(plain, "a", greedy(1, logit_bias={token: 100}, bad_words=["<global-img>"])).token_ids) != [token]


def test_a_bad_word_that_the_model_has_no_token_for_bans_nothing_of_anothers(start, tmp_path):
    llm = start(model=tiny.save(tmp_path, vocab_size=65, pad_token_id=0))  # "b" is token 65: the next row's first
    ids = {"prompt_token_ids": [1, 2]}
    outputs = run(llm, [ids, ids], [greedy(1, bad_words=["b"]), greedy(1, logit_bias={0: 100})])
    assert list(outputs[1].outputs[0].token_ids) == [0]


def test_logprobs_are_the_models_own_with_ranks(plain):
    raw = answer(plain, "a", greedy(1, logprobs=20)).logprobs[0]
    fifth = next(token for token, entry in raw.items() if entry.rank == 5)
    biased = answer(plain, "a", greedy(1, logprobs=2, temperature=0.3, logit_bias={fifth: 100}))
    assert [entry.rank for entry in biased.logprobs[0].values()] == [5, 1, 2]
    assert biased.logprobs[0][fifth] == raw[fifth]
    assert biased.cumulative_logprob == raw[fifth].logprob


def test_prompt_logprobs_equal_transformers_and_are_none_at_image_rows(start, tiny_folder):
    llm, question = start(max_num_batched_tokens=7), prompt((90, 40))
    run(llm, [question])  # cached tokens are scored all the same
    [output] = run(llm, [question], greedy(1, prompt_logprobs=2, n=2))
    reference = testing.TransformersReference(tiny_folder)
    inputs = reference.prepare(question["prompt"], question["multi_modal_data"]["image"], {}).inputs
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_folder)
    expected = model(**inputs).logits[0].log_softmax(-1)
    assert len(output.prompt_logprobs) == len(output.prompt_token_ids)
    for at, (token, entries) in enumerate(zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)):
        if at == 0 or token == model.config.image_token_id:
            assert entries is None
        else:
            assert entries.keys() == {token, *expected[at - 1].topk(2).indices.tolist()}
            assert entries[token].logprob == pytest.approx(expected[at - 1, token].item(), abs=1e-3)


def test_the_generation_config_gives_defaults_and_end_tokens(start, tmp_path):
    defaults = {"temperature": 0.2, "top_k": 3, "max_new_tokens": 5, "eos_token_id": [70, 71]}
    folder = tiny.save(tmp_path, files={"generation_config.json": defaults})
    llm = start(model=folder)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.2, top_k=3, max_tokens=5)
    assert len(llm.generate("a", use_tqdm=False)[0].outputs[0].token_ids) == 5
    assert answer(llm, "a", SamplingParams(logit_bias={71: 100})).token_ids == [71]
    assert start(model=folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()


@pytest.mark.parametrize(
    "fields",
    [{"temperature": -1}, {"top_p": 0}, {"temperature": float("nan")}, {"best_of": 3}, {"use_beam_search": True}],
)
def test_an_invalid_or_unsupported_parameter_is_refused_by_name(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        SamplingParams(**fields)


@pytest.mark.parametrize("overlap", [False, True])
def test_structured_answers_have_their_form_in_one_batch(start, overlap):
    properties = {"kind": {"enum": ["cat", "狗"]}, "legs": {"type": "integer", "minimum": 0, "maximum": 9}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    forms = [{"json": schema}, {"regex": r"\d{3}/x"}, {"choice": ["a.b", "</s>"]}, {"grammar": 'root ::= "y" | "n"'}]
    params = [SamplingParams(n=4, max_tokens=60, structured_outputs=StructuredOutputsParams(**form)) for form in forms]
    objects, numbers, choices, words = (
        [each.text for each in output.outputs] for output in run(start(async_scheduling=overlap), mixed(), params)
    )
    assert all(item["kind"] in ("cat", "狗") and item["legs"] in range(10) for item in map(json.loads, objects))
    assert all(re.fullmatch("[0-9]{3}/x", number) for number in numbers)
    assert set(choices) <= {"a.b", "</s>"}
    assert set(words) <= {"y", "n"}


@pytest.mark.parametrize("form", [{"regex": "(("}, {"json": {"type": "colour"}}, {"json": "{"}, {"regex": "a" * 10**6}])
def test_a_grammar_that_is_wrong_or_too_large_is_refused_at_intake(fresh, form):
    with pytest.raises(InputError, match="structured_outputs"):
        run(fresh, "a", SamplingParams(structured_outputs=StructuredOutputsParams(**form)))
    assert fresh.stats().steps == 0
