"""Against the numbers that the authors' own code gave. See golden/README.md."""

import json
import zlib
from pathlib import Path

import pytest

from tilewise import SamplingParams
from tilewise.contract import Checkpoint, Size, Slot
from tilewise.layers import sentencepiece_tokenizer
from tilewise_internvl import tilewise_model
from tilewise_internvl.processor import InternVLOptions

from .authors_layout import VARIANTS, picture, write_internlm2, write_phi3

ANSWERS, GRIDS, TOKENS = (
    json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_bytes())
    for name in ("answers", "grids", "tokens")
)
each_variant = pytest.mark.parametrize("variant", VARIANTS)


def conversation(sizes):
    images = [{"type": "image_pil", "image_pil": picture(*size)} for size in sizes]
    return [
        {"role": "user", "content": [*images, {"type": "text", "text": "Look."}]},
        {"role": "assistant", "content": "It is there."},
        {"role": "user", "content": "What is the  user's 你是 😀……?"},
    ]


@each_variant
def test_a_chat_has_the_authors_tokens_and_log_probabilities(llm, variant):
    golden = ANSWERS[variant]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=8, ignore_eos=True)
    [output] = llm(variant).chat(conversation(golden["sizes"]), params)
    runs = (run if isinstance(run, list) else (run, 1) for run in golden["prompt"])
    assert output.prompt_token_ids == [token for token, count in runs for _ in range(count)]
    for ours, theirs in zip(output.outputs[0].logprobs, golden["logprobs"], strict=True):
        assert {str(token): entry.logprob for token, entry in ours.items()} == pytest.approx(theirs, abs=1e-3)


@each_variant
def test_tiles_have_the_authors_pixels(folder, variant):
    processor = tilewise_model(Checkpoint.open(folder(variant))).processor
    for size, crcs in zip(ANSWERS[variant]["sizes"], ANSWERS[variant]["tile_crcs"], strict=True):
        tiles = processor.tiles(picture(*size), processor.plan(Size(*size), Slot(0, 1, InternVLOptions())))
        assert [zlib.crc32(tile.numpy().tobytes()) for tile in tiles] == crcs


@pytest.mark.parametrize("limits", GRIDS)
def test_plans_have_the_authors_grids(folder, limits):
    processor = tilewise_model(Checkpoint.open(folder("internlm2"))).processor
    fewest, most = map(int, limits.split("-"))
    slot = Slot(0, 1, InternVLOptions(min_dynamic_patch=fewest, max_dynamic_patch=most))
    for width, height, columns, rows, tiles in GRIDS[limits]:
        plan = processor.plan(Size(width, height), slot)
        assert (plan.grid, plan.rows) == ((rows, columns), 256 * tiles), (width, height)


@each_variant
def test_a_chat_stops_at_the_end_of_the_turn_and_leaves_out_the_marker(llm, variant):
    end = ANSWERS[variant]["stop"]
    params = SamplingParams(temperature=0, max_tokens=5, logit_bias={end: 100}, skip_special_tokens=False)
    [answer] = llm(variant).chat([{"role": "user", "content": "Hello"}], params)[0].outputs
    assert (answer.token_ids, answer.finish_reason, answer.text) == ([end], "stop", "")


@pytest.mark.parametrize(
    ("name", "write"),
    [("internlm2", write_internlm2), ("legacy", lambda path: write_phi3(path, legacy=True))],
)
def test_a_bare_sentencepiece_model_gives_the_ids_of_its_own_class(tmp_path, name, write):
    write(tmp_path)
    assert sentencepiece_tokenizer(tmp_path)(TOKENS["texts"]).input_ids == TOKENS[name]


def test_phi3_gives_the_ids_of_its_own_class_but_for_a_space_before_a_leading_space_or_marker(tmp_path):
    write_phi3(tmp_path)
    texts = [f" {text}" if text.startswith((" ", "<|")) else text for text in TOKENS["texts"]]
    assert sentencepiece_tokenizer(tmp_path)(texts).input_ids == TOKENS["phi3"]


def test_the_published_internlm2_vocabulary_gives_the_authors_ids_and_decodes_back(published):
    tokenizer = sentencepiece_tokenizer(published("OpenGVLab/InternVL2-8B"))
    assert tokenizer(TOKENS["texts"]).input_ids == TOKENS["published"]
    assert [tokenizer.decode(ids[1:]) for ids in TOKENS["published"]] == TOKENS["texts"]
