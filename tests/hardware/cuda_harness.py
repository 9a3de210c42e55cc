"""CUDA and NCCL, described to the harness."""

from __future__ import annotations

import os

import harness


class Cuda(harness.DeviceHarness):
    device_type = "cuda"

    def load(self) -> None:
        import torch

        torch.backends.cudnn.allow_tf32 = False
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU if it takes them for different hosts
            os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
