"""Generators of the device, which C++ would get from its hooks."""

from __future__ import annotations

from typing import Any

import torch

from fakeaccel._identity import identity
from fakeaccel._machine.state import index_of, machine
from fakeaccel._registry import Changes, patch


@patch("torch", "`torch.Generator(device)` asks C++ hooks that a Python backend cannot supply.")
def generator_constructor(module: Any, change: Changes) -> None:
    generator_type = module.Generator
    metaclass = type(generator_type)
    if metaclass is type:
        raise AttributeError("torch.Generator has no metaclass of its own")
    construct = metaclass.__call__

    def __call__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if cls is generator_type and len(args) + len(kwargs) == 1:
            given = args[0] if args else kwargs.get("device")
            if given is not None and (device := torch.device(given)).type == identity.name:
                index_of(device)
                return machine.generators.create(device)
        return construct(cls, *args, **kwargs)

    change.replace(metaclass, "__call__", __call__)
