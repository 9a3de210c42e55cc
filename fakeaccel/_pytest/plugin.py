"""The pytest entry point. Every pytest run loads it, so it imports torch only when asked for the device."""

from __future__ import annotations

import argparse

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fakeaccel", "a fake accelerator for PyTorch")
    group.addoption("--fakeaccel", action="store_true", help="install the fake device before collection")
    group.addoption("--fakeaccel-profile", metavar="NAME", help="the profile of tests that name no other")
    group.addoption(
        "--fakeaccel-leaks", action="store_true", help="fail tests that leave device memory behind"
    )
    parser.addini("fakeaccel", "always run as with --fakeaccel", type="bool", default=False)
    parser.addini("fakeaccel_profile", "the default of --fakeaccel-profile")
    parser.addini("fakeaccel_leaks", "always run as with --fakeaccel-leaks", type="bool", default=False)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)  # a plugin that a conftest loads is too late for the hook above


def _start(config: pytest.Config, options: argparse.Namespace) -> None:
    if config.pluginmanager.has_plugin("fakeaccel-tests"):
        return
    if not (options.fakeaccel or config.getini("fakeaccel")):
        if options.fakeaccel_profile or options.fakeaccel_leaks:
            raise pytest.UsageError("--fakeaccel-profile and --fakeaccel-leaks need --fakeaccel")
        return
    import fakeaccel

    try:
        fakeaccel.install(profile=options.fakeaccel_profile or config.getini("fakeaccel_profile") or None)
    except fakeaccel.FakeAccelError as error:
        raise pytest.UsageError(f"fakeaccel: {error}") from None
    from fakeaccel._pytest import hooks as pytest_hooks

    config.pluginmanager.register(pytest_hooks, "fakeaccel-tests")
