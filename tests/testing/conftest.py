"""A model with tiles of 32 pixels, on which a law takes milliseconds, and a way to break its plugin."""

from types import ModuleType

import pytest

import tilewise_smolvlm
from tilewise import testing
from tilewise.contract import hookimpl
from tilewise.plugins import registry


@pytest.fixture(scope="session")
def description():
    tokenizer = testing.small_tokenizer(["<fake_token_around_image>", "<image>", "<end_of_utterance>"])
    config = {
        "model_type": "idefics3",
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": 0,
        "tie_word_embeddings": False,
        "vision_config": {"image_size": 32, "patch_size": 8},
        "text_config": {"model_type": "llama", "max_position_embeddings": 2048},
    }
    files = {
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "max_image_size": {"longest_edge": 32},
            "size": {"longest_edge": 96},
        },
        "processor_config.json": {"image_seq_len": 4},
    }
    return testing.shrink(config, tokenizer), tokenizer, files


@pytest.fixture(scope="session")
def folder(description, tmp_path_factory):
    return testing.save_checkpoint(tmp_path_factory.mktemp("model"), *description)


@pytest.fixture
def install():
    """Puts a function from a checkpoint to a spec in the place of the default model's plugin."""
    manager = registry().manager

    def install(make_spec):
        manager.unregister(name="smolvlm")
        plugin = ModuleType("broken")
        plugin.tilewise_model = hookimpl(lambda checkpoint: make_spec(checkpoint))
        manager.register(plugin, "smolvlm")

    yield install
    manager.unregister(name="smolvlm")
    manager.register(tilewise_smolvlm, "smolvlm")
