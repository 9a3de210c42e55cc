import importlib
import sys
import types
from pathlib import Path

import pytest
import torch

from fakeaccel._libraries.known_findings import BATCH_INPUTS, KNOWN, note_for

RACE = """
import torch

def prepare(device):
    return torch.ones(2, device=device)
"""


def test_a_known_finding_is_one_note_and_fails_nothing(cli, write, device):
    write("__version__ = '5.27.1'", "site-packages/transformers/__init__.py")
    write(RACE, f"site-packages/{BATCH_INPUTS.module.replace('.', '/')}.py")
    script = write(
        f"""
        import sys, torch
        sys.path.insert(0, "site-packages")
        from {BATCH_INPUTS.module} import prepare
        for _ in range(2):
            inputs = prepare("{device}")
            with torch.Stream("{device}"):
                print(inputs.tolist())
        """
    )
    for options in ((), ("--keep-going",)):
        result = cli("run", *options, script)
        assert (result.returncode, result.stdout) == (0, "[1.0, 1.0]\n" * 2)
        assert result.stderr.count("`generate_batch` reads") == 1


@pytest.mark.parametrize(
    ("version", "applies"), [("4.57.1", False), ("5.9.0rc1", True), ("5.10.0.dev0", True)]
)
def test_an_entry_holds_for_its_versions_kind_and_module(monkeypatch, version, applies):
    monkeypatch.setitem(sys.modules, "transformers", types.SimpleNamespace(__version__=version))
    assert bool(note_for("race", [BATCH_INPUTS.module])) is applies
    assert note_for("placement", [BATCH_INPUTS.module]) is note_for("race", ["transformers.trainer"]) is None
    assert BATCH_INPUTS._replace(since="4", before="5.9").applies() is not applies


def test_an_exemption_of_torchs_is_a_note_too(cli, write, device):
    script = write(f"import torch; print(torch.ones(1, device='{device}'))")
    result = cli("run", "--profile", "mps", "--keep-going", script)
    assert result.returncode == 0 and result.stderr.startswith("note: Printing a tensor widens to float64")


def test_torchs_entries_name_modules_that_it_has():
    for each in KNOWN:
        if each.library == "torch":
            assert each.applies() and importlib.import_module(each.module), torch.__version__


def test_the_manual_lists_every_entry():
    page = (Path(__file__).parents[3] / "docs" / "adopting.md").read_text(encoding="utf-8")
    assert [each for each in KNOWN if f"| {each.library} from {each.since} | {each.what} |" not in page] == []
