"""`fakeaccel doctor`."""

from __future__ import annotations

import os
import sys
import textwrap

import fakeaccel
from fakeaccel._cli.errors import installing


def main() -> int:
    try:
        status = _report()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


def _report() -> int:
    _print_versions()  # first, because they matter most when the install fails
    with installing():
        fakeaccel.install()
    _print_device()
    failures = _self_test()
    _print_patches()
    print(f"\n{failures} of the self-tests failed." if failures else "\nEvery self-test passed.")
    return 1 if failures else 0


def _print_versions() -> None:
    import platform
    from importlib import metadata

    print("Versions")
    print(f"  {'Python':<12}{platform.python_version()} on {platform.platform()} ({sys.executable})")
    for package in ("fakeaccel", "torch", "numpy"):
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            version = "not installed"
        print(f"  {package:<12}{version}", flush=True)


def _print_device() -> None:
    from fakeaccel._install.requirements import NEWEST_TESTED, torch_release
    from fakeaccel._machine.state import machine
    from fakeaccel._settings import VARIABLE

    if torch_release() > NEWEST_TESTED:
        print(f"  This torch is newer than {NEWEST_TESTED}, the newest that fakeaccel is tested with.")
    settings = machine.settings
    print("\nDevice")
    print(f"  {settings.device_count} x {settings.name}, backend {settings.backend}", end=", ")
    print(f"profile {machine.profile.name}, Gaudi stand-in {'on' if settings.gaudi else 'off'}")
    print(f"  {VARIABLE}={os.environ[VARIABLE]}")


def _self_test() -> int:
    """Print a line for each test, and return how many failed."""
    from fakeaccel._cli.self_test import TESTS

    print("\nSelf-test")
    failures = 0
    for claim, test in TESTS.items():
        try:
            test()
        except Exception as error:
            failures += 1
            print(f"  FAILED  {claim}\n{textwrap.indent(f'{type(error).__name__}: {error}', ' ' * 10)}")
        else:
            print(f"  ok      {claim}", flush=True)
    return failures


def _print_patches() -> None:
    from fakeaccel._patches import PATCHES

    print("\nPatches")
    for patch in PATCHES:
        state = "in force on" if patch.applied else "waits for the import of"
        print(f"  {patch.name}: {state} {patch.target} (needed by torch {patch.versions})")
        print(textwrap.fill(patch.reason, 100, initial_indent=" " * 6, subsequent_indent=" " * 6))
