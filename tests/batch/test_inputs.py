import gzip
import json
import os

import fsspec
import pytest

from tilewise.batch.inputs import Input
from tilewise.batch.options import InputArgs

CSV = 'id,image,prompt\n007,a/1.png,"Où, et\nquand?"\nb,2.png,\n'
JSONL = '{"id": "007", "image": "a/1.png", "prompt": "Où, et\\nquand?"}\n{"id": "b", "image": "2.png"}\n'
ROWS = [("007", ("a/1.png",), "Où, et\nquand?", None), ("b", ("2.png",), None, None)]


@pytest.fixture
def rows(tmp_path):
    def of(data, name="rows.csv", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [(r.id, r.images, r.prompt, r.fault) for r in Input(str(tmp_path / name), InputArgs(**options))]

    return of


@pytest.mark.parametrize(("text", "name"), [(CSV, "rows.csv"), (JSONL, "rows.jsonl"), (JSONL, "rows")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_change_no_row(rows, text, name, encoding, ending):
    assert rows(text.replace("\n", ending).encode(encoding), name) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        'sep=;\nid;image;prompt\n007;a/1.png;"Où, et\nquand?"\nb;2.png;',
        'ID\t Image \tPrompt\n007\ta\\1.png\t"Où, et\nquand?"\n\n\t\t\nb\t2.png\n',
        'Images,,,\n,,,\nprompt,id,Image URL,\n"Où, et\nquand?",007,a/1.png,\n,b,2.png,\n,,,\n',
        '"id", "image", "prompt"\n007, a/1.png, "Où, et\nquand?"\n\ufeffid,image,prompt\nb,2.png,\n',
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_clean_rows(rows, text):
    assert rows(text) == ROWS


def test_a_cell_that_reads_like_a_columns_name_is_not_taken_for_the_header(rows):
    from_pandas = ",id,url,kind\n0,a,1.png,scan\n1,b,2.png,image\n2,c,3.png,file\n"
    for title in ("", ",,,Images\n"):
        assert [row[:2] for row in rows(title + from_pandas)] == [
            ("a", ("1.png",)),
            ("b", ("2.png",)),
            ("c", ("3.png",)),
        ]


def test_a_legacy_encoding_is_never_guessed_and_an_archive_is_read(rows):
    with pytest.raises(ValueError, match=r"line 2 is not in utf-8.*--encoding cp1252"):
        rows(CSV.encode("cp1252"))
    assert rows(CSV.encode("cp1252"), encoding="cp1252") == ROWS
    assert rows(gzip.compress(JSONL.encode()), "rows.jsonl.gz") == ROWS


def test_columns_can_be_named_and_rows_without_an_id_are_numbered(rows):
    options = {"image_column": "Photo", "prompt_column": "ask", "id_column": "sku"}
    assert rows("sku,photo,ask,image\n,1.png,Why?,x\nk,2.png,,x\n", **options) == [
        ("row-1", ("1.png",), "Why?", None),
        ("k", ("2.png",), None, None),
    ]
    assert [row[0] for row in rows("image\n1.png\n\n1.png\n")] == ["row-1", "row-2"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("id,photo\n1,a.png", {}, r"none of the columns \['id', 'photo'\] holds the image.*--image-column"),
        ("path,url\na,b", {}, "path and url could each hold"),
        ("image,image\na,b", {}, "two columns are called image"),
        (CSV, {"prompt_column": "ask"}, "--prompt-column is 'ask'"),
        (CSV, {"encoding": "klingon"}, "unknown encoding"),
        ('image,prompt\n1.png,a\n2.png,"b\n3.png,c\n', {}, "line 3: .*close each quote"),
        ('{\n"image": "a"\n}', {}, "one whole object on each line"),
        (b"PK\3\4....", {}, "save the table as CSV"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(rows, data, options, message):
    with pytest.raises(ValueError, match=f"rows.csv: .*{message}"):
        rows(data, **options)


def test_a_bad_line_spoils_only_its_own_row(rows):
    good = {"id": 5.0, "image": ["1.png", "2.png"], "prompt": float("nan")}
    bad = [[1], {"image": 3}, {"image": ["a", None]}, {"image": "a", "prompt": {}}, {"image": "a", "id": [1]}, {}]
    found = rows("\n".join(['{"image": ', *map(json.dumps, [*bad, good])]), "rows.jsonl")
    assert [row[3].split()[0] for row in found[:-1]] == ["not", "[1]", "image", "image", "prompt", "id", "image"]
    assert found[-1] == (5, ("1.png", "2.png"), None, None)
    first, second = rows("image,prompt\n1.png,this, and that\n2.png,this")
    assert "3 cells, but the header has 2" in first[3]
    assert second[3] is None


def test_a_folder_gives_each_visible_image_once_through_links_and_loops(tmp_path):
    root, odd = tmp_path / "in [1]", os.fsdecode(b"\xff.png")
    for name in ["in [1]/b.JPG", "in [1]/._b.jpg", "in [1]/.git/c.png", "in [1]/a.txt", f"in [1]/{odd}", "far/d.webp"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (root / "linked").symlink_to(tmp_path / "far")
    (tmp_path / "far/back").symlink_to(root)
    (root / "gone.png").symlink_to("nowhere")
    assert [row.id for row in Input(f"{root}/", InputArgs())] == ["b.JPG", "gone.png", odd, "linked/d.webp"]


def test_a_folder_may_be_in_an_object_store():
    fsspec.filesystem("memory").pipe({"/listed/a.png": b"1", "/listed/deep/b.png": b"2", "/listed/c.txt": b"3"})
    source = Input("memory://listed", InputArgs())
    assert ([row.id for row in source], source.base) == (["a.png", "deep/b.png"], "memory:///listed")
