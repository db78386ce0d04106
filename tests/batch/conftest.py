import asyncio
import json

import pytest

from tilewise import SamplingParams, testing
from tilewise.batch.inputs import Input
from tilewise.batch.job import run_job
from tilewise.batch.options import AnswerArgs, InputArgs
from tilewise.engine_args import EngineArgs
from tilewise.server.errors import ApiError


class Job:
    """A job whose engine is a stand-in: it answers with the image's name, and fails the rows in `failing`."""

    width = 4

    def __init__(self, folder):
        self.input, self.output, self.model = folder / "rows.csv", folder / "results.jsonl", folder / "model"
        self.model.mkdir()
        (self.model / "config.json").write_text("{}")
        self.failing, self.asked, self.starts, self.before_answer = set(), [], 0, lambda row: None
        self.write(*(f"{number},{number}.png" for number in range(10)))

    def write(self, *rows):
        self.input.write_text("\n".join(["id,image", *rows]))

    def run(self, retry_failed=False, engine=None, **options):
        self.asked = []
        engine = EngineArgs(**{"model": self.model} | (engine or {}))
        source = Input(str(self.input), InputArgs())
        return run_job(source, self.output, engine, AnswerArgs(**options), self.start, retry_failed=retry_failed)

    def ids(self):
        return sorted(json.loads(line)["id"] for line in self.output.read_text().splitlines())

    def start(self, *_):
        self.starts += 1
        return self

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def answer(self, row):
        await asyncio.sleep(0)
        self.before_answer(row)
        self.asked.append(row.id)
        return row.failure(ApiError(400, "bad")) if row.id in self.failing else row.head() | {"text": row.images[0]}


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(6):
        testing.picture((20 + 17 * number, 90 - 11 * number)).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="session")
def expected(plain, photos):
    """What the Python API answers about these photos."""

    def answer(*numbers, prompt="Describe this image.", llm=plain, tokens=8, **options):
        content = [*({"type": "image", "image": photos / f"{number}.png"} for number in numbers), prompt]
        params = SamplingParams(temperature=0, max_tokens=tokens)
        return llm.chat([{"role": "user", "content": content}], params, use_tqdm=False, **options)[0].outputs[0].text

    return answer


@pytest.fixture(scope="session")
def read():
    """A results file by id. No id may have two lines."""

    def by_id(path):
        lines = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        assert len({line["id"] for line in lines}) == len(lines)
        return {line["id"]: line for line in lines}

    return by_id
