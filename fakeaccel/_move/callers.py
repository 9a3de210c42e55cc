"""Whose code is running: the tests', or that of the package under test."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from fakeaccel._bridge.sites import is_user_file, user_frames
from fakeaccel._findings.project import installed_path, is_installed

_TEST_FOLDERS = {"test", "tests", "testing"}
_TORCH, _OURS = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
# What these make is what their caller asked for. The rest of torch has its own reasons for using the CPU.
_RELAYS = (
    *(
        os.path.join(_TORCH, name)
        for name in ("_tensor.py", "overrides.py", "functional.py", "distributions")
    ),
    *(os.path.join(_TORCH, *name) for name in (["signal"], ["utils", "_device.py"])),
    *(os.path.join(_OURS, "_patches", name) for name in ("current_device.py", "host_reads.py", "pinning.py")),
)
# They know nothing of devices, so a tensor that reaches one is their caller's business.
_ARRAY_LIBRARIES = {"numpy", "scipy", "sklearn", "skimage", "pandas", "matplotlib", "PIL", "_pytest"}


class TestFiles(dict[str, bool]):
    """Whether a file is test code: a collected module, a conftest.py, or anything in a folder of tests."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def __missing__(self, name: str) -> bool:
        self[name] = is_user_file[name] and self._is_test(name)
        return self[name]

    def _is_test(self, name: str) -> bool:
        path = Path(name)
        if name.startswith("<doctest ") or path.name == "conftest.py":
            return True
        if is_installed(name):
            path = Path(installed_path(name))
        elif path.is_relative_to(self._root):
            path = path.relative_to(self._root.parent)
        else:
            path = Path(*path.parts[-2:])
        return path.parts[:1] != ("numpy",) and not _TEST_FOLDERS.isdisjoint(path.parts[:-1])

    def asked(self, frame: FrameType | None) -> bool:
        """Whether a call made at `frame` is the test code's own."""
        while frame and frame.f_code.co_filename.startswith(_RELAYS):
            frame = frame.f_back
        return frame is not None and self[frame.f_code.co_filename]

    def is_nearest(self, frame: FrameType | None) -> bool:
        """Whether test code has reached `frame` without passing through the package under test."""
        nearest = next(_answerable_frames(frame), None)
        return nearest is not None and self[nearest.f_code.co_filename]

    def builds_module(self, frame: FrameType | None) -> bool:
        """Whether `frame` is inside a module's constructor that test code has called, and not moving it."""
        frames = self.package_frames(frame)
        if any(each.f_code.co_name in ("to", "_apply") for each in frames):
            return False
        is_constructor = bool(frames) and frames[-1].f_code.co_name == "__init__"
        return is_constructor and isinstance(first_argument(frames[-1]), torch.nn.Module)

    def package_frames(self, frame: FrameType | None) -> list[FrameType]:
        """The frames of the package between `frame` and the test code that called it, innermost first."""
        found: list[FrameType] = []
        for each in _answerable_frames(frame):
            if self[each.f_code.co_filename]:
                return found
            found.append(each)
        return []


def _answerable_frames(frame: FrameType | None) -> Iterator[FrameType]:
    return (each for each in user_frames(frame) if _package_of(each) not in _ARRAY_LIBRARIES)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_ours(frame: FrameType) -> bool:
    """Whether it is one of the device's kernels, which computes with CPU tensors."""
    name = frame.f_code.co_filename
    return name.startswith(_OURS + os.sep) and not name.startswith(_RELAYS)


def first_argument(frame: FrameType) -> object:
    """`self`, for a method or a decorator's wrapper of one."""
    info = inspect.getargvalues(frame)
    if info.args:
        return info.locals.get(info.args[0])
    rest = info.locals.get(info.varargs or "")
    return rest[0] if isinstance(rest, tuple) and rest else None


def leaves(value: Any) -> Iterator[Any]:
    """What plain containers hold. pytree would run the code of every class that has registered with it."""
    if isinstance(value, list | tuple | dict):
        for each in dict.values(value) if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value
