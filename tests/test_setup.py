"""ci/setup and ci/pip-install, with a shell script in the place of Python, so that nothing is downloaded."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """#!/bin/sh
case "$*" in
  "-m venv .venv") mkdir .venv/bin && cp "$0" .venv/bin/python && echo venv >> log ;;
  *find_spec*) test -f .venv/torch ;;
  *--index-url*+cpu) test -z "$OFFLINE" && touch .venv/torch && echo "torch from its index" >> log ;;
  *torch==2.13.0+cpu) test -n "$MIRROR" && touch .venv/torch && echo "torch from the mirror" >> log ;;
  *--editable*) test -z "$INTERRUPTED" && echo project >> log ;;
esac
"""


@pytest.fixture
def setup(tmp_path, write):
    """Run ci/setup with these variables, and return its exit status and the steps that it took."""
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    write("", "pyproject.toml")
    for name, text in (("python3", PYTHON), ("uname", "#!/bin/sh\necho Linux\n")):
        (tmp_path / write(text, f"bin/{name}")).chmod(0o755)

    def run(**variables):
        write("", "log")
        environment = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}", **variables}
        status = subprocess.run([tmp_path / "ci" / "setup"], env=environment, cwd="/").returncode
        return status, (tmp_path / "log").read_text().splitlines()

    return run


def test_it_works_once_and_again_only_when_the_requirements_change(setup, write):
    assert setup() == (0, ["venv", "torch from its index", "project"])
    assert setup() == (0, [])
    write("# changed", "pyproject.toml")
    assert setup() == (0, ["project"])


def test_pips_own_sources_come_first(setup):
    assert setup(MIRROR="1", OFFLINE="1") == (0, ["venv", "torch from the mirror", "project"])


def test_it_stops_rather_than_take_another_build(setup, capfd):
    assert setup(OFFLINE="1") == (1, ["venv"])
    assert "Cannot get the CPU build of torch" in capfd.readouterr().err


def test_an_interrupted_run_is_started_afresh(setup):
    assert setup(INTERRUPTED="1")[0] == 1
    assert setup() == (0, ["venv", "torch from its index", "project"])


def test_an_environment_of_the_users_own_is_kept(setup, write, tmp_path):
    (tmp_path / write(PYTHON, ".venv/bin/python")).chmod(0o755)
    write("", ".venv/torch")
    assert setup(INTERRUPTED="1") == (1, [])
    assert setup() == (0, ["project"])
