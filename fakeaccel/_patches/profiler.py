"""The profiler, which in-process ranks have to use in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fakeaccel._ranks.isolation import profiling
from fakeaccel._registry import Changes, patch


@patch("torch.autograd.profiler", "A process has one profiler, and crashes if two ranks use it at once.")
def one_profiler(module: Any, change: Changes) -> None:
    def exclusive(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.enabled:
                profiling.claim(self)
            try:
                return original(self, *args, **kwargs)
            finally:
                if self.enabled and original.__name__ == "__exit__":
                    profiling.release()

        return method

    # A schedule goes on to the later steps even when the first was refused.
    for name in ("_prepare_trace", "_start_trace", "__exit__"):
        change.replace(module.profile, name, exclusive(getattr(module.profile, name)))
