"""Importing the stand-in's modules, which are made from a table."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from fakeaccel._libraries.gaudi.contents import IMPORTED, MEMBERS, MIRRORS

PACKAGE = "habana_frameworks"
SITE = os.path.join(os.path.dirname(__file__), "site")  # the directory that holds the package


def is_stand_in(origin: str | None) -> bool:
    """Whether a file of this path is the top level of a stand-in, be it another environment's."""
    return (origin or "").endswith(os.path.join("gaudi", "site", PACKAGE, "__init__.py"))


def _inner(name: str) -> str:
    return name.removeprefix(PACKAGE + ".")


def _is_provided(name: str) -> bool:
    return _inner(name) in MEMBERS or _inner(name) in MIRRORS


def _lacking(name: str) -> str:
    return (
        f"{name} is not part of fakeaccel's stand-in for {PACKAGE}, which holds only what libraries need "
        "to find and use the device. Guard this use, or mock the name in your test"
    )


def attribute_hook(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of one of the stand-in's modules."""

    def __getattr__(attribute: str) -> Any:
        name = f"{module}.{attribute}"
        if _is_provided(name):
            return importlib.import_module(name)
        if source := IMPORTED.get(_inner(name)):
            return importlib.import_module(f"{PACKAGE}.{source}")
        if _inner(name) == "torch.hpu.random.default_generators":
            return sys.modules["torch.hpu"].default_generators
        if _inner(module) in MIRRORS and hasattr(sys.modules[_inner(module)], attribute):
            return getattr(sys.modules[_inner(module)], attribute)
        raise AttributeError(_lacking(name))

    return __getattr__


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not fullname.startswith(PACKAGE + "."):
            return None
        if not is_stand_in(getattr(sys.modules.get(PACKAGE), "__file__", None)):
            return None
        if _is_provided(fullname):
            # As a package, so that `from module import name` comes here for a name that it lacks.
            return importlib.machinery.ModuleSpec(fullname, self, is_package=True)
        raise ModuleNotFoundError(_lacking(fullname))

    def exec_module(self, module: ModuleType) -> None:
        members = {each.__name__: each for each in MEMBERS.get(_inner(module.__name__), ())}
        vars(module).update(members, __getattr__=attribute_hook(module.__name__))
