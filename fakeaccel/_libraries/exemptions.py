"""The functions of torch that a check would blame on the user. known_findings.py lists them."""

from __future__ import annotations

import functools
from typing import Any

from fakeaccel._checks.exemptions import exempting
from fakeaccel._libraries import known_findings as known
from fakeaccel._registry import Changes, patch

_WIDENS = "widens to float64, except on devices that it knows by name to lack that"


def _notes(*entries: known.KnownFinding) -> dict[str, str]:
    return {each.kind: each.note for each in entries if each.applies()}


def _exempt(change: Changes, holder: object, *entries: known.KnownFinding) -> None:
    for name in dict.fromkeys(name for each in entries for name in each.functions):
        original = getattr(holder, name, None)
        notes = _notes(*(each for each in entries if name in each.functions))
        change.replace(holder, name, original and exempting(notes, original), required=False)


@patch("torch._tensor_str", f"Printing {_WIDENS}.")
def printing_in_float64(module: Any, change: Changes) -> None:
    _exempt(change, module, known.PRINTING)


@patch("torch.amp.grad_scaler", f"`GradScaler` {_WIDENS}, and uses its downloads without waiting.")
def grad_scaler(module: Any, change: Changes) -> None:
    _exempt(change, module.GradScaler, known.SCALER_FLOAT64, known.SCALER_DOWNLOADS)
    step = module.GradScaler.step
    exempt_step = exempting(_notes(known.SCALER_DOWNLOADS), step)

    @functools.wraps(step)
    def checked_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        # It runs the user's optimizer, which stays checked unless the scaler has to download by itself.
        scale = getattr(self, "_scale", None)
        return (exempt_step if scale is not None and scale.is_cpu else step)(self, *args, **kwargs)

    change.replace(module.GradScaler, "step", checked_step)


@patch("torch.distributed.fsdp.sharded_grad_scaler", "`ShardedGradScaler` does as `GradScaler` does.")
def sharded_grad_scaler(module: Any, change: Changes) -> None:
    _exempt(change, module.ShardedGradScaler, known.SHARDED_SCALER_FLOAT64, known.SHARDED_SCALER_DOWNLOADS)


@patch("torch.distributed.optim.zero_redundancy_optimizer", "It hands downloads to the user without waiting.")
def zero_redundancy_state(module: Any, change: Changes) -> None:
    _exempt(change, module, known.ZERO_STATE)
