import json
import shutil

import pytest
from PIL import Image

from tilewise import testing
from tilewise.cli import main
from tilewise.engine import startup
from tiny import prompt, run


@pytest.fixture
def inspect(tiny_folder, tmp_path, capsys):
    """Runs the command on a copy of the tiny model that has no weights."""
    model = shutil.copytree(tiny_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))

    def inspect(*words, status=0):
        assert main(["inspect", *map(str, words), "--model", str(model), "--dtype=float32", "--device=cpu"]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed.err if status else printed.out

    return inspect


@pytest.fixture
def file(tmp_path):
    def save(*size):
        testing.picture(size).save(path := tmp_path / f"{size[0]}x{size[1]}.png")
        return path

    return save


def test_the_tokens_are_those_that_the_engine_spends(inspect, file, plain):
    report = inspect(file(90, 60), file(1, 1), "--json")
    with_images, without = run(plain, [prompt((90, 60), (1, 1)), prompt()])
    tokens = [image["tokens"] for image in report["images"]]
    assert sum(tokens) == len(with_images.prompt_token_ids) - len(without.prompt_token_ids)
    assert [image["context_share"] for image in report["images"]] == [count / 512 for count in tokens]
    assert f"together: {sum(tokens)} tokens" in inspect(file(90, 60), file(1, 1))


def test_each_tile_has_its_size_and_place(inspect, file):
    [image] = inspect(file(90, 60), "--json")["images"]
    crops = [(column / 3, row / 2, (column + 1) / 3, (row + 1) / 2) for row in range(2) for column in range(3)]
    assert [tile["box"] for tile in image["tiles"]] == [pytest.approx(box, abs=0.03) for box in [*crops, (0, 0, 1, 1)]]
    assert "tiles    7 of 32x32\n  patches  112\n" in inspect(file(90, 60))


def test_the_engines_options_apply(inspect, file):
    report = inspect(file(90, 60), "--json", "--mm-processor-kwargs=do_image_splitting=false", "--max-model-len=100")
    assert (report["context"], len(report["images"][0]["tiles"])) == (100, 1)


def test_the_drawing_has_lines_between_tiles_and_room_for_the_thinnest_image(inspect, file, tmp_path):
    Image.new("RGB", (90, 60)).save(tmp_path / "black.png")
    inspect(tmp_path / "black.png", file(1, 5000), "-o", tmp_path / "tiles.png")
    sheet = Image.open(tmp_path / "tiles.png")
    lines = [x / 1024 for x in range(50, 974) if any(sheet.getpixel((x, 170)))]  # inside the overview
    assert {round(3 * x, 1) for x in lines} == {1, 2}
    assert sheet.width > 1024 + 64


def test_with_no_image_it_gives_the_dummies_and_the_memory_that_an_engine_then_finds(inspect, start, monkeypatch):
    report, steps, fit = inspect("--json"), [], startup._fit
    monkeypatch.setattr(startup, "_fit", lambda *given: steps.append(given[-1]) or fit(*given))
    llm = start(device="cpu")
    shard = llm._engine._runner._shard
    assert [image["patches"] for image in report["images"]] == [llm.intake.planner.most_patches]
    memory = [report["memory"][name] for name in ("weight_bytes", "step_bytes", "context_kv_bytes")]
    assert memory == [shard.weight_bytes, *steps, shard.block_bytes(512)]
    assert "dummy: 96x96" in inspect()


def test_mistakes_are_named(inspect, file, tmp_path):
    assert "missing.png" in inspect(tmp_path / "missing.png", status=1)
    assert "give an IMAGE" in inspect("-o", tmp_path / "tiles.png", status=1)
    assert ".unheard" in inspect(file(9, 9), "-o", tmp_path / "tiles.unheard", status=1)
    assert "max_tiles" in inspect(file(9, 9), "--mm-processor-kwargs=max_tiles=2", status=1)
