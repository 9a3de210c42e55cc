"""The files in released/ were written by `python -m harness run` of version 0.1.0. Never rewrite them.

The report is of a device with a wrong `tanh`, with the paths in its tracebacks made relative. The gaps
are of the run in `ARGUMENTS`.
"""

import json
import shutil
from pathlib import Path

from harness._report.results import Result, Run, to_json
from harness._vendor import gaps
from tests.harness.command import VENDORS, run

RELEASED = Path(__file__).with_name("released")
ARGUMENTS = f"{VENDORS}:Plain", "-k", "trouble and (fail or passes)"


def test_the_same_results_give_the_released_json_report():
    text = (RELEASED / "report-1.json").read_text(encoding="utf-8")
    report = json.loads(text)
    about = {key: report[key] for key in ("target", "level", "device", "torch", "shard")}
    results = [
        Result(**{key: value for key, value in each.items() if key != "suite"}) for each in report["results"]
    ]
    assert to_json(Run(about, results, report["seconds"], report["stopped"])) == text


def test_the_released_gaps_file_is_read():
    assert {gap.pattern: gap.reason for gap in gaps.read(RELEASED / "gaps-1.toml")} == {
        "trouble/fails": "ValueError: </script><img src=x onerror=alert(N)> \x1b[NJ \x00 \\udc80 日本語",
        "trouble/known_failure": "trouble/known_failure: wrong values",
    }


def test_the_released_gaps_file_makes_its_run_pass_and_is_written_back_unchanged(tmp_path):
    path = Path(shutil.copy(RELEASED / "gaps-1.toml", tmp_path))
    done = run(*ARGUMENTS, "--write-gaps", path)
    assert "OK: 1 passed, 2 known gap" in done.stdout
    assert path.read_bytes() == (RELEASED / "gaps-1.toml").read_bytes()
