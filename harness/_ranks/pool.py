"""Ranks as real processes, kept between tests because each takes seconds to start."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness._errors import HarnessError, RankCrashed, RankTimedOut
from harness._ranks.server import PROCESS_NAME, serve
from harness._ranks.watchdog import RANKS_FACTOR, timed_out, watchdog

if TYPE_CHECKING:
    from torch._C._distributed_c10d import TCPStore

_LOOPBACK = "127.0.0.1"
_GRACE = 1.0  # seconds to wait after one rank fails, in case another's crash is the cause
_RESET_LIMIT = 10.0


class RankPool:
    """Processes that run calls as the ranks of one job. They start when they are first needed.

    A new process calls `prepare()`. After a call has failed, each calls `reset(rank)`, and all are replaced
    if that raises. Both must pickle.
    """

    def __init__(self, prepare: Callable[[], None], reset: Callable[[int], None]) -> None:
        self._prepare, self._reset = prepare, reset
        self._ranks: list[_Rank] = []
        atexit.register(self.stop)

    def spawn(self, fn: Callable[..., object], args: tuple[object, ...], nprocs: int) -> list[object]:
        """Run `fn(rank, *args)` on `nprocs` ranks, and return the results in rank order."""
        if nprocs < 1:
            raise HarnessError(f"nprocs must be at least 1, not {nprocs}")
        call = pickle.dumps((fn, args))
        try:
            with watchdog.suspended():  # each rank has its own, which can show that rank's stack
                started = len(self._ranks)
                self._ranks.extend(_Rank(self._prepare) for _ in range(started, nprocs))
                _gather(self._ranks[started:])
                return _call(self._ranks[:nprocs], call, watchdog.limit * RANKS_FACTOR)
        except BaseException as error:
            if not (isinstance(error, Exception) and self._recover(self._ranks[:nprocs])):
                self.stop()
            raise

    def stop(self) -> None:
        """End the processes. The next call starts new ones."""
        ranks, self._ranks = self._ranks, []
        for rank in ranks:
            rank.stop()

    def _recover(self, ranks: Sequence[_Rank]) -> bool:
        """Make the ranks fit for another call, unless one is stuck, is dead, or cannot be reset."""
        if not all(rank.idle for rank in ranks):
            return False
        try:
            with watchdog.suspended():
                _call(ranks, pickle.dumps((self._reset, ())), _RESET_LIMIT)
        except Exception:
            return False
        return True


class _Rank:
    """The parent's end of one process."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        handle, name = tempfile.mkstemp(prefix="harness-rank-")
        os.close(handle)
        self.log = Path(name)
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=serve, args=(theirs, prepare, name), name=PROCESS_NAME, daemon=True
        )
        self.process.start()
        theirs.close()
        self.idle = False  # whether it has answered all that it was asked

    def receive(self, index: int) -> tuple[object, BaseException | None]:
        """A result, or the exception that took its place."""
        try:
            result, error, text = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            log = self.log.read_text(errors="replace")
            if timed_out(log):
                return None, RankTimedOut(f"rank {index} stopped answering\n{log}")
            return None, RankCrashed(f"rank {index} died with exit code {self.process.exitcode}\n{log}")
        self.idle = True
        if error is not None:
            error.__cause__ = _RemoteTraceback(f"on rank {index}\n{text}")
        return result, error

    def stop(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.join()
        self.log.unlink(missing_ok=True)


class _RemoteTraceback(Exception):
    pass


def _call(ranks: Sequence[_Rank], call: bytes, limit: float) -> list[object]:
    store = _open_store()
    for index, rank in enumerate(ranks):
        environment = {
            "RANK": index,
            "LOCAL_RANK": index,
            "WORLD_SIZE": len(ranks),
            "LOCAL_WORLD_SIZE": len(ranks),
            "MASTER_ADDR": _LOOPBACK,
            "MASTER_PORT": store.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,  # rank 0 joins our store, as it does torchrun's
        }
        rank.idle = False
        with contextlib.suppress(OSError):  # a dead rank is reported when its answer is read
            rank.pipe.send((index, environment, limit, call))
    return _gather(ranks)


def _open_store() -> TCPStore:
    """A store on a socket that is ours already, so that no other process can take the port first."""
    import torch
    import torch.distributed as dist

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(  # type: ignore[attr-defined]
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.9",  # on 2.7, that server cannot take a socket
    )


def _gather(ranks: Sequence[_Rank]) -> list[object]:
    waiting = {rank.pipe: index for index, rank in enumerate(ranks)}
    results: list[object] = [None] * len(ranks)
    errors: list[BaseException] = []
    deadline = None
    while waiting:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        if not (ready := multiprocessing.connection.wait(waiting, timeout)):
            break
        for pipe in ready:
            index = waiting.pop(pipe)  # type: ignore[call-overload]
            results[index], error = ranks[index].receive(index)
            if error is not None:
                errors.append(error)
                deadline = deadline or time.monotonic() + _GRACE
    if errors:
        raise next((error for error in errors if isinstance(error, (RankCrashed, RankTimedOut))), errors[0])
    return results
