import os
import subprocess
import sys

import pytest

from tilewise import CheckpointError
from tilewise.contract import Checkpoint
from tilewise.plugins import Registry


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one plugin on the path."""

    def install(name, source):
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[tilewise]\n{name} = {name}\n")
        (tmp_path / f"{name}.py").write_text(f"from tilewise.contract import hookimpl\n{source}")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_listing_shows_what_failed_and_why_without_importing_torch(install, tmp_path):
    install("broken", "import no_such_package")
    program = "import sys, tilewise.cli; tilewise.cli.main(['plugins']); assert 'torch' not in sys.modules"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    listing = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    rows = {row.split()[0]: row for row in listing.splitlines()}
    assert rows["smolvlm"].endswith("ok")
    assert rows["broken"].endswith("failed: ModuleNotFoundError: No module named 'no_such_package'")


def test_plugins_that_fail_to_import_to_register_or_to_answer_are_skipped(install, tiny_folder):
    install("unimportable", "raise RuntimeError")
    install("misdeclared", "@hookimpl\ndef tilewise_model(config): ...")
    install("raising", "@hookimpl\ndef tilewise_model(checkpoint): raise KeyError")
    assert Registry().claim(Checkpoint.open(tiny_folder)).processor.placeholder == "<image>"


def test_two_plugins_that_claim_one_checkpoint_are_both_named(install, tiny_folder):
    install("twin", "from tilewise_smolvlm import tilewise_model")
    with pytest.raises(CheckpointError, match=r"smolvlm and twin .* set TILEWISE_PLUGINS"):
        Registry().claim(Checkpoint.open(tiny_folder))


def test_only_the_plugins_that_the_environment_names_are_loaded(install, tiny_folder, monkeypatch):
    install("twin", "from tilewise_smolvlm import tilewise_model")
    monkeypatch.setenv("TILEWISE_PLUGINS", "twin, other")
    registry = Registry()
    assert registry.claim(Checkpoint.open(tiny_folder)).processor.placeholder == "<image>"
    statuses = {plugin.name: plugin.status for plugin in registry.plugins}
    assert (statuses["twin"], statuses["smolvlm"]) == ("ok", "left out by TILEWISE_PLUGINS")

    monkeypatch.setenv("TILEWISE_PLUGINS", "twim")
    with pytest.raises(CheckpointError, match=r"no plugin claims .*TILEWISE_PLUGINS loads only twim"):
        Registry().claim(Checkpoint.open(tiny_folder))


@pytest.mark.parametrize(
    ("config", "hint"),
    [
        ('{"model_type": "llava_next"}', "install tilewise-llava: pip install .*plugins/llava"),
        ('{"model_type": "llava", "vision_config": {"model_type": "pixtral"}}', "install tilewise-pixtral"),
        ('{"architectures": ["NovelForCausalLM"]}', r"no plugin claims .*NovelForCausalLM"),
        ("{", "not valid JSON"),
    ],
)
def test_an_unknown_architecture_names_the_plugin_to_install(tmp_path, monkeypatch, config, hint):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(CheckpointError, match=hint):
        Registry().claim(Checkpoint.open(tmp_path))
