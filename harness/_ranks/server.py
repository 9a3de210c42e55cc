"""What the process of a rank runs: it answers its parent's calls until the pipe closes."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import unittest
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from harness._errors import headline, text_of, trace
from harness._ranks.watchdog import START_LIMIT, watchdog

PROCESS_NAME = "harness-rank"

_retired: list[object] = []


def in_rank() -> bool:
    """Whether this process is a rank of a pool."""
    return multiprocessing.current_process().name == PROCESS_NAME


def destroy_groups() -> None:
    """`dist.destroy_process_group()`, without a deadlock of older torch.

    On 2.7, gloo's destructor holds the GIL while it joins a thread that may need the GIL to free a tensor.
    So the groups are kept until the next call, when their threads have long been idle.
    """
    import torch

    if torch.__version__ < "2.13":
        _retired[:] = torch.distributed.distributed_c10d._world.pg_map
    torch.distributed.destroy_process_group()


def serve(pipe: Connection, prepare: Callable[[], None], log_path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(log_path,), daemon=True).start()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    faulthandler.enable(log)
    watchdog.report_to(log)

    with watchdog.watching(START_LIMIT):
        _answer(pipe, prepare)
    with contextlib.suppress(EOFError):
        while True:
            index, environment, watchdog.limit, call = pipe.recv()
            os.environ.update({key: str(value) for key, value in environment.items()})
            with watchdog.watching():
                _answer(pipe, _invoke, index, call)


def _invoke(rank: int, call: bytes) -> object:
    fn, args = pickle.loads(call)
    return fn(rank, *args)


def _answer(pipe: Connection, fn: Callable[..., object], *args: object) -> None:
    try:
        pipe.send((fn(*args), None, ""))
    except BaseException as error:
        pipe.send((None, _picklable(error), trace(error)))


def _picklable(error: BaseException) -> BaseException:
    """`error`, or a stand-in if it would not survive the pipe or would end the parent."""
    if type(error).__name__ == "Skipped":  # pytest's
        return unittest.SkipTest(text_of(error))
    with contextlib.suppress(Exception):
        if isinstance(copy := pickle.loads(pickle.dumps(error)), Exception):
            return copy
    return RuntimeError(headline(error))


def _exit_with_parent(log_path: str) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    Path(log_path).unlink(missing_ok=True)
    os._exit(1)
