"""`compare`, `merge`, `--resume` and `--write-gaps`, with the paths that people mistype."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from harness._report import files, stored
from harness._report.gap_file import to_gaps
from harness._report.results import Result, Run, to_json
from harness._run.cli import main
from harness._vendor import gaps
from tests.harness.command import VENDORS, outcomes, results_in, run

RELEASED = Path(__file__).with_name("released") / "report-1.json"
ABOUT = {"target": "acme", "level": "quick", "device": "acme", "torch": "2.13.0"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def report(name, results, stopped="", **about):
    fields = {key: {"outcome": value} if isinstance(value, str) else value for key, value in results.items()}
    made = Run(ABOUT | about, [Result(f"a/{key}", **value) for key, value in fields.items()], 1.0, stopped)
    Path(name).write_text(to_json(made), encoding="utf-8")
    return name


def test_compare(capsys):
    old = {
        "breaks": "passed",
        "excused": "passed",
        "mends": "crashed",
        "closes": "known_gap",
        "stays": "failed",
    }
    old |= {"skips": "passed", "goes": "passed", "form": {"outcome": "failed", "forms": {"plain": "passed"}}}
    new = {
        "breaks": {"outcome": "failed", "message": "wrong values", "repeat": "again"},
        "excused": "known_gap",
        "mends": "passed",
        "closes": {"outcome": "failed", "message": "a known gap passes: remove it"},
        "stays": "known_gap",
        "skips": {"outcome": "skipped", "reason": "no streams"},
        "form": {"outcome": "failed", "forms": {"plain": "failed"}},
        "comes": "timed_out",
    }
    assert main(["compare", report("old", old), report("new", new)]) == 1
    assert_expected_inline(
        capsys.readouterr().out,
        """\
Broke (4 tests)
  a/breaks: passed -> failed
    wrong values
    again
  a/excused: passed -> known gap
  a/form: now also on the forms plain
  a/comes: absent -> timed out

Mended (2 tests)
  a/mends: crashed -> passed
  a/closes: known gap -> passed, against its known gap

No longer tested (2 tests)
  a/skips: passed -> skipped (no streams)
  a/goes: passed -> absent

FAILED: 4 broke, 2 mended, 2 still failing, 2 no longer tested
""",
    )
    assert main(["compare", "new", "new"]) == 0


def test_merge_joins_shards():
    shards = [report(str(n), {str(n): "passed"}, shard=f"{n}/2", torch=f"2.{n}") for n in (1, 2)]
    assert main(["merge", *shards, "--json", "all.json", "--html", "all.html"]) == 0
    merged = json.loads(Path("all.json").read_text())
    assert (merged["counts"]["passed"], merged["shard"], merged["torch"]) == (2, "1/1", "2.1, 2.2")


def test_a_missing_shard_is_no_success(capsys):
    assert (
        main(["merge", report("1", {"x": "passed"}, shard="1/3"), report("3", {"y": "passed"}, shard="3/3")])
        == 1
    )
    assert "shards are missing, as only 1/3, 3/3 were merged" in capsys.readouterr().out


def test_merge_takes_what_ran_and_refuses_two_answers(capsys):
    cut = report("cut", {"x": "passed", "y": "not_run"}, stopped="interrupted")
    assert main(["merge", cut, report("rest", {"y": "passed"})]) == 0
    assert main(["merge", cut, report("other", {"x": "failed"})]) == 2
    assert "a/x is passed in one and failed in the other" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["compare", "good"], ["merge", "good"], ["run", "acme", "--resume"]])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"target": "other"}, "of the target other"),
        ({"level": "full"}, "of the full level"),
        ({"format": 2}, "has format 2"),
        ({"results": [{"id": "a/x", "outcome": "fine"}]}, "is not a report"),
        ({"results": [{"id": ["a"], "outcome": "passed"}]}, "is not a report"),
        ({"results": 3}, "is not a report"),
        (b'{"format": 1, "findings": []}', "is not a report"),
        (b"[]", "is not a report"),
        (b"\x89PNG\xff", "is not a report"),
        (b"", "is not a report"),
        (None, "cannot read"),
    ],
)
def test_another_kind_of_file_is_refused_by_name(command, content, words, capsys):
    good = json.loads(Path(report("good", {"x": "passed"})).read_text())
    if content is not None:
        Path("bad.json").write_bytes(
            content if isinstance(content, bytes) else json.dumps(good | content).encode()
        )
    assert main([*command, "bad.json"]) == 2
    error = capsys.readouterr().err
    assert "bad.json" in error
    assert words in error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_released_report_works_in_every_command(encoding):
    Path("old.json").write_text(RELEASED.read_text(encoding="utf-8"), encoding=encoding)
    assert to_json(stored.read(Path("old.json"))) == RELEASED.read_text(encoding="utf-8")
    assert main(["compare", "old.json", str(RELEASED)]) == 0
    assert main(["merge", "old.json", "--json", "merged.json", "--html", "r.html", "--junit", "r.xml"]) == 1
    assert main(["run", "acme.py:Acme", "--resume", "old.json", "--json", "resumed.json"]) == 1
    assert results_in(Path("merged.json")) == results_in(Path("resumed.json")) == results_in(RELEASED)


def test_resume_runs_only_what_was_not_run():
    results = [
        Result("trouble/segfault", outcome="passed"),
        Result("trouble/passes"),
        Result("trouble/skips"),
    ]
    Path("r.json").write_text(
        to_json(Run(ABOUT | {"target": f"{VENDORS}:Plain"}, results, stopped="interrupted"))
    )
    assert run(f"{VENDORS}:Plain", "--resume", "r.json", "--json", "r.json").returncode == 0
    assert outcomes(results_in(Path("r.json"))) == {
        "segfault": "passed",
        "passes": "passed",
        "skips": "skipped",
    }


@pytest.mark.parametrize(
    "options",
    [
        "--json vendor.py",
        "--html vendor.py",
        "--junit link",
        "--html old.json",
        "--json new --junit ./new",
        "--gaps empty.toml --json empty.toml",
        "--write-gaps new --json new",
    ],
)
def test_a_mistyped_path_is_refused_and_costs_no_file(options, capsys):
    Path("vendor.py").write_text("import acme\n")
    Path("link").symlink_to("vendor.py")
    Path("empty.toml").touch()
    shutil.copy(RELEASED, "old.json")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["run", "cpu", *options.split()]) == 2
    assert capsys.readouterr().err.startswith("harness: cannot write ")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_report_replaces_one_of_its_kind_through_a_link():
    Path("link").symlink_to("r.json")
    command = [
        "merge",
        report("in", {"x": "passed"}),
        "--json",
        "link",
        "--junit",
        "r.xml",
        "--html",
        "r.html",
    ]
    assert main(command) == main(command) == 0
    assert Path("link").is_symlink()


def test_a_failed_write_spares_the_old_file_the_other_reports_and_the_results(monkeypatch):
    def fsync(descriptor):
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        raise OSError(28, "No space left on device")

    Path("gaps.toml").write_text(before := '[gaps]\n"a/y" = "ACME-1"\n')
    monkeypatch.setattr(os, "fsync", fsync)
    outputs = [files.Output("--write-gaps", Path("gaps.toml")), files.Output("--junit", Path("r.xml"))]
    problem, rescue = files.write_all(outputs, Run(ABOUT, [Result("a/x", outcome="failed", cause="new")]))
    (kept,) = Path().glob("harness-*.json")
    assert (problem, Path("gaps.toml").read_text()) == (
        "cannot write gaps.toml: No space left on device",
        before,
    )
    assert kept.name in rescue
    assert outcomes(results_in(kept)) == {"x": "failed"}
    assert sorted(os.listdir()) == ["gaps.toml", kept.name, "r.xml"]


GAPS_RUN = Run(
    ABOUT,
    [
        Result("z/1", gap="z/*", gap_reason="ACME-1", outcome="known_gap"),
        Result("b/1", gap="b/*", gap_reason="ACME-2", outcome="known_gap"),
        Result("b/2", gap="b/*", gap_reason="ACME-2", outcome="failed", message="a known gap passes"),
        Result("c/1", outcome="failed", cause="new \x1b"),
    ],
    gaps={"z/*": "ACME-1", "b/*": "ACME-2", "z/1": "shadowed", "z/*@sliced": "ACME-3"},
)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_rewritten_gaps_keep_comments_and_order(newline):
    text = """\
# Reviewed weekly.
format = 1

[gaps]
# Ours
'z/*'   = 'ACME-1'  # until spring
"b/*" = "ACME-2" # ask the kernel team
"gone/*" = "matches nothing"

# Theirs
"z/1" = "shadowed"
"z/*@sliced" = "ACME-3"
"""
    Path("gaps.toml").write_text(text, encoding="utf-8-sig", newline=newline)
    written = to_gaps(GAPS_RUN, Path("gaps.toml"))
    assert written.count(newline) == written.count("\n")
    assert_expected_inline(
        written.replace(newline, "\n"),
        """\
# Reviewed weekly.
format = 1

[gaps]
# Ours
'z/*'   = 'ACME-1'  # until spring

# Theirs
"z/1" = "shadowed"
"z/*@sliced" = "ACME-3"
"b/1" = "ACME-2" # ask the kernel team
"c/1" = "new \\u001b"
""",
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only this",
        "format = 1",
        "[gaps]",
        'gaps = {"b/*" = "ACME-2"}',
        'gaps."b/*" = "ACME-2"\nformat = 1',
    ],
)
def test_any_spelling_of_a_gaps_file_is_updated(text):
    (path := Path("gaps.toml")).write_text(text)
    path.write_text(to_gaps(GAPS_RUN, path))
    assert {gap.pattern for gap in gaps.read(path)} == {"z/*", "z/1", "z/*@sliced", "b/1", "c/1"}
