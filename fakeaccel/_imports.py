"""Acting on a module as soon as it has been imported."""

from __future__ import annotations

import collections
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


class ImportHook(importlib.abc.MetaPathFinder):
    """It calls back after the top level of chosen modules has run."""

    def __init__(self) -> None:
        self._callbacks: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)

    def after_import(self, name: str, callback: Callable[[], None]) -> None:
        """Call back once, which is now if the module is there already."""
        if sys.modules.get(name) is not None:
            callback()
        else:
            self._callbacks[name].append(callback)

    def start(self) -> None:
        """Begin to watch imports, and call back for the modules that have come meanwhile."""
        sys.meta_path.insert(0, self)
        for name in self._callbacks.keys() & sys.modules.keys():
            for callback in self._callbacks.pop(name):
                callback()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self._callbacks.get(fullname):
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(fullname, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._callbacks[fullname])
                return spec
        return None


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, callbacks: list[Callable[[], None]]) -> None:
        self._loader = loader
        self._callbacks = callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        while self._callbacks:
            self._callbacks.pop(0)()
