"""Where transformers would take what only a real GPU can run."""

from __future__ import annotations

import os
from typing import Any

from fakeaccel._registry import Changes, patch


@patch("os", "Seeing a GPU, transformers would fetch kernels that are compiled for one.", only="CUDA")
def cuda_hub_kernels(module: Any, change: Changes) -> None:
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    change.note("os.environ['USE_HUB_KERNELS']")
