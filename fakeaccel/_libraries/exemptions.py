"""The functions of torch that a check would blame on the user."""

from __future__ import annotations

import functools
from typing import Any

from fakeaccel._checks.exemptions import Exemption, exempting
from fakeaccel._registry import Changes, patch

_BOTH = Exemption.FLOAT64 | Exemption.DOWNLOADS
_WIDENS = "widens to float64, except on devices that it knows by name to lack that"


def _exempt(change: Changes, exemptions: Exemption, holder: object, *names: str) -> None:
    for name in names:
        original = getattr(holder, name, None)
        change.replace(holder, name, original and exempting(exemptions, original), required=False)


@patch("torch._tensor_str", f"Printing {_WIDENS}.")
def printing_in_float64(module: Any, change: Changes) -> None:
    _exempt(change, Exemption.FLOAT64, module, "_str")


@patch("torch.amp.grad_scaler", f"`GradScaler` {_WIDENS}, and uses its downloads without waiting.")
def grad_scaler(module: Any, change: Changes) -> None:
    _exempt(change, _BOTH, module.GradScaler, "scale", "unscale_", "update", "_check_inf_per_device")
    step = module.GradScaler.step
    exempt_step = exempting(Exemption.DOWNLOADS, step)

    @functools.wraps(step)
    def checked_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        # It runs the user's optimizer, which stays checked unless the scaler has to download by itself.
        scale = getattr(self, "_scale", None)
        return (exempt_step if scale is not None and scale.is_cpu else step)(self, *args, **kwargs)

    change.replace(module.GradScaler, "step", checked_step)


@patch("torch.distributed.fsdp.sharded_grad_scaler", "`ShardedGradScaler` does as `GradScaler` does.")
def sharded_grad_scaler(module: Any, change: Changes) -> None:
    _exempt(change, _BOTH, module.ShardedGradScaler, "scale", "unscale_", "update")


@patch("torch.distributed.optim.zero_redundancy_optimizer", "It hands downloads to the user without waiting.")
def zero_redundancy_state(module: Any, change: Changes) -> None:
    _exempt(change, Exemption.DOWNLOADS, module, "_recursive_copy_to_device")
