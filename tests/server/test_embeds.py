"""`image_embeds` parts."""

import base64
import io
import pickle
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from small_internvl import ROWS_PER_TILE, WIDTH
from tilewise import LLM, InputError
from tilewise.server.tensors import read_embeds

from .harness import image, image_file, refusal

ROWS = torch.randn(ROWS_PER_TILE, WIDTH, generator=torch.Generator().manual_seed(0))


def text(data):
    return base64.b64encode(data).decode()


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def rezipped(data, compression=zipfile.ZIP_STORED, /, **replaced):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, replaced.get(Path(name).suffix[1:] or Path(name).parent.name, old.read(name)))
    return file.getvalue()


def part(embeds):
    return {"type": "image_embeds", "image_embeds": embeds}


def test_embeddings_of_different_lengths_give_their_images_answer_in_every_form(client, folder):
    files = [image_file((300, 200)), image_file((64, 64))]
    items = LLM(folder, dtype="float32", device="cpu", max_num_seqs=1).embed_images(files)
    forms = [
        lambda values, size: text(saved(values)),
        lambda values, size: text(safetensors.torch.save({"any": values})),
        lambda values, size: {"image_embeds": text(saved(values)), "image_sizes": [size]},
        lambda values, size: {"image_embeds": text(saved(values)), "image_sizes": text(saved(torch.tensor(size)))},
        lambda values, size: text(
            safetensors.torch.save({"image_embeds": values, "image_sizes": torch.tensor([size])})
        ),
    ]
    expected = client.tokens(*map(image, files), "Which?")
    for form in forms:
        assert client.tokens(*(part(form(item.values, item.size)) for item in items), "Which?") == expected


@pytest.mark.parametrize(
    "tensor",
    [ROWS, ROWS.half(), ROWS.bfloat16(), ROWS.double(), ROWS.T, ROWS[3:9:2, 5:], ROWS.view(2, 2, 4, -1), ROWS[:1, :1]],
)
def test_a_saved_tensor_is_read_as_torch_reads_it(tensor):
    for value in (tensor, torch.nn.Parameter(tensor)):
        torch.testing.assert_close(read_embeds(text(saved(value)))["image_embeds"], tensor, rtol=0, atol=0)


def test_a_pickle_is_never_run(client, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for data in (saved(Touch()), pickle.dumps(Touch()), rezipped(saved(ROWS), pkl=pickle.dumps(Touch(), 2))):
        assert "one dense tensor" in refusal(client.chat(part(text(data))))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("embeds", "named"),
    [
        ("not base64!", "base64"),
        (text(saved(ROWS.to_sparse())), "dense"),
        (text(saved([ROWS, ROWS])), "dense"),
        (text(saved(ROWS, _use_new_zipfile_serialization=False)), "zip"),
        (text(saved(ROWS[:1].expand(10**9, WIDTH))), "expanded"),
        (text(rezipped(saved(ROWS), zipfile.ZIP_DEFLATED)), "compressed"),
        (text(rezipped(saved(ROWS), data=bytes(8))), "out of bounds"),
        (text(saved(torch.zeros(5000, 1, 1))), "5,000 items"),
        (text(safetensors.torch.save({"a": torch.zeros(10**9, 0, 1)})), "some values"),
        (text(safetensors.torch.save({"a": ROWS.to(torch.float8_e5m2)})), "float8"),
        (text(saved(ROWS.long())), "float tensor"),
        (text(saved(ROWS * torch.nan)), "NaN"),
        (text(saved(ROWS[:, :7].clone())), "7 wide"),
        (text(saved(ROWS[:5].clone())), "5 rows"),
        ({"image_embeds": text(saved(ROWS)), "image_sizes": [[0, 1]]}, "image size"),
        ({"image_embeds": text(saved(ROWS)), "path": text(saved(ROWS))}, "path"),
        ({"image_embeds": [1, 2]}, "float tensor"),
        ({}, "image_embeds"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_bad_embeddings_are_refused_with_the_reason(client, embeds, named):
    assert named in refusal(client.chat(part(embeds)))


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.dictionaries(st.integers(0, 150), st.integers(0, 255), max_size=3))
def test_a_damaged_pickle_gives_an_input_error_or_values_of_the_file(damage):
    data = saved(ROWS)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        pickled = bytearray(archive.read("archive/data.pkl"))
    for at, value in damage.items():
        pickled[at] = value
    try:
        tensor = read_embeds(text(rezipped(data, pkl=bytes(pickled))))["image_embeds"]
    except InputError:
        assert damage
    else:
        assert torch.isin(tensor, ROWS).all()


def test_embeddings_that_overflow_the_model_harm_no_later_request(client):
    expected = client.tokens("Before", cache_salt="first")
    client.chat(part(text(saved(ROWS.sign() * 3e38))))
    assert client.tokens("Before", cache_salt="second") == expected


def test_the_operator_can_turn_embeddings_off(serve):
    assert "--enable-mm-embeds" in refusal(serve(enable_mm_embeds=False).chat(part(text(saved(ROWS)))))
