"""OpenAI's client against a real server process with the default model."""

from pathlib import Path
from typing import Literal

import pydantic
import pytest
import skimage.data

from tilewise.engine_args import DEFAULT_MODEL

from .harness import image, server_process, user

pytestmark = pytest.mark.trained

CAT = image((Path(skimage.data.__file__).parent / "chelsea.png").read_bytes())


@pytest.fixture(scope="module")
def completions(ports, tmp_path_factory):
    flags = ["--api-key=key", "--max-model-len=1024", '--mm-processor-kwargs={"do_image_splitting":false}']
    with server_process(tmp_path_factory.mktemp("trained") / "log", ports, *flags) as (_, client):
        yield client.openai("key").chat.completions


def test_a_streamed_answer_names_the_animal(completions):
    with completions.stream(model=DEFAULT_MODEL, messages=user(CAT, "What animal is this?"), temperature=0) as stream:
        [choice] = stream.get_final_completion().choices
    assert "cat" in choice.message.content.lower()
    assert choice.finish_reason == "stop"


def test_parse_returns_a_valid_object(completions):
    class Picture(pydantic.BaseModel):
        animal: Literal["dog", "horse", "cat"]
        colour: str

    messages = user(CAT, "Give the animal and its colour as JSON.")
    completion = completions.parse(model=DEFAULT_MODEL, messages=messages, temperature=0, response_format=Picture)
    assert completion.choices[0].message.parsed.animal == "cat"
