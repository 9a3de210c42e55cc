"""Which of a node's devices a process sees, as CUDA_VISIBLE_DEVICES says."""

from __future__ import annotations

import functools
import os
import uuid

import torch


def uuid_of(number: int) -> uuid.UUID:
    """The UUID of the device that has this number on its node."""
    return uuid.uuid5(uuid.NAMESPACE_OID, f"fakeaccel {number}")


def visible_devices(count: int) -> tuple[int, ...]:
    """Their numbers on the node, in order. As for the driver, the list ends at an entry that names none."""
    return _parsed(count, os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.lru_cache
def _parsed(count: int, variable: str | None) -> tuple[int, ...]:
    """torch reads the variable for itself. It is an argument so that the cache follows it."""
    known = {number: f"GPU-{uuid_of(number)}" for number in range(count)}
    visible = []
    for entry in torch.cuda._parse_visible_devices():
        named = [number for number, name in known.items() if entry == number or name.startswith(str(entry))]
        if len(named) != 1:
            break
        visible += named
    return tuple(visible)
