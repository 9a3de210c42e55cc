"""The profile and the default checks in force: those of `install`, under any `configure` blocks."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from fakeaccel._checks import capabilities
from fakeaccel._checks.blocks import Block
from fakeaccel._checks.races import device_memory as race_check
from fakeaccel._checks.races import reuse, transfers
from fakeaccel._machine.state import machine
from fakeaccel._profiles import profile as profiles
from fakeaccel._profiles.profile import Profile
from fakeaccel._settings import VARIABLE

# Ranks and threads leave their blocks in any order, so each block is a layer, not a value to put back.
_installed: dict[str, Any] = {"profile": profiles.GENERIC}
_layers: dict[object, dict[str, Any]] = {}


def use_profile(profile: Profile) -> None:
    """Make `profile` the one in force outside any `configure` block."""
    _installed["profile"] = profile
    _apply()


def configure(
    *,
    memory: int | None = None,
    profile: str | Profile | None = None,
    races: bool | None = None,
    poison: bool | None = None,
) -> Block[None]:
    """Change the device inside the block, for every rank and thread, and for processes started there.

    Args:
        memory: the bytes of each device, in place of the profile's.
        profile: a built-in profile's name, or a `Profile`.
        races: whether unordered accesses raise `StreamRaceError`.
        poison: whether uninitialised memory holds NaN or a fixed pattern.
    """
    if memory is not None:
        profiles.check_bytes("memory", memory)
    for name, switch in (("races", races), ("poison", poison)):
        if switch is not None:
            profiles.check_flag(name, switch)
    profile = None if profile is None else profiles.resolve(profile)

    given = {"memory": memory, "profile": profile, "races": races, "poison": poison}
    return Block("configure", _layered, {name: value for name, value in given.items() if value is not None})


def _layered(layer: dict[str, Any]) -> Iterator[None]:
    machine.require_installed("configure()")
    _layers[token := object()] = layer
    try:
        _export(_apply())
        yield
    finally:
        del _layers[token]
        _export(_apply())


def _apply() -> dict[str, Any]:
    values: dict[str, Any] = {"races": machine.settings.races, "poison": machine.settings.poison}
    for layer in [_installed, *_layers.values()]:
        values |= layer
    profile = values["profile"]
    if "memory" in values:
        profile = dataclasses.replace(profile, memory=values["memory"])

    machine.profile, machine.capacity, machine.poison = profile, profile.memory, values["poison"]
    capabilities.enforce(profile)
    race_check.switch(values["races"])
    transfers.switch(values["races"])
    if not values["races"]:
        reuse.forget()
    return {"profile": profiles.encode(profile), "races": values["races"], "poison": values["poison"]}


def _export(changes: dict[str, Any]) -> None:
    if VARIABLE in os.environ:  # whoever has removed it wants children without the device
        os.environ[VARIABLE] = dataclasses.replace(machine.settings, **changes).encode()
