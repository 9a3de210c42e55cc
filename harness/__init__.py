"""A conformance suite for PyTorch devices.

Subclass `DeviceHarness`, then run `python -m harness run module:Class`, or call `instantiate_suites`
in a test file.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness._errors import HarnessError
    from harness._run.generate import instantiate_suites
    from harness._testing.suite import Suite, cases, on_ranks
    from harness._vendor.device import DeviceHarness

__all__ = ["DeviceHarness", "HarnessError", "Suite", "cases", "instantiate_suites", "on_ranks"]
__version__: str

# Names load on first use, so that the controller of a run never imports torch.
_HOMES = {
    "DeviceHarness": "_vendor.device",
    "HarnessError": "_errors",
    "Suite": "_testing.suite",
    "cases": "_testing.suite",
    "instantiate_suites": "_run.generate",
    "on_ranks": "_testing.suite",
}


def _version() -> str:
    from importlib import metadata  # slow to import

    try:
        return metadata.version("fakeaccel")  # the distribution that holds both packages
    except metadata.PackageNotFoundError:
        raise AttributeError("harness has no __version__, since it is not installed") from None


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _version()
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
