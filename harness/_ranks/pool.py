"""Ranks as real processes, kept between tests because each takes seconds to start."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness._errors import HarnessError, RankCrashed, RankTimedOut, headline
from harness._ranks import watchdog as _watchdog

if TYPE_CHECKING:
    from harness._vendor.device import DeviceHarness
    from harness._vendor.targets import Address

_LOOPBACK = "127.0.0.1"
_GRACE = 1.0  # seconds that the others get, after one rank fails, to show a truer cause: a crash
_RESET_LIMIT = 10.0

in_rank = False  # whether this process is one of those ranks


class _Rank:
    """The parent's end of one process."""

    def __init__(self, address: Address) -> None:
        handle, name = tempfile.mkstemp(prefix="harness-rank-")
        os.close(handle)
        self.log = Path(name)
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, address, name), daemon=True)
        self.process.start()
        theirs.close()
        self.idle = False  # whether it has answered all that it was asked

    def receive(self, index: int) -> tuple[Any, BaseException | None]:
        """A result, or the exception that took its place."""
        try:
            result, error, text = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            log = self.log.read_text(errors="replace")
            if _watchdog.timed_out(log):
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


_pools: dict[type, list[_Rank]] = {}


def spawn(
    owner: type[DeviceHarness], fn: Callable[..., object], args: tuple[Any, ...], nprocs: int
) -> list[Any]:
    """Run `fn(rank, *args)` in processes that have loaded `owner`, and return the results in rank order."""
    from harness._vendor.targets import Address

    if nprocs < 1:
        raise HarnessError(f"nprocs must be at least 1, not {nprocs}")
    call = pickle.dumps((fn, args))
    pool = _pools.setdefault(owner, [])
    try:
        with _watchdog.suspended():  # each rank has its own, which can show that rank's stack
            started = len(pool)
            pool.extend(_Rank(Address.of(owner)) for _ in range(started, nprocs))
            _gather(pool[started:])
            return _call(pool[:nprocs], call, _watchdog.limit * _watchdog.RANKS_FACTOR)
    except BaseException as error:
        if not (isinstance(error, Exception) and _recover(pool[:nprocs], owner)):
            stop(owner)
        raise


def _recover(ranks: Sequence[_Rank], owner: type[DeviceHarness]) -> bool:
    """Make the ranks fit for another test, unless one is stuck, is dead, or has lost its device."""
    from harness._vendor.targets import Address

    if not all(rank.idle for rank in ranks):
        return False
    try:
        with _watchdog.suspended():
            _call(ranks, pickle.dumps((_reset, (Address.of(owner),))), _RESET_LIMIT)
    except Exception:
        return False
    return True


def _reset(rank: int, address: Address) -> None:
    import torch

    from harness._vendor.targets import load

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    harness = load(address.find())
    torch.ones(1, device=harness.device_type).cpu()
    harness.synchronize()


@atexit.register
def stop(*owners: type) -> None:
    """End the processes of these harness classes, or of all."""
    for owner in owners or list(_pools):
        for rank in _pools.pop(owner, []):
            rank.stop()


def _call(ranks: Sequence[_Rank], call: bytes, limit: float) -> list[Any]:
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


def _open_store() -> Any:
    """A store on a socket that is ours already, so that no other process can take the port first."""
    import torch.distributed as dist

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(  # type: ignore[attr-defined]
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _gather(ranks: Sequence[_Rank]) -> list[Any]:
    waiting = {rank.pipe: index for index, rank in enumerate(ranks)}
    results: list[Any] = [None] * len(ranks)
    errors: list[BaseException] = []
    deadline = None
    while waiting:
        patience = None if deadline is None else max(deadline - time.monotonic(), 0)
        if not (ready := multiprocessing.connection.wait(waiting, patience)):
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


def _serve(pipe: multiprocessing.connection.Connection, address: Address, log_path: str) -> None:
    from harness._vendor.targets import load

    global in_rank
    in_rank = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, args=(log_path,), daemon=True).start()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    faulthandler.enable(log)
    _watchdog.report_to(log)

    with _watchdog.watching(_watchdog.START_LIMIT):
        _answer(pipe, lambda: load(address.find()) and None)
    with contextlib.suppress(EOFError):
        while True:
            index, environment, _watchdog.limit, call = pipe.recv()
            os.environ.update({key: str(value) for key, value in environment.items()})
            with _watchdog.watching():
                _answer(pipe, _invoke, index, call)


def _invoke(rank: int, call: bytes) -> object:
    fn, args = pickle.loads(call)
    return fn(rank, *args)


def _answer(pipe: multiprocessing.connection.Connection, fn: Callable[..., object], *args: object) -> None:
    try:
        pipe.send((fn(*args), None, ""))
    except BaseException as error:
        pipe.send((None, _portable(error), traceback.format_exc()))


def _portable(error: BaseException) -> BaseException:
    """`error`, or a stand-in if it would not survive the pipe or would end the parent."""
    if type(error).__name__ == "Skipped":  # pytest's
        return unittest.SkipTest(str(error))
    with contextlib.suppress(Exception):
        if isinstance(copy := pickle.loads(pickle.dumps(error)), Exception):
            return copy
    return RuntimeError(headline(error))


def _follow_parent(log_path: str) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    Path(log_path).unlink(missing_ok=True)
    os._exit(1)
