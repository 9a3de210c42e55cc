"""What the plugin changes in the objects that pytest hands to its hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fakeaccel._registry import Changes, Scope, patch

if TYPE_CHECKING:
    import pytest

_WHEN = "under `pytest --fakeaccel`"


@patch("pytest", "A test with the `ranks` marker runs once on each rank.", scope=Scope.JOB, when=_WHEN)
def pytest_body(module: Any, change: Changes, item: pytest.Function, body: Callable[..., None]) -> None:
    change.on_undo(setattr, item, "obj", item.obj)
    item.obj = body
    change.claim(item, "obj")


@patch("pytest", "pytest parametrizes only a fixture that the test asks for.", when=_WHEN)
def pytest_world_size(module: Any, change: Changes, metafunc: pytest.Metafunc) -> None:
    if "world_size" not in metafunc.fixturenames:
        metafunc.fixturenames.append("world_size")
    change.claim(metafunc, "fixturenames")


@patch("pytest", "pytest lets go of fixtures' values only after the leak check.", when=_WHEN)
def pytest_fixture_values(module: Any, change: Changes, item: pytest.Function) -> None:
    item.funcargs.clear()
    change.claim(item, "funcargs")


@patch("pytest", "pytest has read the traceback before our frames are taken out of it.", when=_WHEN)
def pytest_traceback(module: Any, change: Changes, call: pytest.CallInfo[None], error: BaseException) -> None:
    change.replace(call, "excinfo", module.ExceptionInfo.from_exception(error))


@patch(
    "sys", "pytest keeps the last failure, and so its tensors, until the next test's body runs.", when=_WHEN
)
def pytest_last_failure(module: Any, change: Changes) -> None:
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(module).pop(name, None)
        change.claim(module, name)
