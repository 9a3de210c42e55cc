"""torch's caches that take a process for one rank."""

from __future__ import annotations

import functools
from typing import Any

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._ranks.scheduler import Job, current_rank
from fakeaccel._registry import Changes, Scope, patch


@patch("torch.distributed.device_mesh", "DTensor's caches take the meshes of all ranks in a process for one.")
def mesh_of_each_rank(module: Any, change: Changes) -> None:
    original = module.DeviceMesh.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if rank := current_rank():
            self._thread_id, self._hash = rank.number + 1, None

    change.replace(module.DeviceMesh, "__init__", __init__)


class _CodeCaches(dict[int, int]):
    """The id of one rank's own cache, for each of dynamo's."""


@patch(
    "torch", "The compiled code of ranks that have ended would count towards dynamo's limit.", scope=Scope.JOB
)
def compiled_code_of_ended_ranks(module: Any, change: Changes, job: Job) -> None:
    @change.on_undo
    def forget() -> None:
        if any(rank.context.parts.get(_CodeCaches) for rank in job.ranks):
            module._dynamo.reset_code_caches()

    change.note("dynamo's caches, which are emptied after a job that compiled")


@patch("torch._dynamo.eval_frame", "Compiled code holds its rank's number and groups, and no guard says so.")
def compiled_code_of_each_rank(module: Any, change: Changes) -> None:
    original = module.set_eval_frame_isolate_recompiles_id

    def enter_region(region: int) -> Any:
        if (rank := current_rank()) and region not in (own := rank.context.parts[_CodeCaches]).values():
            region = own.setdefault(region, next(module._next_isolate_recompiles_id))
        return original(region)

    change.replace(module, "set_eval_frame_isolate_recompiles_id", hide_from_dynamo(enter_region))
