"""The distributions as users install them: outside the checkout, beside nothing but what they declare."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def wheel_of(source, folder):
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source)
    [wheel] = folder.glob("*.whl")
    return wheel


class Environment:
    """A new virtual environment. Dependencies are linked from this one, to spare the download."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.linked = folder, {"tilewise"}
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))

    def install(self, wheel):
        pip("--python", self.folder / "bin/python", "install", "--no-deps", "--no-compile", wheel)
        [info] = self.site.glob(f"{wheel.name.split('-')[0]}-*.dist-info")
        self.link_requirements(metadata.Distribution.at(info))

    def link_requirements(self, distribution, extras=()):
        for wanted in map(Requirement, distribution.requires or []):
            needed = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras))
            if needed and (key := f"{wanted.name}{wanted.extras or ''}") not in self.linked:
                self.linked.add(key)
                found = metadata.distribution(wanted.name)
                for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                    if not (self.site / top).exists():
                        (self.site / top).symlink_to(found.locate_file(top))
                self.link_requirements(found, wanted.extras)

    def ask(self, *flags):
        shutil.copy(ROOT / "examples/receipt.png", self.folder)
        command = [self.folder / "bin/tilewise", "ask", "receipt.png", "What is the total?", *flags]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("environment"))
    environment.install(wheel_of(ROOT, tmp_path_factory.mktemp("wheel")))
    return environment


def test_a_plugin_is_named_when_absent_and_answers_once_its_wheel_is_installed(core, checkpoint_of, family, tmp_path):
    flags = ["--model", checkpoint_of(family), "--max-tokens", "3"]
    assert f"install tilewise-{family}: pip install ./plugins/{family}" in core.ask(*flags).stderr
    core.install(wheel_of(ROOT / "plugins" / family, tmp_path))
    answered = core.ask(*flags)
    assert answered.returncode == 0, answered.stderr
    assert answered.stdout.endswith("\n")


@pytest.mark.trained
def test_the_default_model_reads_the_sample_after_installing_from_a_git_url(tmp_path):
    environment = Environment(tmp_path / "environment")
    wheel = wheel_of(f"git+{ROOT.as_uri()}", tmp_path / "wheel")
    environment.install(wheel)
    answered = environment.ask()
    assert "12.90" in answered.stdout, answered.stderr
