"""For each patch of `--nproc`, a script that works only with it."""

import contextlib
import io
import os
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest

from fakeaccel._cli import main
from tests.fakeaccel.patches.probing import in_child

_PREAMBLE = "import os, signal, sys, time, torch\nRANK = int(os.environ['RANK'])\n"


def _run(source, *options, library=""):
    """The words that a script prints as two ranks, followed by those in its `log`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        os.chdir(folder)
        Path("job.py").write_text(_PREAMBLE + textwrap.dedent(source))
        Path("library.py").write_text(library)
        Path("log").touch()
        assert main(["run", "--nproc", "2", *options, "job.py"]) == 0
        return (output.getvalue() + Path("log").read_text()).split()


def script_surroundings():
    assert _run("print(os.environ['ROLE_RANK'])") == ["0", "1"]


def labelled_output():
    assert _run("print('here')", "--label") == ["[rank0]:", "here", "[rank1]:", "here"]


def main_thread_of_each_rank():
    assert (
        _run("import threading; print(threading.main_thread() is threading.current_thread())") == ["True"] * 2
    )


def modules_of_each_rank():
    assert _run("import library", library="print('imported')") == ["imported"] * 2


def os_state_of_each_rank():
    assert _run("print(os.path.exists('log')); os.chdir('..')") == ["True"] * 2


def logging_of_each_rank():
    source = (
        "import logging; logging.basicConfig(stream=sys.stdout, format=f'{RANK}%(msg)s'); logging.error('')"
    )
    assert _run(source) == ["0", "1"]


def script_globals():
    assert _run("torch.multiprocessing.set_start_method('spawn'); print(RANK)") == ["0", "1"]


def filters_of_each_rank():
    assert _run(
        "import warnings; warnings.warn('') if RANK else warnings.simplefilter('error'); print(RANK)"
    ) == ["0", "1"]


def interop_threads_of_each_rank():
    assert _run("torch.set_num_interop_threads(1); print(RANK)") == ["0", "1"]


def operators_of_each_rank():
    assert _run("torch.library.define('mine::op', '() -> ()'); print(RANK)") == ["0", "1"]


def exit_handlers_of_each_rank():
    assert _run("import atexit; atexit.register(print, RANK)") == ["0", "1"]


def finalize_modules():
    assert _run(
        "sys.__dict__.setdefault('logs', []).append(log := open('log', 'a')); print(RANK, file=log)"
    ) == ["0", "1"]


def finalizers_of_each_rank():
    source = """
        import weakref
        sys.__dict__.setdefault("kept", []).append(model := torch.nn.Identity())
        weakref.finalize(model, print, RANK)
    """
    assert _run(source) == ["0", "1"]


def frozen_heap():
    assert _run("import gc; print(any(each is vars(torch) for each in gc.get_objects()))") == ["False"] * 2


def children_of_each_rank():
    source = """
        import multiprocessing
        print(len(multiprocessing.active_children()))
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[1]).start()
    """
    assert _run(source) == ["0", "0"]


def safe_globals_of_each_rank():
    source = """
        class Config:
            pass

        torch.serialization.add_safe_globals([Config])
        time.sleep(0)
        torch.save(Config(), "config.pt")
        print(type(torch.load("config.pt")) is Config)
    """
    assert _run(source) == ["True"] * 2


def exit_of_each_rank():
    assert not in_child(lambda: _run("os._exit(RANK)"))


def exit_without_joining():
    def leave():
        with pytest.raises(SystemExit):
            _run("import threading; threading.Thread(target=time.sleep, args=[1]).start(); os._exit(1)")
        threading._shutdown()
        return True

    assert not in_child(leave)  # it has ended with the rank's status, and has not come back from the join


def own_signals_of_each_rank():
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: print(RANK))
        RANK and os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.2)
    """
    assert _run(source) == ["1"]


def alarm_of_each_rank():
    assert _run("print(signal.alarm(100))") == ["0", "0"]


def socket_waits():
    source = """
        import socket
        if RANK:
            sys.pair[1].send(b"x")
        else:
            sys.pair = socket.socketpair()
            sys.pair[0].settimeout(2)
            print(sys.pair[0].recv(1).decode())
    """
    assert _run(source) == ["x"]


def file_lock_waits():
    source = """
        import fcntl, threading
        with open("log") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(RANK)
            if RANK == 0:
                (rescue := threading.Timer(2, fcntl.flock, [file, fcntl.LOCK_UN])).start()
                time.sleep(0)
                rescue.cancel()
                print("released")
    """
    assert _run(source) == ["0", "released", "1"]
