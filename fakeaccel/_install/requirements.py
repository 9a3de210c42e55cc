"""What fakeaccel needs of torch, checked before anything is changed."""

from __future__ import annotations

import torch
from torch.torch_version import TorchVersion

from fakeaccel._errors import UnsupportedError

OLDEST, NEWEST_TESTED = "2.13", "2.16"

# The private names without which there is no device. Each patch reports its own.
_NEEDED = (
    "_C._acc.DeviceGuard",
    "_C._acc.create_empty_tensor",
    "_C._construct_storage_from_data_pointer",
    "_C._dispatch_library",
    "_C._DispatchOperatorHandle.redispatch_boxed",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._ImperativeEngine",
    "UntypedStorage._swap_data_ptr_",
    "utils.backend_registration._setup_privateuseone_for_python_backend",
)


def torch_release() -> TorchVersion:
    """torch's major and minor version, so that a nightly build counts as the release that it leads to."""
    return TorchVersion(".".join(torch.__version__.split(".")[:2]))


def torch_is_too_old() -> bool:
    return bool(torch_release() < OLDEST)


def check_torch() -> None:
    if torch_is_too_old():
        raise UnsupportedError(
            f"fakeaccel needs torch {OLDEST} or newer, and this is torch {torch.__version__}"
        )
    if missing := [f"torch.{path}" for path in _NEEDED if not _exists(path)]:
        raise UnsupportedError(
            f"torch {torch.__version__} lacks {', '.join(missing)}, which fakeaccel relies on. "
            f"It is tested with torch {OLDEST} to {NEWEST_TESTED}"
        )


def _exists(path: str) -> bool:
    found: object = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found is not None
