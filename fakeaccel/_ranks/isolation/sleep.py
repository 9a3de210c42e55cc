"""`time.sleep`, in a form that lets other ranks run: a rank that sleeps may be polling for one."""

from __future__ import annotations

import gc
import time
import types
from typing import Any

from fakeaccel._bridge.builtins import Builtin
from fakeaccel._ranks.isolation.stdlib_waits import turn_taker
from fakeaccel._registry import Changes, patch

_NAP = 0.05  # seconds for which a sleeping rank may miss that the job has failed

# The original, for waits that keep their turn. As a global, `imported_sleep` would replace it.
plain_sleep = types.MethodType(lambda function, seconds: function(seconds), time.sleep)


def _sleep(seconds: float, /) -> None:
    if (task := turn_taker()) is None or not isinstance(seconds, int | float) or not seconds >= 0:
        plain_sleep(seconds)
        return
    end = time.monotonic() + seconds
    task.rank.job.pause(task)
    while (left := end - time.monotonic()) > 0:
        plain_sleep(min(left, _NAP))
        task.rank.job.check(task)


_STAND_IN = Builtin(time.sleep, _sleep)


@patch("time", "A rank that polls for another would spin for ever. Outside a rank it sleeps as before.")
def yielding_sleep(module: Any, change: Changes) -> None:
    if module.sleep is plain_sleep.__self__:  # or else the user has put a mock there
        change.replace(module, "sleep", _STAND_IN)


@patch("time", "`from time import sleep` may have run before the install.", when="at the first job")
def imported_sleep(module: Any, change: Changes) -> None:
    for holder in gc.get_referrers(plain_sleep.__self__):
        if type(holder) is types.CellType:
            holder.cell_contents = _STAND_IN
        elif type(holder) is dict and "__builtins__" in holder:
            for name, value in list(holder.items()):
                if value is plain_sleep.__self__:
                    holder[name] = _STAND_IN
                    change.note(f"{holder.get('__name__')}.{name}")
    change.note("the closures that hold the original")
