"""tests/viewers has the tests that need a browser or SARIF's schema."""

import json
import os
from pathlib import Path

import pytest

from fakeaccel import FakeAccelError, Finding
from fakeaccel._findings.project import Project
from fakeaccel._findings.record import Line
from fakeaccel._reports import text
from fakeaccel._reports.outputs import Outputs
from fakeaccel._reports.results import Peak, Results

SOURCE = "x + y  # </pre><script>alert(1)</script> $title \x1b[2J"


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a b.py").write_text(f"before = 1\n{SOURCE}\n")
    lines = (Line("write", "gone\udcff.py", 7, "y.mul_(2)"),)
    finding = Finding(
        "race", "see {0} and [this](1)", "Wait.", "a b.py", 2, SOURCE, "f", lines, 3, 1, "x:0", "t[<b>]"
    )
    return Results(Project(tmp_path), [finding], [], [], ["A note."], 0, [Peak(1, 8, 8)], True, True)


def written(results, name):
    assert Outputs([name]).write(results) == ([f"wrote {os.path.abspath(name)}"], True)
    return Path(name).read_text(encoding="utf-8")


def test_the_json_report_keeps_the_fields_of_format_1(results):
    sample = json.loads((Path(__file__).parents[1] / "released" / "report-1.json").read_text())
    assert json.loads(written(results, "REPORT.JSON")) == sample


@pytest.mark.parametrize("name", ["found.sarif", "found.sarif.json"])
def test_sarif_has_uris_and_no_markup_of_the_users(results, name):
    [result] = json.loads(written(results, name))["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("a%20b.py", 2)
    assert result["message"]["text"] == "see {{0}} and [this\\](1)\nWait."


def test_html_shows_the_source_as_text(results):
    page = written(results, "found.html")
    assert (
        "before = 1" in page
        and "y.mul_(2)" in page
        and "&lt;script&gt;alert(1)&lt;/script&gt; $title" in page
    )
    assert page.count("<script") == 1 and "t[<b>]" not in page


def test_the_summary_cannot_steer_a_terminal(results):
    assert "$title \\x1b[2J" in text.summary(results)


def test_a_report_that_cannot_be_written_leaves_the_old_one(results, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    Path("found.json").write_text("old")
    monkeypatch.setattr(os, "replace", full)
    [line], was_written = Outputs(["found.json"]).write(results)
    assert (Path("found.json").read_text(), was_written) == ("old", False) and line.endswith("left on device")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["found.txt"],), "must end in .json, .sarif or .html"),
        ((["nowhere/found.json"],), "its directory does not exist"),
        ((["known.json"], None, "./known.json"), "would overwrite the baseline"),
        (([], None, "a b.py"), "would overwrite .* which is not one"),
    ],
)
def test_a_bad_name_is_refused_before_the_run(results, arguments, message):
    with pytest.raises(FakeAccelError, match=message):
        Outputs(*arguments)
