"""Scripts for two ranks, each of which depends on something that a process owns.

A script's name is that of a patch that it needs, and may go on after a dash. Each starts with
`PREAMBLE`, and has `LIBRARY` beside it. What it prints and writes must not depend on timing.
"""

PREAMBLE = """\
import os, sys, time, torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])


def say(*words):
    sys.stdout.write(" ".join(map(str, (RANK, *words))) + "\\n")  # in one write, so that lines stay whole


def meet():
    if not dist.is_initialized():
        dist.init_process_group("gloo", init_method="file://" + STORE, rank=RANK, world_size=2)
    dist.barrier()


STORE = os.environ["STORE"]
"""

LIBRARY = """\
import dataclasses, logging, os, __main__

RANK = int(os.environ["RANK"])
seen = []
log = logging.getLogger(__name__)
__main__.meet()


@dataclasses.dataclass
class Config:
    rank: int
"""

SCRIPTS = {
    "script_surroundings": """
        names = ["ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE", "TORCHELASTIC_MAX_RESTARTS"]
        say(sys.argv, os.path.isabs(__file__), [os.environ[name] for name in names], torch.get_num_threads())
        say(sys.stdout.write_through, "TORCHELASTIC_ERROR_FILE" in os.environ, dist.is_torchelastic_launched())
        torch.set_num_threads(2 + RANK)
        if RANK:
            sys.stdout.close()
        meet()
        RANK or say(torch.get_num_threads())
    """,
    "main_thread_of_each_rank": """
        import asyncio, threading
        say(threading.current_thread() is threading.main_thread(), threading.current_thread().name)
        say(asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "done")))

        def watch(main):
            while main.is_alive():
                time.sleep(0.01)
            say("the script has ended")

        threading.Thread(target=watch, args=[threading.main_thread()]).start()
    """,
    "modules_of_each_rank": """
        import io, pickle, threading, library
        library.seen.append(RANK)
        meet()
        say(library.RANK, library.seen)
        torch.serialization.add_safe_globals([library.Config])
        meet()
        torch.save(library.Config(0), buffer := io.BytesIO()), buffer.seek(0)
        say(torch.load(buffer) == library.Config(0))

        class State:
            pass

        def save():  # while the other rank runs
            while not os.path.exists("go"):
                time.sleep(0.01)
            say(pickle.loads(pickle.dumps([library.Config(0), State()]))[0] == library.Config(0))
            open("saved", "w").close()

        if RANK == 0:
            threading.Thread(target=save, daemon=True).start()
        meet()
        if RANK == 1:
            time.sleep(0)
            open("go", "w").close()
            for _ in range(500):
                os.path.exists("saved") or time.sleep(0.01)
        meet()
    """,
    "os_state_of_each_rank": """
        os.mkdir(f"run{RANK}"), os.chdir(f"run{RANK}"), os.umask(0o077 if RANK else 0o022)
        if RANK:
            os.dup2(os.open("stdout.txt", os.O_WRONLY | os.O_CREAT), 1)
        meet()
        with open("result.txt", "w") as file:
            say(oct(os.stat(file.name).st_mode))
        os.system("echo from a child of $RANK")
    """,
    "logging_of_each_rank": """
        import logging, logging.config, logging.handlers, library
        logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
        logging.basicConfig(filename=f"{RANK}.log", filemode="w", level="WARNING" if RANK else "INFO")
        target = logging.FileHandler(f"late{RANK}.log")
        library.log.addHandler(logging.handlers.MemoryHandler(100, target=target))
        meet()
        library.log.info("info of %d", RANK), library.log.warning("warning of %d", RANK)
        RANK or logging.disable()
        meet()
        library.log.warning("last of %d", RANK)
    """,
    "script_globals": """
        import multiprocessing
        multiprocessing.set_start_method("forkserver")
        multiprocessing.set_forkserver_preload([])
        torch.set_printoptions(precision=1 + RANK)
        meet()
        say(torch.tensor(1 / 3))
        del globals()["__file__"]  # or the child would spend seconds on importing torch
        (child := multiprocessing.Process(target=os.system, args=["echo a child of $RANK"])).start()
        child.join()
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True)).start()
        meet()
        say(multiprocessing.active_children() == [child])
        meet()
    """,
    "filters_of_each_rank": """
        import warnings
        warnings.simplefilter("error" if RANK else "ignore")
        meet()
        try:
            warnings.warn("careful")
        except UserWarning:
            say("raised")
    """,
    "interop_threads_of_each_rank": """
        torch.set_num_interop_threads(3 + RANK)
        meet()
        say(torch.get_num_interop_threads())
        try:
            torch.set_num_interop_threads(1)
        except RuntimeError as error:
            say(error)
    """,
    "operators_of_each_rank": """
        @torch.library.custom_op("mine::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x * (2 + RANK)

        @torch.library.custom_op("mine::fill", mutates_args=["x"])
        def fill(x: torch.Tensor) -> None:
            x.detach().numpy()[:] = RANK

        library = torch.library.Library("theirs", "DEF")
        library.define("shift(Tensor x) -> Tensor")
        library.impl("shift", lambda x: x + RANK, "CPU", allow_override=False)
        torch.library.register_fake("theirs::shift", lambda x: x.new_empty(1 + RANK))
        meet()
        torch.library.register_autograd("mine::scale", lambda context, grad: grad * (5 + RANK))
        meet()
        scale.register_fake(torch.empty_like)
        say(torch.compile(lambda x: scale(x) + 1, backend="eager", fullgraph=True)(torch.ones(1)))
        x, y = torch.ones(1, requires_grad=True), torch.ones(1)
        scale(x).backward(), fill(y)
        say(scale(x).item(), x.grad, y, y._version, torch.ops.theirs.shift(y), torch.ops.theirs.shift(y.to("meta")))
        try:
            library.define("shift(Tensor x) -> Tensor")
        except RuntimeError as error:
            say("multiple times" in str(error))
        RANK or library._destroy()
        meet()
        RANK and say(torch.ops.theirs.shift(y))
    """,
    "exit_handlers_of_each_rank": """
        import atexit, pickle, threading

        class State:
            pass

        meet()
        atexit.register(dist.destroy_process_group)
        atexit.register(lambda: say(os.environ["RANK"], len(pickle.dumps(State())), done, meet()))
        atexit.register(lambda: 1 / 0)
        atexit.unregister(atexit.register(say, "never"))
        done = []
        threading.Thread(target=lambda: time.sleep(0.1) or done.append(1)).start()
    """,
    "finalize_modules": """
        import gzip, weakref, library

        class Trainer:
            def __init__(self):
                self.log, self.cycle = open(f"trainer{RANK}.txt", "w"), self

        class Last:
            def __del__(self):
                say("finalized", os.environ["RANK"])

        log, trainer, last = open(f"{RANK}.txt", "w"), Trainer(), Last()
        weakref.finalize(trainer, lambda: say("called back", os.environ["RANK"]))
        library.packed = gzip.GzipFile(f"{RANK}.gz", "w", mtime=0)
        print("loss", file=log), print("step", file=trainer.log), library.packed.write(b"weights")
    """,
    "exit_of_each_rank": """
        import atexit, threading
        atexit.register(say, "at exit")
        log = open(f"{RANK}.txt", "w")
        log.write("buffered")
        try:
            if RANK == 0:
                threading.Thread(target=time.sleep, args=[600]).start()
                say("leaving"), os._exit(0)
        finally:
            say("finally")
    """,
    "exit_of_each_rank-fork": """
        if (child := os.fork()) == 0:
            os._exit(3) if RANK else sys.exit(4)
        say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """,
    "exit_of_each_rank-failure": """
        sys.exit(5) if RANK else os._exit(0)
    """,
    "script_surroundings-excepthook": """
        import atexit
        if RANK:
            log = open("log.txt", "w")
            sys.excepthook = lambda kind, error, _: print(repr(error), file=log)
            atexit.register(say, "at exit")
            raise ValueError("the end")
    """,
    "own_signals_of_each_rank": """
        import signal
        handler = lambda *_: say("preempted")
        signal.signal(signal.SIGUSR1, handler)
        meet()
        say(signal.getsignal(signal.SIGUSR1) is handler)
        os.kill(os.getpid(), signal.SIGUSR1) if RANK else None
        meet()
    """,
    "own_signals_of_each_rank-killed": """
        import signal
        RANK and signal.raise_signal(signal.SIGKILL)
    """,
    "alarm_of_each_rank": """
        import signal
        rung = []
        signal.signal(signal.SIGALRM, lambda *_: rung.append(1))
        say(signal.alarm(1000))
        meet()
        signal.alarm(0) if RANK else signal.setitimer(signal.ITIMER_REAL, 0.05)
        while not (RANK or rung):
            time.sleep(0.01)
        meet()
        say(rung)
    """,
    "socket_waits": """
        import socket
        if RANK == 0:
            server = socket.create_server(("127.0.0.1", 0))
        meet()
        dist.broadcast_object_list(address := [None if RANK else server.getsockname()])
        if RANK:
            time.sleep(0), socket.create_connection(address[0]).sendall(b"x")
        else:
            say(server.accept()[0].recv(1))
    """,
    "file_lock_waits": """
        import fcntl
        with open("shared.txt", "a") as file:
            RANK or fcntl.flock(file, fcntl.LOCK_EX)
            meet()
            fcntl.flock(file, fcntl.LOCK_EX) if RANK else [time.sleep(0.01) for _ in range(3)]
            print(RANK, file=file)
    """,
}
