"""What the package adds to a program's start, each measured inside a fresh interpreter."""

import os
import statistics
import subprocess
import sys

# By name: the set-up, what is timed, and the target in milliseconds.
CASES = {
    "install(), after import torch": ("import torch", "import fakeaccel; fakeaccel.install()", 300),
    "unused, added to import torch": ("import os", "import fakeaccel._boot; fakeaccel._boot.autoload()", 10),
    "unused, added to pytest's start": ("import pytest", "import fakeaccel._pytest.plugin", 10),
}


def milliseconds(setup, statement):
    source = f"import time; {setup}; t = time.process_time(); {statement}; print(time.process_time() - t)"
    environment = {key: value for key, value in os.environ.items() if key != "FAKEACCEL"}
    return 1000 * float(subprocess.check_output([sys.executable, "-c", source], env=environment))


def main():
    print("Start-up, the median of 5 runs")
    for name, (setup, statement, target) in CASES.items():
        median = statistics.median(milliseconds(setup, statement) for _ in range(5))
        print(f"  {name:34}{median:6.1f} ms (target {target})", flush=True)
