import json
import shutil
from pathlib import Path

import pytest

from fakeaccel import FakeAccelError, Finding
from fakeaccel._findings import baseline

SAMPLE = Path(__file__).parents[1] / "released" / "baseline-1.json"


def test_it_survives_moved_lines_and_another_folder_and_catches_what_is_new(cli, write, project, tmp_path):
    assert cli("run", "--write-baseline", "known.json", "train.py").returncode == 0
    assert (tmp_path / "known.json").read_text() == SAMPLE.read_text()
    copy = shutil.copytree(tmp_path, tmp_path / "elsewhere")
    layers = copy / "shop/layers/base.py"
    layers.write_text("# a new line\n" + layers.read_text())
    command = ("run", "--baseline", "known.json", "train.py")
    result = cli(*command, before="import os; os.chdir('elsewhere')")
    assert (result.returncode, result.stderr) == (0, "fakeaccel: no new findings, 2 in the baseline\n")

    layers.write_text(layers.read_text().replace("x + torch.ones(2)", "x - torch.ones(2)"))
    result = cli(*command, before="import os; os.chdir('elsewhere')")
    assert result.returncode == 1 and "base.py: placement in shift: return x + torch.ones(2)" in result.stderr
    assert result.stderr.endswith("1 new finding (1 placement), 1 in the baseline, 1 no longer seen\n")


def finding(function, source="return x + torch.ones(2)", kind="placement", file="shop/layers/base.py"):
    return Finding(kind, "", "", file, 1, source, function)


@pytest.mark.parametrize(
    ("findings", "new", "stale"),
    [
        ([finding("renamed")], [], ["scale"]),
        ([finding("shift", "return x+torch.ones( 2 )")], [], ["scale"]),
        ([finding("copy"), finding("shift")], ["copy"], ["scale"]),
        ([finding("shift"), finding("shift")], ["shift"], ["scale"]),
        ([finding("shift", kind="race")], ["shift"], ["scale", "shift"]),
        ([finding("shift", file="shop/models/base.py")], ["shift"], ["scale", "shift"]),
    ],
)
def test_an_entry_stands_for_one_line(findings, new, stale):
    comparison = baseline.compare(findings, baseline.read(SAMPLE))
    assert ([each.function for each in comparison.new], [each.function for each in comparison.stale]) == (
        new,
        stale,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_may_save_it_as_it_likes(tmp_path, encoding):
    (path := tmp_path / "known.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert baseline.read(path) == baseline.read(SAMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no baseline"),
        ("<<<<<<< HEAD", "cannot read the baseline .* line 1"),
        (json.dumps({"format": 1, "findings": []}), "is not a baseline"),
        (json.dumps({"format": 2, "baseline": []}), "has format 2, and this release reads 1"),
        (json.dumps({"format": 1, "baseline": [{"kind": "race"}]}), "entry 1 .* needs text for each of file"),
    ],
)
def test_a_file_that_is_no_baseline_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "known.json").write_text(text)
    with pytest.raises(FakeAccelError, match=message):
        baseline.read(str(tmp_path / "known.json"))
