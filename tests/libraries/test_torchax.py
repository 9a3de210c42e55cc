"""The harness on torchax, with the class of the vendor's guide."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.examples import ROOT, blocks_of

GUIDE = ROOT / "docs" / "vendor-guide.md"
TARGET = "torchax_harness.py:Torchax"


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("torchax")
    (block,) = (each for each in blocks_of(GUIDE) if each.file == "torchax_harness.py")
    (path / block.file).write_text(block.code)
    return path


@pytest.fixture(scope="module")
def forward(folder):
    done = python(
        folder, "-m", "harness", "run", TARGET, "--level=basic", "--timeout=300", "--json=basic.json"
    )
    assert done.returncode == 1, done.stdout + done.stderr
    results = json.loads((folder / "basic.json").read_text())["results"]
    return [each for each in results if each["id"].startswith("ops/forward/")]


def test_most_ops_pass_at_the_basic_level(forward):
    assert sum(each["outcome"] == "passed" for each in forward) >= 0.7 * len(forward) > 400


@pytest.mark.parametrize(
    "symptom", ["wrong values", "wrong dtype", "wrong result", "OperatorNotFound", "TypeError"]
)
def test_a_failure_shows_without_the_harness(folder, forward, symptom):
    test_id = next(each["id"] for each in forward if each.get("message", "").startswith(symptom))
    made = python(folder, "-m", "harness", "repro", TARGET, test_id, "--level=basic", "--timeout=300")
    assert made.returncode == 0, made.stderr
    done = python(folder, "-c", f"import sys; sys.modules['harness'] = None; exec({made.stdout!r})")
    assert f"{'AssertionError' if symptom.startswith('wrong') else symptom}: " in done.stderr


def test_coverage_tells_what_it_has_from_what_it_lacks(folder):
    lines = python(folder, "-m", "harness", "coverage", TARGET, "--timeout=300").stdout.splitlines()
    found = {words[1]: words[0] for words in map(str.split, lines) if len(words) > 1}
    assert (found["mm"], found["linear"], found["geqrf"]) == ("native", "composite", "missing")


def test_the_manual(folder):
    def run_examples(library):
        """Only its own blocks: the page's others use the fake, which needs a newer torch."""
        shell = [
            each for each in blocks_of(GUIDE) if each.marks.get("needs") == library and not each.is_python
        ]
        for command in re.findall(r"^\$ python (.*)", "".join(each.code for each in shell), re.MULTILINE):
            subprocess.run(f"{shlex.quote(sys.executable)} {command}", shell=True, cwd=folder, check=True)

    run_examples("torchax")
    assert "torch.int32 != torch.int64" in python(folder, "topk.py").stderr
