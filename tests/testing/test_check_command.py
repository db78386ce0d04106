"""`tilewise check`."""

import sys

import pytest

from tilewise import testing
from tilewise.cli import main
from tilewise.contract import Size
from tilewise_smolvlm.processor import SmolVLMProcessor


@pytest.fixture
def check(capsys):
    def check(*words):
        status = main(["check", *map(str, words)])
        printed = capsys.readouterr()
        return status, dict(line.split(maxsplit=1) for line in printed.out.splitlines()), printed.err

    return check


def test_each_law_gets_a_line(check, folder):
    status, verdicts, _ = check(folder, "--max-model-len", 1024, "--dtype", "bfloat16")
    assert status == 0
    assert list(verdicts) == [*(law.name for law in testing.LAWS), "bfloat16"]
    assert all(verdict.startswith("passed") for verdict in verdicts.values())


def test_a_broken_law_fails_the_command_and_the_rest_still_run(check, folder, monkeypatch):
    monkeypatch.setattr(SmolVLMProcessor, "dummy_sizes", lambda self, options: [Size(96, 64)])
    status, verdicts, _ = check(folder)
    assert status == 1
    assert verdicts["bound"].startswith("FAILED: bound is broken by 1x1")
    assert verdicts["patching"].startswith("passed")


@pytest.mark.parametrize("flags", [["--reference", "none"], ["--load-format", "dummy"]])
def test_parity_without_a_reference_is_not_reported_as_passed(check, folder, flags):
    status, verdicts, _ = check(folder, *flags)
    assert status == 0
    assert verdicts["parity"].startswith("not checked")


def test_the_sweep_needs_no_weights(check, description, tmp_path):
    testing.save_metadata(tmp_path, *description)
    status, verdicts, _ = check(tmp_path, "--sweep", 100, "--options", '{"size": {"longest_edge": 200}}')
    assert (status, list(verdicts)) == (0, ["sweep"])
    assert check(tmp_path, "--sweep", 100, "--reference", "none")[0] == 1


def test_an_unknown_option_is_an_error_and_no_broken_law(check, folder):
    status, verdicts, error = check(folder, "--options", '{"tiles": 3}')
    assert (status, verdicts) == (1, {})
    assert "tiles" in error


def test_without_hypothesis_the_extra_is_named(check, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    status, _, error = check(folder)
    assert status == 1
    assert "tilewise[testing]" in error
