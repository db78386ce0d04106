"""Chat prompts, with the processor's template and without one."""

from dataclasses import replace

import pytest

from tilewise import LLM, SamplingParams, testing

from .variants import LLAVA, VARIANTS

IMAGES = [testing.picture((60, 40)), testing.picture((40, 60))]
ONE_TOKEN = SamplingParams(max_tokens=1)


def turn(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


CONVERSATION = [
    turn("system", "Be brief."),
    turn("user", IMAGES[0], "What is this?"),
    turn("assistant", "A cat."),
    turn("user", IMAGES[1], "And this?"),
]
PROMPTS = {  # as the llava-hf templates write them
    "1.5": "Be brief. USER: <image>\nWhat is this? ASSISTANT: A cat. USER: <image>\nAnd this? ASSISTANT:",
    "NeXT": (
        "<<SYS>>\nBe brief.\n<</SYS>>\n\n[INST] <image>\nWhat is this? [/INST] A cat.</s> "
        "[INST] <image>\nAnd this? [/INST]"
    ),
    "Interleave": (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n<image>\nWhat is this?<|im_end|>\n"
        "<|im_start|>assistant\nA cat.<|im_end|>\n<|im_start|>user\n<image>\nAnd this?<|im_end|>\n"
        "<|im_start|>assistant\n"
    ),
    "OneVision": (
        "<|im_start|>system \nBe brief.<|im_end|><|im_start|>user <image>\nWhat is this?<|im_end|>"
        "<|im_start|>assistant \nA cat.<|im_end|><|im_start|>user <image>\nAnd this?<|im_end|><|im_start|>assistant\n"
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_checkpoint_without_a_processor_template_gets_the_published_prompt(subject_of, name):
    subject = subject_of(VARIANTS[name])
    [output] = subject.llm().chat(CONVERSATION, ONE_TOKEN, use_tqdm=False)
    assert output.prompt == PROMPTS[name]
    assert output.prompt_token_ids == subject.reference.prepare(PROMPTS[name], IMAGES, {}).tokens


def test_the_processors_template_is_used_where_there_is_one(tmp_path):
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}|{% endfor %}"
    folder = replace(LLAVA, files={"chat_template.json": {"chat_template": template}}).write(tmp_path)
    [output] = LLM(folder, load_format="dummy").chat([turn("user", IMAGES[0], "Look")], ONE_TOKEN, use_tqdm=False)
    assert output.prompt == "<image>|Look|"


@pytest.mark.parametrize(
    "messages",
    [CONVERSATION, [turn("user", "Hello")], [turn("user", "Compare", *IMAGES)], [turn("user", *IMAGES, "A", "B")]],
    ids=["turns", "text", "text first", "two texts"],
)
def test_prompts_equal_those_of_transformers_with_the_published_template(subject_of, published, messages):
    subject, template = subject_of(LLAVA), (published("llava-hf/llava-1.5-7b-hf") / "chat_template.jinja").read_text()
    expected = subject.reference.processor.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, tokenize=True
    )
    for given in (template, None):
        [output] = subject.llm().chat(messages, ONE_TOKEN, chat_template=given, use_tqdm=False)
        assert [output.prompt_token_ids] == expected


def test_the_end_of_a_turn_stops_an_answer_though_no_config_names_it(subject_of):
    llm = subject_of(VARIANTS["OneVision"]).llm()
    end = llm.get_tokenizer().convert_tokens_to_ids("<|im_end|>")
    [output] = llm.chat([turn("user", "Hello")], SamplingParams(max_tokens=3, logit_bias={end: 100}), use_tqdm=False)
    assert (output.outputs[0].finish_reason, output.outputs[0].text) == ("stop", "")
