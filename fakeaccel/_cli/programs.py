"""Starting a script or a module as the interpreter itself does.

`runpy.run_path` would not do: it takes `__main__` away again when the last line has run, while the
program's threads and exit handlers may still need it to pickle.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import runpy
import sys
import types
from typing import Any

from fakeaccel._cli.errors import CommandError
from fakeaccel._registry import Changes, patch


class Program:
    """A script, a directory or zip file with a `__main__.py`, or a module's name."""

    def __init__(self, target: str, args: list[str], is_module: bool) -> None:
        self.target, self.args, self.is_module = target, args, is_module
        self.path = os.path.join(os.getcwd(), target)
        self.is_archive = not is_module and pkgutil.get_importer(self.path) is not None
        if not is_module:
            self._check_script()

    def check_module(self) -> None:
        """Refuse a module that is not there. Looking imports its packages, so the device must come first."""
        name = self.target
        if name.endswith(".py") and os.path.exists(name):
            raise CommandError(f"-m takes a module's name, and {name!r} is a file: leave out -m")
        spec = _find(name)
        if spec is None:
            raise CommandError(f"there is no module named {name!r}")
        if spec.submodule_search_locations is not None and _find(f"{name}.__main__") is None:
            raise CommandError(f"the package {name!r} has no __main__ module to run")

    def become_main(self, args: list[str]) -> None:
        """Give it `sys.argv`, and an empty `__main__`. The caller is a patch."""
        sys.argv = ["-m" if self.is_module else self.target, *args]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        if "__mp_main__" in sys.modules:  # the name under which multiprocessing's children know it
            sys.modules["__mp_main__"] = main

    def run(self) -> None:
        if self.is_module or self.is_archive:
            name = self.target if self.is_module else "__main__"
            runpy._run_module_as_main(name, alter_argv=self.is_module)  # type: ignore[attr-defined]
            return
        with io.open_code(self.path) as file:
            source = file.read()
        compiled = pkgutil.read_code(io.BytesIO(source))
        loader = (
            importlib.machinery.SourcelessFileLoader if compiled else importlib.machinery.SourceFileLoader
        )
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=self.path, __cached__=None, __loader__=loader("__main__", self.path))
        exec(compiled or compile(source, self.path, "exec", dont_inherit=True), namespace)

    def _check_script(self) -> None:
        if not self.target or not os.path.exists(self.path):
            raise CommandError(f"cannot open the script {self.target!r}: there is no such file")
        if not os.access(self.path, os.R_OK):
            raise CommandError(f"cannot open the script {self.target!r}: permission denied")
        if self.is_archive and not importlib.machinery.PathFinder.find_spec("__main__", [self.path]):
            raise CommandError(f"{self.target!r} is not a script, and holds no __main__.py")


@patch("sys", "The program must find what `python` would have given it.", when="in `fakeaccel run`")
def program_surroundings(module: Any, change: Changes, program: Program) -> None:
    program.become_main(program.args)
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.getcwd() if program.is_module else os.path.dirname(os.path.realpath(program.path))
        if program.is_archive:
            sys.path[0] = program.path
    elif program.is_archive:
        sys.path.insert(0, program.path)
    change.claim(sys, "argv", "path")
    change.note("sys.modules['__main__'] and sys.modules['__mp_main__']")


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    if not all(name.split(".")):
        return None
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # `__main__` itself
        return None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # one of its packages is there, and fails to import
