"""The registry of every change that fakeaccel makes to torch outside the dispatcher."""

from __future__ import annotations

import dataclasses
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from fakeaccel._errors import UnsupportedError

Apply = Callable[[Any], None]


@dataclasses.dataclass
class Patch:
    """Something that a C++ backend would supply, and that a Python one has to patch in."""

    name: str
    target: str  # the module whose import applies it
    reason: str
    versions: str  # of torch, known to need it
    apply: Apply
    applied: bool = False


PATCHES: list[Patch] = []


def patch(target: str, reason: str, versions: str = "2.13 to 2.16") -> Callable[[Apply], Apply]:
    """Register a function that is given the module `target`, once both it and the device are there."""

    def register(apply: Apply) -> Apply:
        PATCHES.append(Patch(apply.__name__, target, reason, versions, apply))
        return apply

    return register


def patch_late(target: str, reason: str, apply: Apply) -> None:
    """Register a patch once the device is installed, for a feature that the user opts into."""
    patch(target, reason)(apply)
    if target in sys.modules:
        _apply(sys.modules[target])


def activate() -> None:
    """Apply the patches whose targets are imported, and the others when theirs are."""
    sys.meta_path.insert(0, _Finder())
    targets = {each.target for each in PATCHES}
    for target in [name for name in list(sys.modules) if name in targets]:  # in the order of their import
        _apply(sys.modules[target])


def _pending(target: str) -> list[Patch]:
    return [each for each in PATCHES if each.target == target and not each.applied]


def _apply(module: ModuleType) -> None:
    for each in _pending(module.__name__):
        each.applied = True
        try:
            each.apply(module)
        except (AttributeError, ImportError) as error:
            raise UnsupportedError(
                f"this torch lacks something that fakeaccel's patch {each.name!r} relies on: {error}. "
                f"The patch is known to work on torch {each.versions}"
            ) from error


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not _pending(fullname):
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(fullname, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _apply(module)
