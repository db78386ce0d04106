"""A SmolVLM with random weights and tiles of 32 pixels, and short ways to question it."""

import shutil

import peft
import pytest
import torch
import transformers

from tilewise import LoRARequest, SamplingParams, testing

CELLS = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
SPECIAL = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *CELLS]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WIDTH = 48


def save(folder, *, kind="bytes", files=None, edit=None, tower=None, **decoder):
    """6 heads over 3 KV heads, an odd vocabulary and biases, so that nothing divides evenly among ranks."""
    tokenizer = testing.small_tokenizer(SPECIAL, kind=kind, bos="<s>", add_bos=True, chat_template=TEMPLATE)
    sizes = {"num_hidden_layers": 2, "intermediate_size": 70}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    config = {
        "model_type": "idefics3",
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.eos_token_id,
        "tie_word_embeddings": False,
        "vision_config": {"image_size": 32, "patch_size": 8, "hidden_size": 20, "num_attention_heads": 5, **sizes}
        | (tower or {}),
        "text_config": {
            "model_type": "llama",
            "hidden_size": WIDTH,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "attention_bias": True,
            "mlp_bias": True,
            "max_position_embeddings": 512,
            "vocab_size": (len(tokenizer) + 8) | 1,
        }
        | sizes
        | ids
        | decoder,
    }
    processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "max_image_size": {"longest_edge": 32},
        "size": {"longest_edge": 96},
    }
    own = {"preprocessor_config.json": processor, "processor_config.json": {"image_seq_len": 4}}
    return testing.save_checkpoint(folder, config, tokenizer, own | (files or {}), edit=edit)


def save_adapter(base, folder, seed=0, **settings):
    """A random adapter that PEFT writes, and a checkpoint into which PEFT has merged it."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    merged = shutil.copytree(base, folder / "merged")
    model.merge_and_unload().save_pretrained(merged)
    return LoRARequest(folder.name, 1, folder / "adapter"), merged


def prompt(*images, text="What is this?", **fields):
    """An image may be given as its size."""
    pictures = [testing.picture(image) if isinstance(image, tuple) else image for image in images]
    return {"prompt": "<image>" * len(images) + text, "multi_modal_data": {"image": pictures}, **fields}


def mixed():
    return [prompt((80, 80)), prompt(), prompt((50, 20), (1, 1), (30, 90)), prompt((200, 130), text="Look at the")]


def greedy(tokens=8, **settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0} | settings)


def run(llm, prompts, params=None, **arguments):
    return llm.generate(prompts, params or greedy(), use_tqdm=False, **arguments)


def answer(llm, one, params=None):
    return run(llm, [one], params)[0].outputs[0]


def assert_same(outputs, expected):
    """The same tokens, and log-probabilities close enough that a wrong image or position would show."""
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.prompt_token_ids == theirs.prompt_token_ids
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        assert ours.outputs[0].cumulative_logprob == pytest.approx(theirs.outputs[0].cumulative_logprob, abs=1e-3)
