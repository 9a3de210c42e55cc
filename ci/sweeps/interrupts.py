"""Press Ctrl-C at random moments of a training loop and of a blocking call, and count the outcomes."""

import argparse
import collections
import os
import random
import signal
import sys
import time

import torch

import fakeaccel
from fakeaccel._identity import identity

PER_PROCESS = 10
PATIENCE_SECONDS = 10


def suffer(ready):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 1)).to(
        identity.name
    )
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(16, 8, device=identity.name)
    for turn in range(PER_PROCESS):
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            torch.set_grad_enabled(True)
            os.write(ready, b".")
            while time.monotonic() < deadline:
                time.sleep(PATIENCE_SECONDS if turn == PER_PROCESS - 1 else 0)
                model(batch)[0].sum().backward()
                optimizer.step()
        except KeyboardInterrupt:
            pass
        if time.monotonic() >= deadline:
            return 1
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--cuda", action="store_true", help="with the fake as CUDA")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    fakeaccel.install(cuda=options.cuda)
    torch.set_num_threads(1)
    torch.optim.Adam([torch.ones(1)]).zero_grad()  # its imports are slow, and a step would start CUDA
    moments, sent, outcomes = random.Random(0), 0, collections.Counter()
    while sent < options.count and not outcomes["another error"]:
        listen, ready = os.pipe()
        if not (child := os.fork()):
            try:
                os._exit(suffer(ready))
            finally:
                os._exit(2)
        os.close(ready)
        while os.read(listen, 1):
            time.sleep(moments.uniform(0.005, 0.04))
            os.kill(child, signal.SIGINT)
            sent += 1
        os.close(listen)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcomes[{0: "clean", 1: "lost", 2: "another error"}.get(code, "aborted")] += 1
    print(
        f"{sent} interrupts:",
        ", ".join(f"{outcomes[each]} {each}" for each in ("aborted", "lost", "another error")),
    )
    return int(set(+outcomes) != {"clean"})


if __name__ == "__main__":
    sys.exit(main())
