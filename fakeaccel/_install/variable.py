"""Setting the environment variable that carries the settings. It needs no torch."""

from __future__ import annotations

from typing import Any

from fakeaccel._registry import Changes, patch
from fakeaccel._settings import VARIABLE, Settings


@patch("os", "Child processes install the same device when they import torch.", when="at install")
def settings_variable(module: Any, change: Changes, settings: Settings) -> None:
    module.environ[VARIABLE] = settings.encode()
    change.note(f"os.environ[{VARIABLE!r}]")
