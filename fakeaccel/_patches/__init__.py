"""Every change that fakeaccel makes to torch outside the dispatcher, one subject to a module."""

from fakeaccel._patches import (  # noqa: F401 (importing a module registers its patches)
    accelerator,
    compiler,
    current_device,
    data_parallel,
    ddp,
    device_tests,
    engine,
    futures,
    generator,
    pinning,
    process_groups,
    profiler,
    rank_caches,
    sharing,
    signals,
    storage,
    stores,
    streams,
)
from fakeaccel._registry import PATCHES, activate

__all__ = ["PATCHES", "activate"]
