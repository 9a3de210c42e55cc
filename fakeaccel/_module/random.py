"""Seeding, saving and restoring the devices' default generators."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fakeaccel._machine.state import index_of, local
from fakeaccel._module.devices import Device


def _generator(device: Device = None) -> torch.Generator:
    return local.context.generators[index_of(device)]


def get_rng_state(device: Device = None) -> torch.Tensor:
    """The state of a device's default generator: 16 bytes on the CPU, with its seed and offset."""
    local.context.start()
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    """`get_rng_state` of every device, in order."""
    local.context.start()
    return [generator.get_state() for generator in local.context.generators]


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    """Restore a device's default generator from what `get_rng_state` gave."""
    _generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Restore every device's default generator from what `get_rng_state_all` gave."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    """Seed the current device's default generator. Its numbers differ from CPU's for the same seed."""
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device's default generator, as `torch.manual_seed` also does."""
    for generator in local.context.generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    """Seed the current device's default generator with a random number."""
    _generator().seed()


def seed_all() -> None:
    """Seed every device's default generator with one random number."""
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    """The seed that the current device's default generator was last given."""
    local.context.start()
    return _generator().initial_seed()


def set_rng_ctx(name: str) -> None:
    """DTensor calls this on a device named "hpu" to ask for a seed and an offset, which we always have."""


def unset_rng_ctx(name: str) -> None:
    """The counterpart of `set_rng_ctx`."""
