"""The collective backend, for ranks in this process or in several."""

from typing import Any

import torch.distributed as dist

from fakeaccel._machine.state import machine


def _create(options: Any, backend_options: Any) -> Any:
    from fakeaccel._collectives.creation import create

    return create(options, backend_options)


def register() -> None:
    """Register the backend. Called once, by `install`, before patches are applied."""
    if dist.is_available():
        name, backend = machine.settings.name, machine.settings.backend
        dist.Backend.register_backend(backend, _create, extended_api=True, devices=[name])
        dist.Backend.default_device_backend_map[name] = backend
        # torch's own flight recorder would keep every rank's calls in one buffer, at a cost on each.
        getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(backend)
