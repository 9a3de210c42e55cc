"""True findings inside well-known libraries. No user can mend them, so each is a note and fails no run."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection
from typing import NamedTuple

from torch.torch_version import TorchVersion

from fakeaccel._findings.project import is_within


class KnownFinding(NamedTuple):
    library: str  # the package, which has a `__version__`
    since: str  # the first release that it holds for
    before: str | None  # the first in which it is mended
    kind: str
    module: str  # that one of the finding's lines is in
    what: str
    evidence: str
    functions: tuple[str, ...] = ()  # if no line could show it, those that exemptions.py wraps instead

    @property
    def note(self) -> str:
        return f"{self.what} It is {self.library}'s to mend, and fails no run."

    def applies(self) -> bool:
        version = getattr(sys.modules.get(self.library), "__version__", None)
        return version is not None and _is_between(str(version), self.since, self.before)


@functools.cache
def _is_between(text: str, since: str, before: str | None) -> bool:
    version = TorchVersion(text)  # it compares any version as pip would
    return bool(version >= f"{since}.dev0" and (before is None or version < f"{before}.dev0"))


_WIDENS = "widens to float64, which the profile lacks."

BATCH_INPUTS = KnownFinding(
    "transformers",
    "5.9",
    None,
    "race",
    "transformers.generation.continuous_batching.input_outputs",
    "`generate_batch` reads its inputs on a stream that has not waited for them.",
    "`prepare_batch_tensors` fills them on the current stream, and the model runs on `compute_stream` with "
    "no wait between. Seen in 5.14.0 and 5.27.1, and not in 5.8.0.",
)
DDP_SIDE_STREAM = [
    KnownFinding(
        package.partition(".")[0],
        "2.1",
        None,
        "race",
        f"{package}.strategies.ddp",
        "Lightning builds DDP on a side stream that nothing waits for.",
        "DDP copies the broadcast parameters on that stream. The barrier that follows waits only for the "
        "current one, in `WorkNCCL::wait`. The stream is in 2.1.0, and the race was seen in 2.6.6.",
    )
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
]
PRINTING = KnownFinding(
    "torch",
    "2.12",
    None,
    "unsupported",
    "torch._tensor_str",
    f"Printing a tensor {_WIDENS}",
    "`_Formatter` converts to the dtype of `tensor_totype`, which spares only devices that it knows by name.",
    ("_str",),
)
SCALER_FLOAT64 = KnownFinding(
    "torch",
    "2.12",
    None,
    "unsupported",
    "torch.amp.grad_scaler",
    f"`GradScaler` {_WIDENS}",
    "`unscale_` calls `.double().reciprocal()`, except on MPS.",
    ("scale", "unscale_", "update", "_check_inf_per_device"),
)
SCALER_DOWNLOADS = SCALER_FLOAT64._replace(
    kind="race",
    what="`GradScaler` uses its downloads without waiting for them.",
    evidence="`_MultiDeviceReplicator.get` and `update` copy with `non_blocking=True`, to the CPU too.",
)
SHARDED_SCALER_FLOAT64 = SCALER_FLOAT64._replace(
    module="torch.distributed.fsdp.sharded_grad_scaler",
    what=f"`ShardedGradScaler` {_WIDENS}",
    evidence="Its `unscale_` calls `.double().reciprocal()`.",
    functions=("scale", "unscale_", "update"),
)
SHARDED_SCALER_DOWNLOADS = SHARDED_SCALER_FLOAT64._replace(
    kind="race",
    what="`ShardedGradScaler` uses its downloads without waiting for them.",
    evidence="It copies its scale and its flags as `GradScaler` does.",
)
ZERO_STATE = KnownFinding(
    "torch",
    "2.12",
    None,
    "race",
    "torch.distributed.optim.zero_redundancy_optimizer",
    "`ZeroRedundancyOptimizer` hands out downloads without waiting for them.",
    "`consolidate_state_dict` copies to the CPU with `non_blocking=True`, and returns.",
    ("_recursive_copy_to_device",),
)

KNOWN = (
    BATCH_INPUTS,
    *DDP_SIDE_STREAM,
    PRINTING,
    SCALER_FLOAT64,
    SCALER_DOWNLOADS,
    SHARDED_SCALER_FLOAT64,
    SHARDED_SCALER_DOWNLOADS,
    ZERO_STATE,
)


def note_for(kind: str, modules: Collection[str]) -> str | None:
    """The note that stands for a finding whose lines are in these modules, if there is one."""
    for each in KNOWN:
        if each.kind == kind and any(is_within(name, each.module) for name in modules) and each.applies():
            return each.note
    return None
