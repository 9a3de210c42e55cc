"""Which CPU tensors are no fault of the package, should they meet the device's.

They are those that test code asks for, those that the package makes where nothing tells it of the device,
and whatever is computed from either.
"""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fakeaccel._identity import identity
from fakeaccel._move.callers import TestFiles, leaves

# What these make outlives the call, so `.to()` on its owner should have moved it.
_KEEPERS = {"<module>", "__init__", "__post_init__"}


class Excused:
    def __init__(self, test_files: TestFiles) -> None:
        self._test_files = test_files
        self._owners = WeakIdKeyDictionary()
        self._generators: set[int] = set()  # by address

    def __contains__(self, tensor: Tensor) -> bool:
        return _owner(tensor) in self._owners

    def add(self, values: object) -> None:
        for each in leaves(values):
            if isinstance(each, Tensor) and each.is_cpu:
                self._owners[_owner(each)] = None

    def note_generator(self, generator: Any, frame: FrameType) -> None:
        if self._test_files.is_nearest(frame):
            self._generators.add(generator._cdata)
        else:
            self._generators.discard(generator._cdata)

    def has_generator(self, value: Any) -> bool:
        return type(value) is torch.Generator and value._cdata in self._generators  # type: ignore[attr-defined]

    def covers_factory(self, frame: FrameType, *, names_cpu: bool) -> bool:
        """Whether the package could not have known better than to make a CPU tensor at `frame`."""
        frames = self._test_files.package_frames(frame)
        if not frames:
            return False
        if names_cpu:  # then it passes on what it was given, unless the word is its own
            return "cpu" not in frames[0].f_code.co_consts
        if any(each.f_code.co_name in _KEEPERS for each in frames):
            return False
        return not any(_tells_device(value) for each in frames for value in leaves(_arguments(each)))


def _owner(tensor: Tensor) -> object:
    """Views and parameters share a storage."""
    has_storage = type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return tensor.untyped_storage() if has_storage and tensor.layout is torch.strided else tensor


def _arguments(frame: FrameType) -> list[object]:
    info = inspect.getargvalues(frame)
    return [info.locals.get(name) for name in (*info.args, info.varargs, info.keywords) if name]


def _tells_device(value: object, *, look_inside: bool = True) -> bool:
    if isinstance(value, Tensor):
        return identity.is_ours(value.device)
    if isinstance(value, torch.device):
        return identity.is_ours(value)
    if isinstance(value, str):
        return value.partition(":")[0] == identity.name
    if isinstance(value, torch.nn.Module):
        return True
    if not look_inside or isinstance(value, type) or inspect.ismodule(value):
        return False
    held = leaves(getattr(value, "__dict__", ()))
    return any(_tells_device(each, look_inside=False) for each in held)
