"""Running `python -m harness` as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

VENDORS = Path(__file__).with_name("vendors.py")


def start(*arguments, env=None, **options):
    environment = {key: value for key, value in os.environ.items() if key != "FAKEACCEL"} | (env or {})
    command = [sys.executable, "-m", "harness", "run", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes | options)


def run(*arguments, **options):
    with start(*arguments, "-n", "1", **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=900)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def results_in(path):
    document = json.loads(path.read_text(encoding="utf-8"))
    assert document["format"] == 1
    return {result["id"]: result for result in document["results"]}


def outcomes(results):
    return {test_id.partition("/")[2]: result["outcome"] for test_id, result in results.items()}
