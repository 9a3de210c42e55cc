"""How the cost of a step grows with the length of a program, and that of a job with its ranks."""

import gc
import statistics
import sys
import time
import tracemalloc
from pathlib import Path

import torch
import torch.distributed as dist
from distributed import in_process

import fakeaccel

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.fakeaccel.long_programs import PROGRAMS

STEPS = 200, 2000
ROUNDS = 3


def seconds(function, *args):
    gc.collect()
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def peak_bytes(function, *args):
    """What Python and numpy allocate, which is all the bookkeeping and none of the tensors."""
    tracemalloc.start()
    function(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def run(step, count):
    for i in range(count):
        step(i)
    torch.hpu.synchronize()


def ddp(size):
    def train(rank):
        dist.init_process_group("hccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to("hpu"))
        for _ in range(2):
            model(torch.ones(4, 8, device="hpu")).sum().backward()
        dist.destroy_process_group()

    fakeaccel.spawn(train, nprocs=size)


def medians(measure, sizes):
    """The sizes take turns, so that a busy spell does not fall on one of them."""
    rounds = [[measure(size) for size in sizes] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def steps_row(name, program):
    run(program(5), 5)
    short, long = medians(lambda count: 1e6 * seconds(run, program(count), count) / count, STEPS)
    small, large = (peak_bytes(run, program(count), count) / count for count in STEPS)
    return (
        f"  {name.replace('_', ' '):52}{short:6.0f} and {long:4.0f} µs: {long / short:4.1f}"
        f"{small:8.0f} and {large:5.0f} bytes: {large / small:4.1f}"
    )


def ranks_row(name, job, sizes):
    job(2)
    small, large = medians(lambda size: seconds(job, size), sizes)
    ratio = (large / sizes[1]) / (small / sizes[0])
    return (
        f"  {f'{name} on {sizes[0]} and {sizes[1]:,} ranks':52}{small:6.2f} and {large:5.2f} s: {ratio:4.1f}"
    )


def main():
    fakeaccel.install()
    torch.set_num_threads(1)
    print(
        f"Growth: CPU time and memory of a step, at {STEPS[0]} and {STEPS[1]:,} steps, and ratios (target 2)"
    )
    for name, program in PROGRAMS.items():
        print(steps_row(name, program), flush=True)
    print("Growth: CPU time of a job, and the ratio for each rank (target 2)")
    print(ranks_row("two steps of DDP", ddp, (32, 256)), flush=True)
    print(ranks_row("one all_reduce", in_process, (128, 1024)))
