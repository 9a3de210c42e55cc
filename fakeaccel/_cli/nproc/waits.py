"""Sockets and file locks, through which the processes of a script may wait for each other."""

from __future__ import annotations

import functools
import select
import socket
from collections.abc import Callable
from typing import Any

from fakeaccel._cli.nproc.modules import WHEN
from fakeaccel._ranks.isolation.sleep import plain_sleep
from fakeaccel._ranks.isolation.stdlib_waits import turn_taker
from fakeaccel._ranks.scheduler import Job
from fakeaccel._ranks.waiting import idle
from fakeaccel._registry import Changes, Scope, patch

_BLOCKS = "would keep the others from running"
# The methods that wait for input, and the position of their flags.
_RECEIVERS = {"accept": 0, "recv": 1, "recvfrom": 1, "recv_into": 2, "recvfrom_into": 2}


def _receive(
    original: Callable[..., Any], flags_at: int, sock: socket.socket, *args: Any, **kwargs: Any
) -> Any:
    flags = args[flags_at] if len(args) > flags_at else kwargs.get("flags", 0)
    if (
        (task := turn_taker())
        and sock.gettimeout() != 0
        and sock.fileno() >= 0
        and not flags & socket.MSG_DONTWAIT
    ):
        (poll := select.poll()).register(sock, select.POLLIN)
        if not idle(
            task, lambda seconds: bool(poll.poll(seconds * 1000)), sock.gettimeout(), "a socket", outside=True
        ):
            raise TimeoutError("timed out")
    return original(sock, *args, **kwargs)


@patch("socket", f"A rank that waits for a socket {_BLOCKS}.", scope=Scope.JOB, when=WHEN)
def socket_waits(module: Any, change: Changes, job: Job) -> None:
    for name, flags_at in _RECEIVERS.items():
        receive = functools.partial(_receive, getattr(module.socket, name), flags_at)
        change.replace(
            module.socket, name, lambda *args, _receive=receive, **kwargs: _receive(*args, **kwargs)
        )


@patch("fcntl", f"A rank that waits for a file's lock {_BLOCKS}.", scope=Scope.JOB, when=WHEN)
def file_lock_waits(module: Any, change: Changes, job: Job) -> None:
    original = module.flock

    def flock(file: object, operation: int, /) -> None:
        def attempt(seconds: float) -> bool:
            try:
                original(file, operation | module.LOCK_NB)
            except BlockingIOError:
                plain_sleep(seconds)
                return False
            return True

        if (task := turn_taker()) and not operation & module.LOCK_NB:
            idle(task, attempt, None, "a file's lock", outside=True)
        else:
            original(file, operation)

    change.replace(module, "flock", flock)
