"""What programs use of NCCL by name, beside the backend itself."""

from __future__ import annotations

import dataclasses
import datetime
import importlib
from typing import Any

import torch

from fakeaccel._patches.cuda.bindings import bind
from fakeaccel._patches.cuda.refusals import refusal
from fakeaccel._registry import Changes, patch

_VERSION = 2, 28, 9
_TIMEOUT = datetime.timedelta(minutes=10)
_UNDEFINED = -(2**31)  # NCCL_CONFIG_UNDEF_INT


@dataclasses.dataclass
class NCCLConfig:
    """It tunes NCCL's speed, and so changes nothing here."""

    blocking: int = _UNDEFINED
    cga_cluster_size: int = _UNDEFINED
    min_ctas: int = _UNDEFINED
    max_ctas: int = _UNDEFINED
    split_share: int = _UNDEFINED
    traffic_class: int = _UNDEFINED
    collnet_enable: int = _UNDEFINED
    cta_policy: int = _UNDEFINED
    nvls_ctas: int = _UNDEFINED
    net_name: str | None = None


class Options:
    backend = "nccl"

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = NCCLConfig()
        self.split_from = None
        self.split_color = -2
        self.global_ranks_in_group: list[int] = []
        self.group_name = ""
        self._timeout = _TIMEOUT


class _OfOurGroups(type):
    def __instancecheck__(cls, instance: object) -> bool:
        from fakeaccel._collectives.group import Group

        return isinstance(instance, Group) and instance.name() == "nccl"


class ProcessGroupNCCL(metaclass=_OfOurGroups):
    """The class of a group's "nccl" backend."""

    Options = Options
    NCCLConfig = NCCLConfig
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)

    __init__ = refusal("making a ProcessGroupNCCL directly", "use init_process_group or new_group")

    @staticmethod
    def get_build_nccl_version() -> tuple[int, int, int]:
        return _VERSION

    get_runtime_nccl_version = get_build_nccl_version


@patch(
    "torch.distributed", "A CPU build has no `ProcessGroupNCCL`, and the real one needs a GPU.", only="CUDA"
)
def nccl_classes(module: Any, change: Changes) -> None:
    if not module.is_available():
        return
    c10d = module.distributed_c10d
    change.replace(c10d, "_NCCL_AVAILABLE", True)
    for holder in (c10d, module.constants):
        change.replace(holder, "default_pg_nccl_timeout", _TIMEOUT)
    for holder in (module, c10d, torch._C._distributed_c10d):
        change.add(holder, "ProcessGroupNCCL", ProcessGroupNCCL)


@patch("torch.cuda", "`DataParallel` would call NCCL itself, and programs ask for its version.", only="CUDA")
def nccl_library(module: Any, change: Changes) -> None:
    major, minor, fix = _VERSION
    change.replace(importlib.import_module("torch.cuda.nccl"), "is_available", lambda tensors: False)
    bind(change, "_nccl_version", lambda: major << 32 | minor << 16 | fix)
    bind(change, "_nccl_version_suffix", lambda: b"")


@patch(
    "torch.distributed", "DDP's statistics assert that there is a timer, made of CUDA events.", only="CUDA"
)
def ddp_runtime_statistics(module: Any, change: Changes) -> None:
    if module.is_available():
        change.replace(module.Logger, "set_runtime_stats_and_log", lambda logger: None)
