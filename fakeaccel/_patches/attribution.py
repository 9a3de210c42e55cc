"""Our Python stands where a real backend has C++, which neither a debugger nor a warning ever shows."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from fakeaccel._bridge.guesses import is_in_kernel
from fakeaccel._registry import Changes, patch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


@patch(
    "bdb", "Quitting a debugger inside a finalizer of ours would be ignored, and a step would get lost there."
)
def debugger_steps(module: Any, change: Changes) -> None:
    original = module.Bdb.stop_here

    def stop_here(self: Any, frame: FrameType) -> bool:
        """A breakpoint in our code still stops."""
        return bool(original(self, frame)) and not (_is_ours(frame) or is_in_kernel(frame))

    change.replace(module.Bdb, "stop_here", stop_here)


@patch("warnings", "A warning of torch's C++ names the nearest Python line, which would be one of ours.")
def warning_lines(module: Any, change: Changes) -> None:
    original = module._showwarnmsg

    def _showwarnmsg(warning: Any) -> None:
        frame: FrameType | None = sys._getframe(1) if warning.filename.startswith(_PACKAGE) else None
        while frame and frame.f_code.co_filename != warning.filename:
            frame = frame.f_back
        if frame:  # "once for each line" must count the caller's lines
            frame.f_globals.pop("__warningregistry__", None)
        while frame and _is_ours(frame):
            frame = frame.f_back
        if frame is None:
            return original(warning)  # type: ignore[no-any-return]
        seen = frame.f_globals.setdefault("__warningregistry__", {})
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
        return module.warn_explicit(warning.message, warning.category, *place, seen)  # type: ignore[no-any-return]

    change.replace(module, "_showwarnmsg", _showwarnmsg)
