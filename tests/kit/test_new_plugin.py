"""The generated plugin and the tutorial's, installed into a folder of their own and tested in another process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tilewise.cli import main

TUTORIAL = Path(__file__).parents[2] / "docs" / "writing-a-plugin.md"
# One process, because its imports are most of the time.
SESSION = """
import sys, pytest, tilewise.cli
tilewise.cli.main(["plugins"])
assert "torch" not in sys.modules
if status := pytest.main(["-q", "-p", "no:cacheprovider", "tests"]):
    sys.exit(status)
"""


def python(folder, *arguments):
    path = os.pathsep.join(filter(None, [str(folder.parent / "site"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-P", *arguments], cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


def install_and_test(folder, afterwards=""):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    python(folder, "-m", "pip", "install", *offline, "--target", "../site", ".")
    python(folder, "-m", "ruff", "check", "--select", "B,E,F,UP")
    python(folder, "-m", "ruff", "format", "--check")
    return python(folder, "-c", SESSION + afterwards)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_generated_plugin_installs_is_discovered_and_passes_every_law(tmp_path):
    assert main(["new-plugin", "My_Model.2"]) == 0
    output = install_and_test(tmp_path / "tilewise-my-model-2")
    assert re.search(r"^my-model-2 +tilewise-my-model-2 0.1.0 +ok$", output, re.M)
    assert "10 passed" in output


def test_the_tutorial_ends_in_a_plugin_that_passes_every_law(tmp_path):
    text = TUTORIAL.read_text()
    assert main(re.search(r"^tilewise (new-plugin .*)", text, re.M)[1].split()) == 0
    folder, loose = tmp_path / re.search(r"^cd (.*)", text, re.M)[1], ""
    for file, code in re.findall(r"(?:`(\S+)`:\n\n)?```python\n(.*?)```", text, re.S):
        if file:
            assert (folder / file).exists()
            (folder / file).write_text(code)
        else:
            loose += code
    assert "10 passed" in install_and_test(folder, loose)


def test_the_tutorials_links_lead_to_files():
    links = re.findall(r"\]\(([^)#]+)", TUTORIAL.read_text())
    assert links
    assert [link for link in links if not (TUTORIAL.parent / link).is_file()] == []


@pytest.mark.parametrize("name", ["", "2d", "../up", "a b", "a--b", "é", "smolvlm", "tilewise-smolvlm", "kernels"])
def test_a_name_that_would_not_install_is_refused(name, tmp_path, capsys):
    assert main(["new-plugin", name]) == 1
    assert "name" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_files_are_never_overwritten(tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert main(["new-plugin", "novel", "-o", str(tmp_path)]) == 1
    assert "is not empty" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
