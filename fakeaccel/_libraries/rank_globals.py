"""The globals in which other libraries keep what belongs to one rank. Each entry is a `rank_local`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import NoneType
from typing import Any

from fakeaccel._ranks.isolation.module_globals import RankLocal, keep_apart
from fakeaccel._ranks.scheduler import Job
from fakeaccel._registry import Changes, Scope, patch


def _of_deepspeed(module: str, factory: Callable[[], object], paths: str) -> list[RankLocal]:
    """Each has a factory, as the rank that imports DeepSpeed fills them before any other runs."""
    return [RankLocal(f"deepspeed.{module}:{path}", factory=factory) for path in paths.split()]


def _new_rng_tracker() -> object:
    return sys.modules[f"deepspeed.{_CHECKPOINTING}"].CudaRNGStatesTracker()


_CHECKPOINTING = "runtime.activation_checkpointing.checkpointing"

_GLOBALS = [
    RankLocal("accelerate.state:PartialState._shared_state", factory=dict),
    RankLocal("accelerate.state:AcceleratorState._shared_state", factory=dict),
    RankLocal("accelerate.state:GradientState._shared_state", factory=dict),
    RankLocal(
        "lightning_utilities.core.rank_zero:rank_zero_only.rank",
        factory=lambda: int(os.environ.get("RANK", 0)),
        set_late=True,  # by whichever of Lightning's packages is imported
    ),
    RankLocal(
        "torchmetrics.utilities.prints:rank_zero_only.rank",
        factory=lambda: int(os.environ.get("LOCAL_RANK", 0)),
    ),
    *_of_deepspeed("comm.comm", NoneType, "cdb"),
    *_of_deepspeed("utils.groups", NoneType, "mpu mesh_device _WORLD_GROUP _ZERO_PARAM_INTRA_PARALLEL_GROUP"),
    *_of_deepspeed("utils.groups", NoneType, "_DATA_PARALLEL_GROUP _MODEL_PARALLEL_GROUP"),
    *_of_deepspeed("utils.groups", NoneType, "_TENSOR_MODEL_PARALLEL_GROUP _MPU_TENSOR_MODEL_PARALLEL_RANK"),
    *_of_deepspeed("utils.groups", dict, "_ALL_TO_ALL_GROUP _EXPERT_DATA_PARALLEL_GROUP_TABLE"),
    *_of_deepspeed("utils.groups", dict, "_EXPERT_PARALLEL_GROUP _EXPERT_PARALLEL_GROUP_RANKS"),
    *_of_deepspeed("utils.groups", dict, "_EXPERT_DATA_PARALLEL_GROUP _EXPERT_DATA_PARALLEL_GROUP_RANKS"),
    *_of_deepspeed("runtime.pipe.p2p", NoneType, "_groups _grid"),
    *_of_deepspeed("runtime.pipe.p2p", list, "_async"),
    *_of_deepspeed("runtime.zero.parameter_offload", list, "FWD_MODULE_STACK"),
    *_of_deepspeed(  # it numbers modules with a list that is a default argument
        "runtime.zero.parameter_offload",
        lambda: ([0],),
        "DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__",
    ),
    *_of_deepspeed("runtime.zero.partition_parameters", list, "AllGatherCoalescedHandle.data_buffer"),
    *_of_deepspeed("runtime.zero.partition_parameters", int, "Init.param_id Init.num_persisted_elements"),
    *_of_deepspeed(_CHECKPOINTING, NoneType, "mpu mp_group"),
    *_of_deepspeed(_CHECKPOINTING, int, "mp_rank"),
    *_of_deepspeed(_CHECKPOINTING, list, "contiguous_data_buffers contiguous_size_buffers"),
    *_of_deepspeed(_CHECKPOINTING, list, "data_offsets size_offsets"),
    *_of_deepspeed(_CHECKPOINTING, _new_rng_tracker, "_CUDA_RNG_STATE_TRACKER"),
]


@patch(
    "sys",
    "accelerate, DeepSpeed, Lightning and torchmetrics keep a rank's state in globals.",
    scope=Scope.JOB,
)
def libraries_globals(module: Any, change: Changes, job: Job) -> None:
    keep_apart(_GLOBALS, change, job)
