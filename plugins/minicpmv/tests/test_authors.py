"""Parity with the authors' own code, through what golden.json recorded of it."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tilewise import SamplingParams
from tilewise.testing import Case
from tilewise.testing.verdicts import LOGPROB_TOLERANCE, ROW_TOLERANCE

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
PROMPTS = [
    pytest.param(version, case, record, id=f"{version} {case}")
    for version in ("2.5", "2.6")
    for record in GOLDEN[version]["prompts"]
    for case in [Case(*record["sizes"], options=record["options"])]
]


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]


def counted(tokens):
    return f"{len(tokens)}:{digest(np.array(tokens, '<i8'))}"


@pytest.mark.parametrize(("version", "case", "record"), PROMPTS)
def test_pixels_rows_tokens_and_logprobs_are_the_authors(subject, case, record):
    tiles = [tile for image in subject.tiles(case) for tile in image]
    assert [f"{tile.shape[1]}x{tile.shape[0]}:{digest(tile.numpy())}" for tile in tiles] == record["tiles"]

    rows = torch.stack([tile[::32, ::128].flatten()[:4] for tile in subject.runner().encode(tiles)])
    torch.testing.assert_close(rows, torch.tensor(record["rows"]), atol=ROW_TOLERANCE, rtol=0)

    answer = subject.answer(case)
    assert counted(answer.prompt) == record["tokens"]
    for likeliest, logprobs, theirs in zip(answer.likeliest, answer.logprobs, record["logprobs"], strict=True):
        ours = dict(zip(map(str, likeliest.tolist()), logprobs.tolist(), strict=True))
        assert {token: ours.get(token) for token in theirs} == pytest.approx(theirs, abs=LOGPROB_TOLERANCE)


def test_plans_have_the_authors_tiles_and_whole_token_sequence(subject, version):
    assert len(GOLDEN["plans"]) > 200
    for record in GOLDEN["plans"]:
        [plan] = subject.plans(Case(record["size"], options={"max_slice_nums": record["limit"]}))
        count, *piece = record["slices"]
        assert [list(tile) for tile in plan.tiles] == [record["overview"], *piece * count], record
        assert counted(plan.tokens) == record[version], record


def test_a_chat_has_the_authors_tokens(subject, version):
    def part(given):
        return given if isinstance(given, str) else {"type": "image", "image": Image.new("RGB", given)}

    records = GOLDEN[version]["chats"]
    chats = [[{"role": role, "content": list(map(part, parts))} for role, parts in r["messages"]] for r in records]
    outputs = subject.llm().chat(chats, SamplingParams(max_tokens=1))
    assert [counted(output.prompt_token_ids) for output in outputs] == [record["tokens"] for record in records]
