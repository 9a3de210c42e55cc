import io
import json
import re
import time
from xml.etree import ElementTree

from expecttest import assert_expected_inline

from harness._report.gap_file import to_gaps
from harness._report.junit import to_junit
from harness._report.page import to_html
from harness._report.progress import ProgressBar
from harness._report.results import Result, Run, to_json
from harness._report.terminal import to_text

HOSTILE = "</script><!-- <b>&amp; {{run}} \x1b[2J \x00"
ABOUT = {"target": "acme", "device": "acme", "level": "quick", "torch": "2.13.0"}


def failure(op, size=1, **fields):
    defaults = {
        "outcome": "failed",
        "message": "wrong values: at [0]",
        "cause": f"kernel {op}",
        "repeat": f"again {op}",
    }
    return Result(f"ops/{op}", op, "float32", input=f"{op}(t0)", size=size, **defaults | fields)


def test_the_summary():
    results = [
        failure("mm", outcome="crashed", message="Aborted", details="the stack"),
        failure("add", 9, cause="copy"),
        failure("mul", 2, cause="copy"),
        Result("views/set", outcome="passed"),
        Result("views/resize", outcome="known_gap", reason="on our list"),
        Result("streams/query", outcome="skipped", reason="no streams"),
    ]
    assert_expected_inline(
        to_text(Run(ABOUT, results, 3.0)),
        """\
Failures, by likely cause

1. copy (2 tests)
   ops/mul: wrong values: at [0]
   smallest failing input: mul(t0)
   repeat: again mul
   also: ops/add

2. kernel mm (1 test)
   ops/mm: Aborted
   last input: mm(t0)
   the stack
   repeat: again mm

Known gaps
      1  on our list

Skipped
      1  no streams

suite    passed  failed  crashed  timed_out  known_gap  skipped  not_run
ops           .       2        1          .          .        .        .
views         1       .        .          .          1        .        .
streams       .       .        .          .          .        1        .
total         1       2        1          .          1        1        .

FAILED: 1 passed, 2 failed, 1 crashed, 1 known gap, 1 skipped in 3 s (acme, quick level, torch 2.13.0)""",
    )


def test_many_kernels_that_fail_on_one_form_are_one_cause():
    run = Run(ABOUT, [*(failure(f"op{n}", form="sliced") for n in range(8)), failure("other", form="offset")])
    run.merge_causes()
    assert {cause: len(group) for cause, group in run.by_cause().items()} == {
        "code that many kernels share: wrong values on the form 'sliced'": 8,
        "kernel other": 1,
    }


def test_a_long_list_of_causes_is_cut_short_and_says_so():
    assert "... and 5 more causes." in to_text(Run(ABOUT, [failure(f"op{n}") for n in range(35)]))


def test_vendor_text_stays_text_in_every_report():
    run = Run(ABOUT, [failure("add", message=HOSTILE, details=HOSTILE, cause=HOSTILE)])
    (embedded,) = re.findall(r'<script type="application/json" id="run">(.*?)</script>', to_html(run))
    assert "<" not in embedded
    assert json.loads(embedded) == json.loads(to_json(run))
    assert json.loads(embedded)["results"][0]["message"] == HOSTILE
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\x00", "\\x00")
    assert ElementTree.fromstring(to_junit(run)).find(".//failure").get("message") == shown
    assert shown in to_text(run)


def test_the_page_needs_no_other_file_and_parses_no_markup():
    assert not re.search(r"https?:|\bsrc=|<link|innerHTML", to_html(Run(ABOUT, [])))


def test_junit_counts_what_did_not_run_as_an_error():
    outcomes = ["passed", "failed", "crashed", "timed_out", "not_run", "known_gap", "skipped"]
    root = ElementTree.fromstring(
        to_junit(Run(ABOUT, [Result(f"a/{each}", outcome=each) for each in outcomes]))
    )
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["7", "1", "3", "2"]


def test_rewritten_gaps_keep_what_this_run_did_not_disprove():
    results = [
        Result("a/1", gap="a/*", gap_reason="whole", outcome="known_gap"),
        Result("b/1", gap="b/*", gap_reason="part", outcome="known_gap"),
        Result(
            "b/2", gap="b/*", gap_reason="part", outcome="failed", message="a known gap passes: remove it"
        ),
        Result("c/1", gap="c/1", gap_reason="interrupted", outcome="not_run"),
        Result("d/1", outcome="crashed", cause="new"),
        Result("e/1", outcome="known_gap", reason="a fault of torch"),
    ]
    run = Run(ABOUT, results, gaps_elsewhere={"b/3": ["b/*", "part"], "f/1": ["f/*", "another level"]})
    assert_expected_inline(
        to_gaps(run),
        """\
format = 1

[gaps]
"a/*" = "whole"
"b/1" = "part"
"b/3" = "part"
"c/1" = "interrupted"
"d/1" = "new"
"f/*" = "another level"
""",
    )


def test_the_progress_bar_is_drawn_on_a_terminal_only():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    run, streams = (
        Run(ABOUT, [failure("add"), Result("views/set", outcome="passed")]),
        [Terminal(), io.StringIO()],
    )
    for bar in map(ProgressBar, streams):
        for result in (None, *run.results):
            time.sleep(0.11)  # it is redrawn ten times a second
            bar(run, result)
        bar.close()
    assert re.search(r"100%.* 2/2 .*1 failed, views", streams[0].getvalue())
    assert streams[1].getvalue() == ""
