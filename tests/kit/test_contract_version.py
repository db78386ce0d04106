import sys
from importlib.metadata import EntryPoint
from types import ModuleType

import pytest

import tilewise_smolvlm
from tilewise import CheckpointError
from tilewise.cli import main
from tilewise.contract import CONTRACT_VERSION, Checkpoint
from tilewise.plugins import Registry


@pytest.mark.parametrize(("step", "older"), [(1, "Tilewise"), (-1, "the plugin")])
def test_a_plugin_for_another_version_is_refused_with_both_named(step, older, tiny_folder, monkeypatch, capsys):
    module = ModuleType("other")
    module.tilewise_model, module.TILEWISE_CONTRACT = tilewise_smolvlm.tilewise_model, CONTRACT_VERSION + step
    monkeypatch.setitem(sys.modules, "other", module)
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [EntryPoint("other", "other", group)])
    monkeypatch.setattr("tilewise.cli.commands.plugins.registry", Registry)
    told = f"version {CONTRACT_VERSION + step} of the contract, but this Tilewise has version {CONTRACT_VERSION}"

    with pytest.raises(CheckpointError, match=f"the other plugin .*{told}; upgrade {older}"):
        Registry().claim(Checkpoint.open(tiny_folder))
    main(["plugins"])
    assert told in capsys.readouterr().out
