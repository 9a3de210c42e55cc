"""Process groups, where torch does more for a C++ backend than for a Python one."""

from __future__ import annotations

import functools
import sys
from typing import Any

from fakeaccel._registry import patch


@patch(
    "torch.distributed.distributed_c10d",
    "A Python group loses its CPU side and its device_id, and is not told of a new_group without it.",
)
def group_creation(module: Any) -> None:
    original = module._new_process_group_helper

    @functools.wraps(original)
    def new_process_group_helper(*args: Any, **options: Any) -> Any:
        from fakeaccel._collectives.creation import new_group

        return new_group(original, *args, **options)

    module._new_process_group_helper = new_process_group_helper


@patch("torch.distributed", "torch makes one call of a batch by its group's class, and not by its device.")
def transfer_batches(module: Any) -> None:
    if not module.is_available():
        return
    c10d = module.distributed_c10d
    original = c10d.batch_isend_irecv

    def start(op: Any) -> Any:
        peer = {"group_dst" if op.op is c10d.isend else "group_src": op.group_peer}
        return op.op(op.tensor, group=op.group, tag=op.tag, **peer)

    @functools.wraps(original)
    def batch_isend_irecv(p2p_op_list: list[Any]) -> Any:
        from fakeaccel._collectives.group import Group

        c10d._check_p2p_op_list(p2p_op_list)
        group, device = p2p_op_list[0].group, p2p_op_list[0].tensor.device
        if not isinstance(group, Group):
            return original(p2p_op_list)
        if device.type == "cpu":  # gloo has no batches
            return list(map(start, p2p_op_list))
        group._start_coalescing(device)
        try:
            for op in p2p_op_list:
                start(op)
        finally:
            work = group._end_coalescing(device)
        return [work]

    module.batch_isend_irecv = c10d.batch_isend_irecv = batch_isend_irecv
    if functional := sys.modules.get("torch.distributed._functional_collectives"):  # dynamo goes by its table
        remaps = functional.traceable_collective_remaps
        remaps[batch_isend_irecv] = remaps[original]
