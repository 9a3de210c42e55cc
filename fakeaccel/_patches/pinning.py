"""The factories that take `pin_memory=True`, for which C++ would ask the device's hooks."""

from __future__ import annotations

from typing import Any

from fakeaccel._bridge.builtins import replace
from fakeaccel._ops import pinned, sparse
from fakeaccel._registry import Changes, patch

_FUNCTIONS = (
    *("empty", "empty_strided", "empty_permuted", "zeros", "ones", "full", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("arange", "linspace", "logspace", "eye", "randperm", "scalar_tensor", "normal", "tensor"),
    *("bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"),
    *("tril_indices", "triu_indices"),
)
_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")


@patch(
    "torch", "`pin_memory=True` asks for a C++ allocator. Overriding CPU's `empty` would slow all CPU code."
)
def pinned_factories(module: Any, change: Changes) -> None:
    def wrap(original: Any) -> Any:
        def factory(*args: Any, **kwargs: Any) -> Any:
            if "pin_memory" in kwargs and kwargs["pin_memory"] is True:
                return pinned.pin(original(*args, **kwargs | {"pin_memory": False}))
            return original(*args, **kwargs)

        return factory

    replace(change, _FUNCTIONS + sparse.CONSTRUCTORS, _METHODS, wrap)
