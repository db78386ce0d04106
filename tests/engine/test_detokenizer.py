import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewise import SamplingParams, testing
from tilewise.engine.detokenizer import Detokenizer
from tilewise.intake.tokenizer import PromptTokenizer

TOKENIZERS = {
    kind: PromptTokenizer(testing.small_tokenizer(["<image>"], kind=kind), "<image>")
    for kind in ("bytes", "sentencepiece")
}
texts = st.lists(
    st.sampled_from(["a", "b", " ", " the", "\n", "猫", "é", "👩‍👩‍👧", "\ufffd", "😀", "</s>"]), max_size=12
).map("".join)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def stream(tokenizer, before, tokens, params):
    detokenizer, pieces = Detokenizer(tokenizer, before, params), []
    for token in tokens:
        if detokenizer.add(token, may_stop=True):
            break
        pieces.append(detokenizer.release(final=False))
    return [*pieces, detokenizer.release(final=True)]


@pytest.mark.parametrize("kind", TOKENIZERS)
@seeded
@given(before=texts, text=texts, skip=st.booleans(), unknown_at=st.integers(0, 20))
def test_joined_pieces_continue_the_prompt_as_a_whole_decode_does(kind, before, text, skip, unknown_at):
    tokenizer = TOKENIZERS[kind]
    prompt = tokenizer.encode(f"Look{before}:")
    tokens = tokenizer.encode(f"Look{before}:{text}")[len(prompt) :]
    expected = text.replace("</s>", "") if skip else text
    tokens.insert(unknown_at, len(testing.small_tokenizer(kind=kind)) + 1 if unknown_at % 2 else 10**5)
    assert "".join(stream(tokenizer, prompt, tokens, SamplingParams(skip_special_tokens=skip))) == expected


@pytest.mark.parametrize("before", ["hi 😀😀", "hi 中文\n", "é😀😀"])
def test_a_prompt_that_ends_in_byte_tokens_does_not_spoil_the_answer(before):
    tokenizer = TOKENIZERS["sentencepiece"]
    newlines = tokenizer.encode("a\n\n\n")[-3:]
    assert "".join(stream(tokenizer, tokenizer.encode(before), newlines, SamplingParams())) == "\n\n\n"


@seeded
@given(st.lists(st.integers(0, 330), max_size=90))
def test_any_bytes_stream_as_they_decode(tokens):
    tokenizer = TOKENIZERS["bytes"]
    pieces = stream(tokenizer, tokenizer.encode("a"), tokens, SamplingParams())
    assert "".join(pieces) == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("kind", TOKENIZERS)
@seeded
@given(text=texts, stop=st.sampled_from(["a", "ab", "猫é", "e\n", "b th", "👧a"]), include=st.booleans())
def test_no_part_of_a_stop_string_is_ever_shown(kind, text, stop, include):
    tokenizer = TOKENIZERS[kind]
    params = SamplingParams(stop=stop, include_stop_str_in_output=include, skip_special_tokens=False)
    prompt = tokenizer.encode(":")
    before, found, _ = text.partition(stop)
    pieces = stream(tokenizer, prompt, tokenizer.encode(f":{text}")[len(prompt) :], params)
    assert "".join(pieces) == before + found * include


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_tokens_bytes_join_into_the_text(kind):
    tokenizer = TOKENIZERS[kind]
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("Look at 猫</s>"))).decode().strip() == "Look at 猫</s>"
