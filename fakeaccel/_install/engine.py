"""Starting the autograd engine before it can learn of the device."""

from __future__ import annotations

from typing import Any

import torch

from fakeaccel._registry import Changes, patch


@patch(
    "torch.autograd",
    "An engine that starts after the device gets a thread for it, and then will not run after a fork.",
    when="at install",
)
def early_engine(module: Any, change: Changes) -> None:
    with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableTorchDispatch():
        torch.ones((), device="cpu", requires_grad=True).clone().backward()
    change.note("the autograd engine is started")
