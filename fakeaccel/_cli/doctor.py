"""`fakeaccel doctor`."""

from __future__ import annotations

import os
import sys
import textwrap

import fakeaccel
from fakeaccel._cli import survey
from fakeaccel._cli.errors import installing
from fakeaccel._registry import Patch, Scope, registry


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
    registry.keep_going = True
    with installing():
        fakeaccel.install()
    _print_device()
    if any(each.failed for each in registry.patches):  # the device is not whole, and a test could crash
        _print_patches()
        print("\nA patch could not be applied, so no self-test was run.")
        return 1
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
    print("\nPatches")
    for patch in survey.all_patches():
        print(f"  {patch.name}: {_state_of(patch)}")
        _print_indented(patch.reason)
        if patch.changes:
            _print_indented(f"Changes: {'; '.join(patch.changes)}")
        for target in patch.gone:
            _print_indented(f"GONE: {target}")


def _state_of(patch: Patch) -> str:
    scope = "for a job" if patch.scope is Scope.JOB else "for the process"
    if patch not in registry.needed():
        return f"not needed, as it is only for {patch.only}"
    if patch.failed:
        return f"FAILED on {patch.target}"
    if patch.when:
        unused = "" if patch.has_run else "; not used in this run"
        return f"applied to {patch.target} {patch.when}, {scope}{unused}"
    if patch.scope is Scope.JOB:
        return f"applied to {patch.target} {scope}"
    return f"{'in force on' if patch.has_run else 'waits for the import of'} {patch.target}, {scope}"


def _print_indented(text: str) -> None:
    margin = " " * 6
    print(
        textwrap.fill(
            text,
            100,
            initial_indent=margin,
            subsequent_indent=margin,
            break_long_words=False,
            break_on_hyphens=False,
        )
    )
