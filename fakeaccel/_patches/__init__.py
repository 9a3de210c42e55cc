"""The patches that supply what a C++ backend would, one subject to a module."""

from fakeaccel._patches import (  # noqa: F401 (importing a module registers its patches)
    accelerator,
    compiler,
    current_device,
    data_parallel,
    ddp,
    device_tests,
    engine,
    exemptions,
    futures,
    generator,
    modules,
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
