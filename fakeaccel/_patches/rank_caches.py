"""torch's caches that take a process for one rank."""

from __future__ import annotations

import functools
from typing import Any

from fakeaccel._ops.library import hide_from_dynamo
from fakeaccel._ranks.ranks import current_rank
from fakeaccel._registry import patch


@patch("torch.distributed.device_mesh", "DTensor's caches take the meshes of all ranks in a process for one.")
def mesh_of_each_rank(module: Any) -> None:
    original = module.DeviceMesh.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if rank := current_rank():
            self._thread_id, self._hash = rank.number + 1, None

    module.DeviceMesh.__init__ = __init__


@patch("torch._dynamo.eval_frame", "Compiled code holds its rank's number and groups, and no guard says so.")
def compiled_code_of_each_rank(module: Any) -> None:
    original = module.set_eval_frame_isolate_recompiles_id

    def enter_region(region: int) -> Any:
        if (rank := current_rank()) and region not in rank.code_caches.values():
            region = rank.code_caches.setdefault(region, next(module._next_isolate_recompiles_id))
        return original(region)

    module.set_eval_frame_isolate_recompiles_id = hide_from_dynamo(enter_region)
