"""What the stand-in's modules hold."""

from __future__ import annotations

import enum
import os
from typing import Any

import torch


class synDeviceType(enum.IntEnum):
    """The generations of the hardware."""

    synDeviceGaudi = enum.auto()
    synDeviceGaudi2 = enum.auto()
    synDeviceGaudi3 = enum.auto()


def _get_device_type() -> synDeviceType:
    return synDeviceType.synDeviceGaudi2


def _is_fp16_supported() -> bool:
    return torch.float16 in torch.get_device_module("hpu").get_amp_supported_dtype()


def mark_step(device_str: str = "", sync: bool = False) -> None:
    """Launch the ops that lazy mode has gathered. Here each was launched when it was called."""
    if sync:
        torch.get_device_module("hpu").synchronize()


def load_habana_module() -> None:
    """Load the device, which has happened by the time that the stand-in can be imported."""


def is_habana_available() -> bool:
    return True


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> tuple[int, int, int]:
    """The world size, rank and local rank. Given all three, it first exports them, as a launcher would."""
    given = {"WORLD_SIZE": world_size, "RANK": rank, "LOCAL_RANK": local_rank}
    if None not in given.values():
        os.environ.update({key: str(value) for key, value in given.items()})
    get = os.environ.get
    return int(get("WORLD_SIZE", 1)), int(get("RANK", -1)), int(get("LOCAL_RANK", -1))


# By each module's name within habana_frameworks. The empty ones are imported for effects that
# `install` has already had, or only hold other modules.
MEMBERS: dict[str, tuple[Any, ...]] = {
    "torch": (),
    "torch.core": (mark_step,),
    "torch.core.hccl": (),
    "torch.distributed": (),
    "torch.distributed.hccl": (initialize_distributed_hpu,),
    "torch.utils": (),
    "torch.utils.experimental": (synDeviceType, _get_device_type, _is_fp16_supported),
    "torch.utils.library_loader": (load_habana_module, is_habana_available),
}

# These offer whatever torch's module of the same name has.
MIRRORS = ("torch.hpu", "torch.hpu.memory", "torch.hpu.random", "torch.hpu.streams")

# Attributes that a module has from another of the stand-in's, with the name of that one.
IMPORTED = {"torch.core.hpu": "torch.hpu", "torch.core.htexp": "torch.utils.experimental"}
