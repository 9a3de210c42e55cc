import signal
import textwrap

import pytest

import fakeaccel

# A background job starts with Ctrl-C ignored, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
fakeaccel.install()

from fakeaccel._machine.state import machine  # noqa: E402


@pytest.fixture
def device():
    return "hpu"


@pytest.fixture
def write(tmp_path):
    """Write a file under `tmp_path`, and return its name."""

    def write(source, name="script.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"))
        return name

    return write


@pytest.fixture(autouse=True)
def fresh_machine():
    machine.reset()
    yield
    machine.reset()
