"""What `--keep-going` costs: time on a clean program, and memory for a finding that repeats."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads
from speed import TURN_SECONDS, spread

REPEATS = 1_000_000
PROGRAM = """
import fakeaccel, resource, sys, torch
loss = torch.ones((), device=torch.accelerator.current_accelerator())
with fakeaccel.forbid_sync():
    for _ in range(int(sys.argv[1])):
        loss.item()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def seconds(step, count):
    start = time.process_time()
    for _ in range(count):
        step()
    return time.process_time() - start


def print_ratios(rounds):
    import torch

    import fakeaccel

    fakeaccel.install()
    torch.set_num_threads(1)
    for name, (make, _) in workloads.TIMED.items():
        if "gpt2" in name:
            continue
        step = make(torch.accelerator.current_accelerator())
        seconds(step, 3)
        count, ratios = max(1, int(3 * TURN_SECONDS / seconds(step, 3))), []
        for _ in range(rounds):
            fakeaccel.install(keep_going=False)
            plain = seconds(step, count)
            fakeaccel.install(keep_going=True)
            with fakeaccel.collect():
                ratios.append(seconds(step, count) / plain)
        print(f"  {name:40}{spread(ratios)}", flush=True)


def peak_kib(repeats):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(PROGRAM)
        command = [sys.executable, "-m", "fakeaccel", "run", "--keep-going", "--report=found.json"]
        result = subprocess.run([*command, "job.py", str(repeats)], cwd=folder, capture_output=True)
        [finding] = json.loads(Path(folder, "found.json").read_text())["findings"]
        assert finding["count"] == repeats
        return int(result.stdout)


def main(rounds=30):
    print(
        f"Collecting, as a multiple of not: the median and quartiles of {rounds} turns (target 1.05)",
        flush=True,
    )
    subprocess.run([sys.executable, __file__, str(rounds)], check=True)
    once, often = peak_kib(1), peak_kib(REPEATS)
    print(
        f"Peak resident memory with {REPEATS:,} repeats of a finding: {often / once:.3f} times that with one"
    )


if __name__ == "__main__":
    print_ratios(int(sys.argv[1]))
