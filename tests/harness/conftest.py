import pytest

from harness._vendor.targets import load_target


@pytest.fixture
def fake():
    return load_target("hpu")
