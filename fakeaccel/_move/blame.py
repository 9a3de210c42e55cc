"""Which CPU tensors are no fault of the package, should they meet the device's.

They are those that test code asks for, those that the package makes where nothing tells it of the device,
and whatever is computed from either.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fakeaccel._identity import identity
from fakeaccel._move.callers import TestFiles, first_argument, leaves

_CONSTRUCTORS = {"__init__", "__post_init__"}


class Excused:
    def __init__(self, test_files: TestFiles) -> None:
        self._test_files = test_files
        # Each with the id of the object whose constructor made it, if one did.
        self._makers = WeakIdKeyDictionary()
        self._generators: set[int] = set()  # by address

    def __contains__(self, tensor: Tensor) -> bool:
        """An object has no excuse for its own tensors, in a method that is told of the device."""
        if (maker := self._makers.get(_owner(tensor), False)) in (None, False):
            return maker is None
        frames = self._test_files.package_frames(sys._getframe())
        return not (any(id(first_argument(each)) == maker for each in frames) and _knows_device(frames))

    def add(self, values: object, maker: int | None = None) -> None:
        for each in leaves(values):
            if isinstance(each, Tensor) and each.is_cpu:
                self._makers[_owner(each)] = maker

    def add_computed(self, values: object, operands: list[Tensor]) -> None:
        self.add(values, next(filter(None, (self._makers.get(_owner(each)) for each in operands)), None))

    def add_made(self, values: object, frame: FrameType, *, names_cpu: bool) -> None:
        """Excuse what the package has made at `frame`, if it could not have known better."""
        frames = self._test_files.package_frames(frame)
        if not frames:
            return
        if names_cpu:
            if "cpu" not in frames[0].f_code.co_consts:  # then it passes on what it was given
                self.add(values)
        elif not (_knows_device(frames) or any(each.f_code.co_name == "<module>" for each in frames)):
            makers = (id(first_argument(each)) for each in frames if each.f_code.co_name in _CONSTRUCTORS)
            self.add(values, next(makers, None))

    def note_generator(self, generator: Any, frame: FrameType) -> None:
        if self._test_files.is_nearest(frame):
            self._generators.add(generator._cdata)
        else:
            self._generators.discard(generator._cdata)

    def has_generator(self, value: Any) -> bool:
        return type(value) is torch.Generator and value._cdata in self._generators  # type: ignore[attr-defined]


def _knows_device(frames: list[FrameType]) -> bool:
    return any(_tells_device(value) for each in frames for value in leaves(_arguments(each)))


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
