"""The lines of a CSV or JSONL file, as rows."""

import csv
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from tilewise.batch.options import InputArgs
from tilewise.batch.rows import Call, Json, Question, Row, digest

_IMAGE_COLUMNS = ("images", "image_path", "image_url", "path", "url", "file", "filename", "file_name")
_DELIMITERS = ",;\t|"
_LOOK_AHEAD = 50  # lines in which the columns must show


@dataclass(frozen=True)
class _Record:
    line: int
    length: int
    fields: Json
    fault: str | None = None


def csv_rows(lines: Iterator[str], args: InputArgs) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a data URL
    head = list(islice(lines, _LOOK_AHEAD))
    splits = [
        (index, delimiter, [_plain(name) for name in next(csv.reader([line], delimiter=delimiter), [])])
        for index, line in enumerate(head)
        for delimiter in _DELIMITERS
    ]
    # A title above the header, or a cell below it, may be a column's name too. The first of the widest wins.
    headers = [split for split in splits if _image_columns(split[2], args)] or splits or [(0, ",", [])]
    index, delimiter, names = max(headers, key=lambda split: _width(split[2]))
    columns = _Columns.among(names, args)
    return columns.rows(_csv_records(chain(head[index + 1 :], lines), delimiter, names, index + 2))


def jsonl_rows(lines: Iterator[str], args: InputArgs) -> Iterator[Row]:
    records = (_json_record(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    head = list(islice(records, _LOOK_AHEAD))
    if head and all(record.fault for record in head):
        raise ValueError(f"line {head[0].line}: {head[0].fault}; JSONL has one whole object on each line")
    names = list(dict.fromkeys(name for record in head for name in record.fields))
    if "body" in names and ("custom_id" in names or "method" in names):
        return (_call(number, record) for number, record in enumerate(chain(head, records), 1))
    return _Columns.among(names, args).rows(chain(head, records))


def _width(cells: Sequence[str]) -> int:
    """A header's first columns may have no name, as pandas' index. A title is one cell, wherever it stands."""
    filled = [number for number, cell in enumerate(cells, 1) if cell]
    return filled[-1] if len(filled) > 1 else len(filled)


def _csv_records(lines: Iterable[str], delimiter: str, names: Sequence[str], first: int) -> Iterator[_Record]:
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), first
    width = max(index for index, name in enumerate(names, 1) if name)
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and list(map(_plain, cells)) != names:  # joined files repeat their header
                fault = None
                if any(map(str.strip, cells[len(names) :])):
                    fault = f"{len(cells)} cells, but the header has {width}; quote cells that hold {delimiter!r}"
                yield _Record(line, sum(map(len, cells)), dict(zip(names, cells, strict=False)), fault)
            line = first + reader.line_num
    except csv.Error as error:  # where the next row begins is now unknown
        raise ValueError(f'line {line}: {error}; close each quote, and write a quote in a cell as ""') from None


def _json_record(number: int, line: str) -> _Record:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        return _Record(number, len(line), {}, f"not valid JSON ({getattr(error, 'msg', error)})")
    if not isinstance(fields, dict):
        return _Record(number, len(line), {}, f"{reprlib.repr(fields)} is not an object")
    return _Record(number, len(line), {_plain(name): value for name, value in fields.items()})


@dataclass(frozen=True)
class _Columns:
    image: str
    prompt: str
    id: str

    @staticmethod
    def among(names: Sequence[str], args: InputArgs) -> "_Columns":
        listed = reprlib.repr([name for name in names if name][:6])
        for flag, name in (("image", args.image_column), ("prompt", args.prompt_column), ("id", args.id_column)):
            if name and _plain(name) not in names:
                raise ValueError(f"--{flag}-column is {name!r}, but the columns are {listed}")
        found = _image_columns(names, args)
        if len(found) != 1:
            state = f"{' and '.join(found)} could each hold" if found else f"none of the columns {listed} holds"
            raise ValueError(f"{state} the image; call its column image, or name it in --image-column")
        columns = _Columns(found[0], _plain(args.prompt_column or "prompt"), _plain(args.id_column or "id"))
        if repeated := [name for name in vars(columns).values() if names.count(name) > 1]:
            raise ValueError(f"two columns are called {repeated[0]}; rename one")
        return columns

    def rows(self, records: Iterable[_Record]) -> Iterator[Row]:
        for number, record in enumerate(records, 1):
            id_, fault = _identify(record, self.id, number)
            given, prompt = _cell(record.fields, self.image), _cell(record.fields, self.prompt)
            listed = given if isinstance(given, list) else [] if given is None else [given]
            images = tuple(_location(image) for image in listed if isinstance(image, str) and image.strip())
            if not images or len(images) < len(listed):
                fault = fault or f"{self.image} is {reprlib.repr(given or '')}; give a path or a URL"
            if not isinstance(prompt, str | None):
                fault = fault or f"{self.prompt} is {reprlib.repr(prompt)}; give text"
            yield Question(
                id=id_,
                place=f"line {record.line}",
                digest=digest([images, prompt]),
                length=record.length,
                fault=fault,
                images=images,
                prompt=prompt if isinstance(prompt, str) else None,
            )


def _call(number: int, record: _Record) -> Call:
    id_, fault = _identify(record, "custom_id", number)
    method, url, body = record.fields.get("method", "POST"), record.fields.get("url"), record.fields.get("body")
    if _cell(record.fields, "custom_id") is None:
        fault = fault or "custom_id is required"
    if method != "POST":
        fault = fault or f"method is {reprlib.repr(method)}; use POST"
    place, asked = f"line {record.line}", digest([url, body])
    return Call(id=id_, place=place, digest=asked, length=record.length, fault=fault, url=url, body=body)


def _identify(record: _Record, column: str, number: int) -> tuple[str | int, str | None]:
    """The record's id, and its first fault."""
    given = _cell(record.fields, column)
    if isinstance(given, float) and given.is_integer() and abs(given) < 2**53:  # as pandas writes a column with gaps
        given = int(given)
    if isinstance(given, str | int) and not isinstance(given, bool):
        return given, record.fault
    fault = None if given is None else f"{column} is {reprlib.repr(given)}; give text or a whole number"
    return f"row-{number}", record.fault or fault


def _cell(fields: Mapping[str, object], name: str) -> object:
    value = fields.get(name)
    if isinstance(value, str):
        return value.strip() or None
    return None if value != value else value  # NaN is pandas' empty cell


def _location(image: str) -> str:
    """A path from Windows has backslashes."""
    return image.strip() if "://" in image else image.strip().replace("\\", "/")


def _image_columns(names: Sequence[str], args: InputArgs) -> list[str]:
    if (wanted := _plain(args.image_column or "image")) in names:
        return [wanted]
    return [] if args.image_column else [name for name in _IMAGE_COLUMNS if name in names]


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"\ufeff')).casefold()
