"""Run the tests of the device, its checks and its ranks with the fake as CUDA: python -m tests.as_cuda [ARGS]

The tests are written for "hpu", as a user would write them. This runs a copy in which they say "cuda" and
"nccl" instead, so every new test covers both identities. `--quick` keeps to what ci/test has time
for, and other arguments go to pytest.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

FOLDERS = [
    f"tests/fakeaccel/{name}"
    for name in ("checks", "collectives", "cuda", "machine", "module", "ops", "ranks")
]
QUICK = [f"tests/fakeaccel/{name}" for name in ("cuda",)]
SETTINGS = "cuda=1,profile=generic"  # the tests choose a profile where they want one
WORDS = {
    r"(?<![a-z])hpu": "cuda",
    r"\bHPU": "CUDA",
    "hccl": "nccl",
    r"fakeaccel\.install\(\)": "fakeaccel.install(cuda=True)",
}
# By a part of their ids, the tests of what differs between the identities, and how.
DIFFERENCES = {}


def pytest_collection_modifyitems(items):
    for item in items:
        for part, reason in DIFFERENCES.items():
            if part in item.nodeid:
                item.add_marker(pytest.mark.xfail(reason=reason))


def translate(paths):
    for path in paths:
        text = path.read_text(encoding="utf-8")
        for pattern, word in WORDS.items():
            text = re.sub(pattern, word, text)
        path.write_text(text, encoding="utf-8")


def main(arguments):
    root = Path(__file__).parents[1]
    folders = [] if any(each.startswith("tests/") for each in arguments) else FOLDERS
    if "--quick" in arguments:
        folders, arguments = QUICK, [each for each in arguments if each != "--quick"]
    with tempfile.TemporaryDirectory() as copy:
        tests = shutil.copytree(root / "tests", Path(copy, "tests"), ignore=shutil.ignore_patterns("*.pyc"))
        translate([tests / "conftest.py", *(tests / "fakeaccel").rglob("*.py")])
        shutil.copy(root / "pyproject.toml", copy)
        command = [sys.executable, "-m", "pytest", "-p", "tests.as_cuda", *folders, *arguments]
        return subprocess.call(command, cwd=copy, env=os.environ | {"FAKEACCEL": SETTINGS})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
