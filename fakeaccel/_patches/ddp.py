"""DistributedDataParallel, whose reducer asks C++ for pinned memory."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

from fakeaccel._machine.state import local
from fakeaccel._ops.pinned import pinned_allocation
from fakeaccel._registry import patch


class _PinnedBackward:
    """A backward scope that allows pinned allocations while a model that needs them is alive."""

    def __init__(self) -> None:
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self) -> contextlib.AbstractContextManager[Any]:
        needed = any(model.find_unused_parameters or model.static_graph for model in self.models)
        return pinned_allocation() if needed else contextlib.nullcontext()


@patch("torch.nn.parallel.distributed", "The reducer pins its map of unused parameters with a C++ allocator.")
def ddp_pinned_memory(module: Any) -> None:
    original = module.DistributedDataParallel._ddp_init_helper

    @functools.wraps(original)
    def init_helper(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        scopes = local.context.backward_scopes
        scope = next((each for each in scopes if isinstance(each, _PinnedBackward)), None)
        if scope is None:
            scopes.append(scope := _PinnedBackward())
        scope.models.add(self)

    module.DistributedDataParallel._ddp_init_helper = init_helper
