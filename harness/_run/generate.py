"""Turning the catalog into test classes for pytest."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Callable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

from harness._errors import NEEDS_EXTRA, HarnessError
from harness._ranks.server import in_rank
from harness._vendor.device import DeviceHarness, load

if TYPE_CHECKING:
    from harness._testing.entry import Entry


def instantiate_suites(
    harness_class: type[DeviceHarness], scope: MutableMapping[str, Any], *, level: str | None = None
) -> None:
    """Load the device, and add one test class for each suite to `scope`, which is a test file's `globals()`.

    Classes and tests are named as torch names its own: `TestOpsACME.test_forward_add_acme_float32`.
    `level` is "basic", "quick" or "full". By default the variable HARNESS_LEVEL says, or else it is "quick".
    """
    if in_rank():  # which imports the test file only for its harness class
        return
    for module in ("pytest", "expecttest", "faker"):
        if importlib.util.find_spec(module) is None:
            raise HarnessError(NEEDS_EXTRA.format(module))
    harness = load(harness_class)

    from harness._run.catalog import at_level, catalog
    from harness._vendor.preflight import preflight

    preflight(harness)
    add_classes(harness, at_level(catalog(harness), level or os.environ.get("HARNESS_LEVEL", "quick")), scope)


def add_classes(harness: DeviceHarness, entries: Sequence[Entry], scope: MutableMapping[str, Any]) -> None:
    bodies: dict[str, dict[str, object]] = {}
    for entry in entries:
        title = "".join(word.capitalize() for word in re.split(r"[\W_]", entry.suite.name))
        body = bodies.setdefault(f"Test{title}{harness.device_type.upper()}", {})
        name = _test_name(entry, harness.device_type)
        while name in body:  # ids that differ only in punctuation
            name += "_"
        body[name] = _test_function(harness, entry, name)
    for name, body in bodies.items():
        if name in scope:
            raise HarnessError(f"{name} exists already: give each harness of one device its own test file")
        scope[name] = type(name, (), {"__module__": scope.get("__name__", __name__), **body})


def _test_name(entry: Entry, device_type: str) -> str:
    parts = entry.id.split("/")[1:]
    parts.insert(len(parts) - ("dtype" in entry.params and not entry.ranks), device_type)
    return re.sub(r"\W", "_", "_".join(["test", *parts]))


def _test_function(harness: DeviceHarness, entry: Entry, name: str) -> Callable[[object], None]:
    def test(self: object) -> None:
        from harness._run.verdicts import run_test

        trial = vars(test)["_trial"] = entry.trial()
        run_test(harness, entry, trial)

    test.__name__ = test.__qualname__ = name
    # pytest's -k also matches the names of a function's attributes.
    vars(test).update({"_entry": entry, entry.id: True})
    return test
