"""`Module.to` for sparse parameters."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fakeaccel._registry import Changes, patch


@patch(
    "torch.nn.modules.module",
    "torch moves a sparse parameter in place only between devices that it knows.",
)
def sparse_parameters(module: Any, change: Changes) -> None:
    original = module.Module._apply

    @functools.wraps(original)
    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = {name: each for name, each in self._parameters.items() if _is_sparse(each)}
        result = original(self, *args, **kwargs)
        if not torch.__future__.get_overwrite_module_params_on_conversion():
            for name, old in before.items():
                self._parameters[name] = _keep_identity(old, self._parameters[name])
        return result

    change.replace(module.Module, "_apply", apply)


def _keep_identity(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Give `old` the contents of `new`, so that an optimizer made before the move still trains it."""
    if new is not old and "meta" not in (old.device.type, new.device.type):
        torch._C._swap_tensor_impl(old, new)
        return old
    return new


def _is_sparse(parameter: torch.Tensor | None) -> bool:
    return parameter is not None and parameter.layout is not torch.strided
