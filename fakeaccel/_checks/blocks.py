"""The kind of context manager that the checks return."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from fakeaccel._bridge.sites import locate, user_site
from fakeaccel._machine.state import machine

_T = TypeVar("_T")
_R = TypeVar("_R")
_P = ParamSpec("_P")

# Calling one of these returns before the code in it has run.
_DEFERRED: dict[str, Callable[[Any], bool]] = {
    "a generator function": inspect.isgeneratorfunction,
    "an async function": lambda each: inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each),
    "a class": inspect.isclass,
}


class OpenBlocks(dict[contextlib.ExitStack, None]):
    """Those that have been entered and not left, oldest first."""

    def abandon_all_but(self, kept: Collection[contextlib.ExitStack]) -> None:
        """End the others without their final checks. Whoever leaves one later finds nothing to do."""
        for stack in reversed(list(self)):
            if stack not in kept:
                self.pop(stack, None)
                stack.__exit__(GeneratorExit, GeneratorExit(), None)


@contextlib.contextmanager
def _listed(body: Callable[..., Iterator[_T]], args: tuple[Any, ...]) -> Iterator[_T]:
    blocks = machine.parts[OpenBlocks]
    with contextlib.ExitStack() as stack:
        value = stack.enter_context(contextlib.contextmanager(body)(*args))
        blocks[stack] = None
        try:
            yield value
        finally:
            blocks.pop(stack, None)


class Block(Generic[_T]):
    """A context manager and decorator made from a generator function. Dropped unused, it warns.

    `configure(memory=...)` on a line of its own looks as if it did something.
    """

    def __init__(self, name: str, body: Callable[..., Iterator[_T]], *args: Any) -> None:
        self._name = name
        self._site = user_site()
        self._used = False
        self._open = functools.partial(_listed, body, args)
        self._entered: list[contextlib.AbstractContextManager[_T]] = []

    def __enter__(self) -> _T:
        self._used = True
        value = (manager := self._open()).__enter__()
        self._entered.append(manager)
        return value

    def __exit__(self, *exc_info: Any) -> None:
        self._entered.pop().__exit__(*exc_info)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        self._used = True
        for kind, matches in _DEFERRED.items():
            if matches(function):
                raise TypeError(
                    f"fakeaccel.{self._name}() cannot decorate {kind}, whose code would run after the block "
                    "has ended. Use a `with` statement inside it"
                )
        return self._open()(function)

    def __del__(self) -> None:
        if not self._used:
            message = f"fakeaccel.{self._name}() does nothing outside a `with` statement"
            warnings.warn_explicit(message, RuntimeWarning, *locate(self._site))
