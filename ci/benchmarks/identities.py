"""The rows of the other parts as CUDA, beside the same rows as hpu. Two processes take turns."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from speed import TURN_SECONDS, spread
from startup import milliseconds

ROOT = Path(__file__).parents[2]
STEPS = 50


def rows(device):
    """By name, a function that prepares a row and returns its step."""
    import distributed
    import growth
    import workloads

    import fakeaccel

    def with_ranks(job, size):
        with fakeaccel.configure(profile="generic"):  # the ranks of these jobs share a device
            job(size)

    found = {
        name: functools.partial(make, device)
        for name, (make, _) in workloads.TIMED.items()
        if "gpt2" not in name or importlib.util.find_spec("transformers")
    }
    for name, program in growth.PROGRAMS.items():
        found[name.replace("_", " ")] = lambda program=program: lambda: growth.run(program(STEPS), STEPS)
    for name, job, sizes in (("all_reduce", distributed.in_process, (4, 64)), ("DDP", growth.ddp, (32,))):
        for size in sizes:
            found[f"{name} on {size} ranks"] = lambda pair=(job, size): functools.partial(with_ranks, *pair)
    return found


def serve(connection, root, cuda):
    sys.path[:0] = [os.path.join(root, "ci", "benchmarks"), root]
    import footprint
    import torch

    import fakeaccel

    fakeaccel.install(cuda=cuda)
    torch.set_num_threads(1)
    device = "cuda" if cuda else "hpu"
    connection.send(footprint.training_peak(device)[0])
    connection.send(list(found := rows(device)))
    prepared = functools.lru_cache(1)(lambda name: found[name]())
    while request := connection.recv():
        step, count = prepared(request[0]), request[1]
        start = time.process_time()
        for _ in range(count):
            step()
        connection.send((time.process_time() - start) / count)


@contextlib.contextmanager
def worker(root, cuda):
    context = multiprocessing.get_context("spawn")
    connection, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs, str(root), cuda), daemon=True).start()
    theirs.close()
    yield connection
    connection.send(None)


def seconds(connection, name, count):
    connection.send((name, count))
    return connection.recv()


def main(rounds=30):
    sys.path.insert(0, str(ROOT))
    from tests.as_cuda import translate

    os.environ.pop("FAKEACCEL", None)
    print(f"As CUDA, a multiple of the cost as hpu: the median and quartiles of {rounds} turns (target 1.1)")
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("tests", "ci/benchmarks"):
            shutil.copytree(ROOT / folder, Path(copy, folder), ignore=shutil.ignore_patterns("*.pyc"))
        translate(Path(copy).rglob("*.py"))
        with worker(ROOT, False) as hpu, worker(copy, True) as cuda:
            print(f"  {'peak resident memory':56}{cuda.recv() / hpu.recv():.2f}")
            for name, _ in zip(hpu.recv(), cuda.recv(), strict=True):
                seconds(cuda, name, 2), seconds(hpu, name, 2)
                count = max(1, int(TURN_SECONDS / seconds(hpu, name, 1)))
                ratios = [seconds(cuda, name, count) / seconds(hpu, name, count) for _ in range(rounds)]
                print(f"  {name:56}{spread(ratios)}", flush=True)
    install = functools.partial(milliseconds, "import torch")
    times = [
        [install(f"import fakeaccel; fakeaccel.install(cuda={each})") for each in (True, False)]
        for _ in range(5)
    ]
    print(f"  {'install(), the median of 5':56}{statistics.median(a / b for a, b in times):.2f}")
