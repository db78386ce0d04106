import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tilewise import InputError, testing
from tilewise.intake import planning
from tilewise.intake.chat import Chat

PICTURE = testing.picture((8, 8))
IMAGE = {"type": "image_pil", "image_pil": PICTURE}
STRINGS_ONLY = "{% for m in messages %}{{ m.role + '|' + m.content }};{% endfor %}"
IMAGES_FIRST = (
    "{% for m in messages %}{% for p in m.content if p.type == 'image' %}<image>\n{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %};{% endfor %}"
)


def take_in(llm, *content, **options):
    chat = Chat(
        [{"role": "user", "content": list(content)}], mm_processor_kwargs={"do_image_splitting": False}, **options
    )
    return llm.intake.request(chat, None)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def llm(request, start, tmp_path_factory):
    return start(model=tiny.save(tmp_path_factory.mktemp("chat"), kind=request.param))


def test_a_chat_has_the_tokens_of_transformers_rendering(llm):
    turns = [("system", "Look at this"), ("user", "What is 猫?"), ("assistant", " the image"), ("user", "and\n\n")]
    as_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    tokenizer = llm.get_tokenizer()
    expected = tokenizer.encode(tokenizer.apply_chat_template(as_parts, tokenize=False, add_generation_prompt=True))
    outputs = llm.chat([as_parts, [{"role": role, "content": text} for role, text in turns]], use_tqdm=False)
    assert [output.prompt_token_ids for output in outputs] == [expected] * 2


def test_text_that_cannot_fit_is_refused_before_it_is_escaped(llm, monkeypatch):
    monkeypatch.delattr(type(llm.intake.tokenizer), "escape")
    text = "<image>" * 10 * llm.max_model_len
    with pytest.raises(InputError, match="characters cannot fit"):
        take_in(llm, text)
    with pytest.raises(InputError, match="characters cannot fit"):
        take_in(llm, "Hello", chat_template_kwargs={"documents": [text]})


def test_an_image_that_a_prompt_repeats_is_opened_once(llm, monkeypatch):
    opened, open_image = [], planning.open_image
    monkeypatch.setattr(planning, "open_image", lambda item: opened.append(item) or open_image(item))
    assert len(take_in(llm, IMAGE, IMAGE, IMAGE).images) == 3
    assert len(opened) == 1


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.lists(st.sampled_from(["<end_of_", "utterance>", "<", "/s>", "</s>", "<image>", "<s>", " ", "a"]))))
def test_control_tokens_in_text_stay_text_even_across_parts(llm, pieces):
    texts = ["".join(piece) for piece in pieces]
    if len("".join(texts)) < 400:
        tokenizer, tokens = llm.get_tokenizer(), take_in(llm, *texts).tokens
        controls = [tokenizer.decode(token) for token in tokens if token in tokenizer.added_tokens_decoder]
        assert controls == ["<s>", "<end_of_utterance>"]
        assert f"user: {''.join(texts)}<end_of_utterance>" in tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("template", "content", "expected"),
    [
        (None, ["a", IMAGE, "b"], "user: a<image>b<end_of_utterance>\nassistant:"),
        (None, [IMAGE, IMAGE, "a<image>b<image>"], "user: a<image>b<image><end_of_utterance>\nassistant:"),
        (STRINGS_ONLY, ["a", IMAGE, "b"], "user|a\n<image>\nb;"),
        (STRINGS_ONLY, [IMAGE, "a<image>b"], "user|a<image>b;"),
        (IMAGES_FIRST, ["a", IMAGE], "<image>\na;"),
        (IMAGES_FIRST, ["a", IMAGE, "b"], "a\n<image>\nb;"),
        (IMAGES_FIRST, [IMAGE, "a<image>"], "a<image>;"),
    ],
)
def test_images_keep_their_places_among_the_text_with_every_kind_of_template(llm, template, content, expected):
    request = take_in(llm, *content, chat_template=template)
    assert request.prompt == expected
    assert len(request.images) == content.count(IMAGE)


def test_placeholders_that_do_not_match_a_messages_images_stay_text(llm):
    request = take_in(llm, IMAGE, "<image><image>")
    assert request.tokens.count(llm.get_tokenizer().convert_tokens_to_ids("<image>")) == 4
    assert "<image><image><end_of_utterance>" in llm.get_tokenizer().decode(request.tokens)


def test_template_arguments_stay_text_too(llm):
    tokens = take_in(llm, "a", chat_template="{{ note[0] }}", chat_template_kwargs={"note": ["</s>"]}).tokens
    assert llm.get_tokenizer().eos_token_id not in tokens


def test_a_final_message_can_be_continued(llm):
    assert take_in(llm, "a <", add_generation_prompt=False, continue_final_message=True).prompt == "user: a <"


def test_a_template_file_as_windows_saves_it_equals_its_text(start, tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf" + IMAGES_FIRST.replace("\n", "\r\n").encode())
    assert take_in(start(chat_template=str(tmp_path / "t.jinja")), IMAGE, "a").prompt == "<image>\na;"
    with pytest.raises(ValueError, match="chat_template"):
        start(chat_template="missing.jinja")


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([{"role": "user</s>", "content": "a"}], {}, "role"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "input_audio"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "needs its image"),
        ([{"role": "user"}], {}, "content"),
        ([[]], {}, "one or more messages"),
        ([{"role": "user", "content": "a"}], {"tools": [{}]}, "tools"),
        ([{"role": "user", "content": "a"}], {"chat_template": "{{ ''.__class__.__mro__[1] }}"}, "unsafe"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(llm, messages, options, cause):
    with pytest.raises(InputError, match=cause):
        llm.chat(messages, **options)


def test_a_placeholder_that_merges_with_its_neighbours_is_found_among_token_ids(start, monkeypatch):
    monkeypatch.setattr("tilewise_smolvlm.processor.SmolVLMProcessor.placeholder", "at<image>")
    llm, data = start(), {"multi_modal_data": {"image": PICTURE}}
    ids = llm.get_tokenizer().encode("Look at<image>")
    by_ids, by_text = (
        llm.intake.request(data | p, None) for p in ({"prompt_token_ids": ids}, {"prompt": "Look at<image>"})
    )
    assert by_ids.tokens == by_text.tokens


def test_a_template_that_needs_its_arguments_is_probed_with_them(llm):
    options = {"chat_template": "{{ messages[0].content + end }}", "chat_template_kwargs": {"end": "!"}}
    assert take_in(llm, IMAGE, "a", **options).prompt == "<image>\na!"
