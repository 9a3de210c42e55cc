"""The fake beside a torch that only the harness supports."""

import os
import re
import subprocess
import sys

import pytest

SENTENCE = r"fakeaccel needs torch 2\.\d+ or newer, and this is torch 2\.\d+\S*"


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize("call", ["install()", "spawn(print)", "configure(races=False)"])
def test_a_call_says_which_torch_it_needs(call):
    last = python("-c", f"import fakeaccel; fakeaccel.{call}").stderr.splitlines()[-1]
    assert re.fullmatch(rf"\S*UnsupportedError: {SENTENCE}", last)


@pytest.mark.parametrize(
    "command", ["fakeaccel run -m this", "fakeaccel doctor", "harness run hpu -n 1", "pytest --fakeaccel"]
)
def test_a_command_says_so_in_one_sentence(command, tmp_path):
    done = python("-m", *command.split(), cwd=tmp_path)
    assert done.returncode
    assert re.fullmatch(rf"[\w:.() ]*{SENTENCE}", done.stderr.strip())


def test_the_entry_point_and_the_plugin_are_inert(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import torch\ndef test_it():\n    assert torch._C._get_privateuse1_backend_name() == 'privateuseone'\n"
    )
    done = python("-m", "pytest", cwd=tmp_path, env=os.environ | {"FAKEACCEL": "1"})
    assert (done.returncode, done.stderr) == (0, "")
