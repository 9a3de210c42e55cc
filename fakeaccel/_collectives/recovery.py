"""Going on after a collective was given a misplaced tensor: it runs on copies, which are copied back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fakeaccel._collectives.work import Work
from fakeaccel._findings.policy import unreported


def submit_moved(
    submit: Callable[[dict[str, Any]], Work],
    arguments: dict[str, Any],
    outputs: Sequence[torch.Tensor],
    device: torch.device,
) -> Work:
    copies: dict[int, torch.Tensor] = {}

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return copies.setdefault(id(tensor), tensor.to(device))

    with torch.no_grad(), unreported("sync"):
        work = submit(pytree.tree_map_only(torch.Tensor, moved, arguments))
        work.wait()
        for output in outputs:
            if (copy := copies[id(output)]) is not output:
                output.copy_(copy)
    return work
