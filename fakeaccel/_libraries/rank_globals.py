"""The globals in which other libraries keep what belongs to one rank. Each entry is a `rank_local`."""

from __future__ import annotations

import os
from typing import Any

from fakeaccel._ranks.isolation.module_globals import RankLocal, keep_apart
from fakeaccel._ranks.scheduler import Job
from fakeaccel._registry import Changes, Scope, patch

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
]


@patch("sys", "accelerate, Lightning and torchmetrics keep a rank's state in globals.", scope=Scope.JOB)
def libraries_globals(module: Any, change: Changes, job: Job) -> None:
    keep_apart(_GLOBALS, change, job)
