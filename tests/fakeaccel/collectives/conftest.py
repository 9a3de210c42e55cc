import sys
import threading

import pytest
import torch.distributed as dist


@pytest.fixture(autouse=True)
def nothing_is_left_behind(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    yield
    assert not dist.is_initialized()
    assert [thread.name for thread in threading.enumerate() if "rank" in thread.name] == []


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("collectives", "ranks", "isolation"):
            item.add_marker(pytest.mark.filterwarnings(r"ignore:barrier\(\). using the device"))
            item.add_marker(pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning"))
