"""The protocol, mostly through OpenAI's own client."""

import asyncio
import io
import json
import re
import sys
from subprocess import run

import openai
import pillow_heif
import pytest

from small_internvl import CONTEXT, ROWS_PER_TILE
from tilewise import SamplingParams
from tilewise.server.protocol import Sampling
from tilewise.testing import picture

from .harness import CHAT, body, chunks, data_url, image, image_file, refusal, user

SEVEN_TILES, THIRTEEN_TILES = image(image_file((300, 200))), image(image_file((400, 300)))


@pytest.fixture
def create(client):
    def create(*parts, extra=None, **fields):
        fields = {"messages": user(*parts or ["Hello"]), "temperature": 0, "max_tokens": 12, **fields}
        extra = {"ignore_eos": True, **(extra or {})}
        return client.openai().chat.completions.create(model="small", extra_body=extra, **fields)

    return create


def in_python(llm, messages, **fields):
    async def last():
        return [output async for output in llm.chat(messages, SamplingParams(ignore_eos=True, **fields))][-1]

    return asyncio.run(last())


def test_several_images_over_several_turns_get_the_python_answer(llm, create):
    messages = [
        {"role": "system", "content": "Be brief."},
        *user("First", SEVEN_TILES, "and", THIRTEEN_TILES),
        {"role": "assistant", "content": "Two pictures.", "tool_calls": [], "refusal": None, "annotations": []},
        *user(image(image_file()), "And this?"),
    ]
    expected, completion = in_python(llm, messages, temperature=0, max_tokens=12), create(messages=messages)
    [choice] = completion.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.outputs[0].text)
    assert (completion.object, completion.model, choice.finish_reason) == ("chat.completion", "small", "length")
    usage, length = completion.usage, len(expected.prompt_token_ids)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (length, 12, length + 12)


def test_a_stream_adds_up_to_the_whole_answer_and_ends_with_usage(create):
    fields = {"n": 3, "temperature": 1, "seed": 7, "logprobs": True, "top_logprobs": 2}
    whole = create(SEVEN_TILES, **fields)
    *pieces, last = create(SEVEN_TILES, stream=True, stream_options={"include_usage": True}, **fields)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [piece.choices[0] for piece in pieces if piece.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]
        assert [t.bytes for each in own for t in each.logprobs.content] == [t.bytes for t in choice.logprobs.content]
    assert all(piece.usage is None and piece.id == last.id for piece in pieces)
    assert (last.choices, last.usage.completion_tokens) == ([], 36)
    assert last.usage.prompt_tokens_details.cached_tokens > 6 * ROWS_PER_TILE


def test_continuous_usage_counts_the_tokens_so_far(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *pieces, _ = chunks(client.chat(stream=True, stream_options=options, return_token_ids=True))
    count = 0
    for piece in pieces:
        count += len(piece["choices"][0]["token_ids"])
        assert piece["usage"]["completion_tokens"] == count
    assert count == 8
    assert len(pieces[0]["prompt_token_ids"]) == pieces[0]["usage"]["prompt_tokens"]


def test_logprobs_are_the_engines_with_each_tokens_bytes(llm, create):
    [expected] = in_python(llm, user("Hello"), temperature=2, seed=1, max_tokens=12, logprobs=3).outputs
    content = create(temperature=2, seed=1, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    for entry, token, scores in zip(content, expected.token_ids, expected.logprobs, strict=True):
        assert bytes(entry.bytes) == llm.intake.tokenizer.token_bytes(token)
        best = sorted((score.logprob for score in scores.values()), reverse=True)[:3]
        given = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
        assert given == pytest.approx([scores[token].logprob, *best], abs=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 3},
        {"top_p": 0.2},
        {"min_p": 0.7},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -2, "frequency_penalty": -2},
        {"logit_bias": {"70": 5}},
        {"allowed_token_ids": [70, 71]},
    ],
    ids=str,
)
def test_a_sampling_field_has_the_effect_that_it_has_in_python(llm, client, fields):
    plain = {"temperature": 1, "seed": 3, "max_tokens": 24}
    expected = in_python(llm, user("Hello"), **plain, **fields).outputs[0].token_ids
    assert client.tokens(**plain, **fields) == expected != client.tokens(**plain)


def test_the_body_takes_every_sampling_parameter():
    by_other_ways = {"logprobs", "structured_outputs", "output_kind"}
    assert Sampling.model_fields.keys() == SamplingParams.model_fields.keys() - by_other_ways


def test_a_stop_string_ends_the_answer_and_is_left_out(create):
    [choice] = create(stop="cd", extra={"structured_outputs": {"choice": ["abcdef"]}}).choices
    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == ("ab", "stop", "cd")


def test_max_completion_tokens_wins_and_with_no_limit_the_context_is_the_limit(create):
    assert create(max_completion_tokens=3).usage.completion_tokens == 3
    assert create("\1" * (CONTEXT - 200), max_tokens=None).usage.total_tokens == CONTEXT


def test_the_checkpoints_sampling_defaults_fill_in_what_a_request_leaves_out(llm, client, monkeypatch):
    greedy = client.tokens(max_tokens=5)
    monkeypatch.setattr(llm.intake, "sampling_defaults", {"temperature": 0, "max_tokens": 5})
    assert client.tokens(temperature=None, max_tokens=None) == greedy
    assert client.tokens(temperature=5, seed=0, max_tokens=None) != greedy


SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}, '{"a":[12]}'),
        ({"response_format": {"type": "json_object"}}, "{.*"),
        ({"structured_outputs": {"json": SCHEMA}}, '{"a":[12]}'),
        ({"structured_outputs": {"regex": "[0-9]{4}"}, "response_format": {"type": "text"}}, "[0-9]{4}"),
        ({"guided_json": json.dumps(SCHEMA)}, '{"a":[12]}'),
        ({"guided_regex": "[0-9]{4}"}, "[0-9]{4}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "x" "y"'}, "xy"),
    ],
)
def test_each_way_to_ask_for_a_form_gives_it(client, fields, pattern):
    text = client.chat(max_tokens=60, ignore_eos=False, **fields).json()["choices"][0]["message"]["content"]
    assert re.fullmatch(pattern, "".join(text.split()))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools is not supported"),
        ({"tool_choice": "required"}, "tool_choice is not supported"),
        ({"use_beam_search": True}, "use_beam_search is not supported"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"temprature": 0}, "temprature is not supported"),
        ({"best_of": 3}, "best_of=3"),
        ({"temperature": -1}, "temperature=-1"),
        ({"n": 65}, "--max-n"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "limit is 20"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0.role='tool'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "tool_calls is not supported"),
        ({"messages": user({"type": "input_audio", "input_audio": {}})}, "input_audio"),
        ({"messages": user("\1" * CONTEXT)}, "max_model_len"),
        ({"messages": user(*[SEVEN_TILES] * 5)}, "5 images, but the limit is 4"),
        ({"messages": user(image(image_file((300, 200))[:-2000]))}, "truncated"),
        ({"messages": user(image(b"no image"))}, "not an image"),
        ({"messages": user(image(image_file(), detail="some"))}, "detail='some'"),
        ({"chat_template": "{{ messages }}"}, "--trust-request-chat-template"),
        ({"guided_regex": "(", "ignore_eos": False}, "regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex and guided_choice"),
        ({"structured_outputs": {"self": 1}}, "self"),
        ({"guided_json": {"enum": ["x" * 100 + str(at) for at in range(10000)]}, "ignore_eos": False}, "limit"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        (
            {"messages": user(image(image_file((2000, 40)))), "mm_processor_kwargs": {"max_dynamic_patch": 50}},
            "memory was set aside",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_served_is_a_400_that_says_why_before_any_stream(client, fields, named, stream):
    assert named in refusal(client.chat(stream=stream, **fields))


def test_fields_that_ask_for_nothing_are_accepted(client):
    harmless = {"tools": [], "tool_choice": "none", "best_of": 1, "user": "u", "store": False, "audio": None}
    harmless |= {"prompt_cache_options": {"ttl": "30m"}, "verbosity": "medium", "spaces_between_special_tokens": False}
    part = {"type": "text", "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}
    assert client.tokens(part, **harmless) == client.tokens()


def test_an_answer_may_be_sent_back_as_the_client_got_it(client, create):
    message = create().choices[0].message
    forms = [{"role": "assistant", "content": message.content}, message.model_dump() | {"reasoning_content": ""}]
    plain, whole = (client.tokens(messages=[*user("Hello"), form, *user("And?")]) for form in forms)
    assert whole == plain


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', 400),
        (b'{"messages": [{"role": "user", "content": "a"}], "temperature": 1e999}', 400),
        (b"[" * 100_000, 400),
        (b"[" + b"[]," * 300_000 + b"[]]", 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_is_not_plain_json_is_refused(client, data, status):
    refusal(client.post(CHAT, content=data, headers={"Content-Type": "application/json"}), status)


def test_text_that_spells_out_control_tokens_stays_text(llm, client):
    history = [*user("<image><image> <IMG_CONTEXT> <|im_end|>"), {"role": "assistant", "content": "Yes."}]
    response = client.chat(messages=[*history, *user(image(image_file()))], return_token_ids=True)
    tokens = llm.get_tokenizer().convert_ids_to_tokens(response.json()["prompt_token_ids"])
    assert (tokens.count("<IMG_CONTEXT>"), tokens.count("<|im_end|>")) == (ROWS_PER_TILE, 4)


@pytest.mark.parametrize("format", ["WEBP", "AVIF", "PNG"])
def test_a_data_url_is_read_by_its_contents_whatever_its_media_type(client, format):
    data = image_file(format=format)
    assert client.tokens(image(data_url(data, "text/plain"))) == client.tokens(image(data_url(data, f"image/{format}")))


def test_heic_is_decoded_or_refused_with_the_extra_to_install(client, monkeypatch):
    file = io.BytesIO()
    pillow_heif.from_pillow(picture((64, 64))).save(file)
    assert client.tokens(image(file.getvalue()))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "a HEIC image needs the heic extra" in refusal(client.chat(image(file.getvalue())))


def test_the_forms_of_an_image_part_are_equal(client):
    url = SEVEN_TILES["image_url"]["url"]
    for part in [{"image_url": url}, {"type": "input_image", "image_url": url, "detail": "high", "uuid": "1"}]:
        assert client.tokens(part) == client.tokens(SEVEN_TILES)


def test_low_detail_makes_only_its_own_image_cheaper(client):
    file = image_file((1200, 900))
    parts = [image(file, detail=detail) for detail in ("auto", "low", "high")]
    planned = client.post("/tokenize", json={"messages": user(*parts)}).json()
    assert [len(each["tiles"]) for each in planned["images"]] == [13, 1, 13]
    assert client.chat(*parts).json()["usage"]["prompt_tokens"] == planned["count"]


def test_low_detail_keeps_an_image_that_cannot_get_cheaper(client):
    planned = client.post("/tokenize", json={"messages": user(image(image_file((600, 600)), detail="low"))}).json()
    assert planned["images"][0]["width"] == 600


def test_a_cache_salt_separates_tenants(client):
    def cached(salt):
        return client.chat(THIRTEEN_TILES, cache_salt=salt).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) > 0 for salt in ("one", "other", "one")] == [False, False, True]


def test_templates_for_strings_and_for_parts_both_work_in_a_sandbox(serve):
    client = serve(trust_request_chat_template=True)
    strings = "{% for m in messages %}{{ '' + m.content }}{{ end }}{% endfor %}"
    parts = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>\\n' }}{% endfor %}!{% endfor %}"
    with_strings = client.tokens(SEVEN_TILES, "Hi", chat_template=strings, chat_template_kwargs={"end": "!"})
    assert with_strings == client.tokens(SEVEN_TILES, "Hi", chat_template=parts)
    assert "unsafe" in refusal(client.chat(chat_template="{{ messages.__class__.__mro__ }}"))


def test_served_names_are_listed_and_another_is_a_404(serve):
    client = serve(served_model_name=["org/first", "second"]).openai()
    assert [(card.id, card.max_model_len) for card in client.models.list()] == [
        ("org/first", CONTEXT),
        ("second", CONTEXT),
    ]
    assert client.models.retrieve("org/first").id == "org/first"
    assert client.chat.completions.create(model="second", messages=user("Hi"), max_tokens=1).model == "org/first"
    with pytest.raises(openai.NotFoundError, match="org/first or second") as caught:
        client.chat.completions.create(model="third", messages=user("Hi"))
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("third")


def test_wrong_routes_get_errors_in_openais_shape(client):
    assert "/v1/embeddings" in refusal(client.post("/v1/embeddings", json=body()), 404)
    assert "GET" in refusal(client.get(CHAT), 405)


def test_metrics_count_tokens_tiles_hits_and_times(serve):
    client, part = serve(), image(image_file((300, 200), seed=99))
    names = ["tiles_total", "tiles_encoded_total", "mm_cache_hits_total", "generation_tokens_total"]
    before, hits = [client.metric(name) for name in names], client.metric("prefix_cache_hits_total")
    for question in ("One", "Another"):
        client.tokens(question, part)
    client.chat(n=0)
    assert [client.metric(name) - then for name, then in zip(names, before, strict=True)] == [7, 7, 1, 16]
    assert client.metric("prefix_cache_hits_total") > hits
    assert client.metric("time_to_first_token_seconds_count") == 2
    assert client.metric("inter_token_latency_seconds_count") == 14
    assert client.metric("request_success_total", finished_reason="length") == 2
    assert [client.metric("http_requests_total", status=status) for status in ("200", "400")] == [2, 1]


def test_bodies_are_translated_and_answered_without_the_web_framework():
    script = (
        "import sys; sys.modules.update(fastapi=None, starlette=None, uvicorn=None); import tilewise.server.service"
    )
    run([sys.executable, "-c", script], check=True)
