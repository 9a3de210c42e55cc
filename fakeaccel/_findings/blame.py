"""Choosing the line to change."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
from types import CodeType

from fakeaccel._bridge.sites import Site, locate, user_frames
from fakeaccel._findings.policy import Place, policy
from fakeaccel._findings.project import Project, is_installed, is_within

UNKNOWN = Place("<unknown>", 0, "", "", "")

_TEST_FILE = re.compile(r"(^|/)(tests?/|(test_[^/]*|[^/]*_test|conftest)\.py$)")


def places_here() -> list[Place]:
    """The line to change, and after it the innermost one if that is another, inside a library.

    A library's line is blamed on the project's line that called it. But what a test calls is the package
    under test, even if it is installed as a library is.
    """
    project, innermost = policy.project, None
    for frame in user_frames(sys._getframe()):
        path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__", ""))
        is_own = not _is_foreign(path) or is_within(module, project.package)
        is_test = _TEST_FILE.search(_relative(project, path))
        if not (innermost is None or is_own or is_test):
            continue
        place = _place(frame.f_code, path, frame.f_lineno, module)
        if innermost is None:
            if is_own or is_test:
                return [place]
            innermost = place
        elif is_test and not innermost.file.startswith("<"):
            break
        else:
            return [place, innermost]
    return [innermost or UNKNOWN]


def place_of(site: Site, *, with_module: bool = True) -> Place:
    """The place of a line that has run earlier, or on another thread."""
    if site is None:
        return UNKNOWN
    module = inspect.getmodule(site[0]) if with_module else None
    return _place(site[0], *locate(site), getattr(module, "__name__", ""))


@functools.lru_cache(4096)
def _is_foreign(path: str) -> bool:
    """Whether it is a library, generated code, or a command such as pytest."""
    return (
        is_installed(path) or path.startswith("<") or os.path.dirname(path) == sysconfig.get_path("scripts")
    )


_relative = functools.lru_cache(4096)(Project.relative)


def _place(code: CodeType, path: str, line: int | None, module: str) -> Place:
    line = line or code.co_firstlineno
    source = linecache.getline(path, line).strip()
    return Place(_relative(policy.project, path), line, source, code.co_name, module)
