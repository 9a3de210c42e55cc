"""The hooks that `--fakeaccel-move` adds."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from fakeaccel._identity import identity
from fakeaccel._move.callers import TestFiles
from fakeaccel._move.patches import moving


class Move:
    """It starts before any conftest.py is imported, since those make tensors too."""

    def __init__(self, config: pytest.Config) -> None:
        self._test_files = TestFiles(config.rootpath)
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(moving(self._test_files))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        self._test_files[str(module_path)] = True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        value = yield
        if fixturedef.argname == "device" and isinstance(value, str) and value == "cpu":
            fixturedef.cached_result = (identity.name, *fixturedef.cached_result[1:])
            return identity.name
        return value
