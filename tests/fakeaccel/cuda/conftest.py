"""These tests need the fake to be CUDA, so `python -m tests.as_cuda` runs them."""

import pytest

import fakeaccel
from fakeaccel._machine.state import machine

collect_ignore_glob = [] if machine.settings.cuda else ["test_*.py"]


@pytest.fixture(autouse=True)
def h100():
    with fakeaccel.configure(profile="h100"):
        yield
