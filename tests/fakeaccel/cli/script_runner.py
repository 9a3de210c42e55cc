"""Runs each folder's `job.py` in a fork of this process, which saves seconds of imports for each.

Under torchrun a fork is one rank's process, and otherwise it is `fakeaccel run --nproc 2`. It runs to
the very end, exit handlers and exit status included.
"""

import gc
import os
import sys
import types
from pathlib import Path

import torch  # noqa: F401

if "RANK" not in os.environ:
    import fakeaccel._cli.nproc.job

    fakeaccel.install()

gc.freeze()  # or each fork would spend its exit collecting torch's modules

for folder in map(Path, sys.argv[2:]):
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        folder.with_suffix(f".status{os.environ.get('RANK', '')}").write_text(str(status))
        continue
    os.dup2(os.open(folder.with_suffix(".out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.chdir(folder)
    os.environ["STORE"] = str(folder.with_suffix(".store"))
    if "RANK" not in os.environ:
        sys.exit(fakeaccel._cli.main(["run", "--nproc", "2", "job.py", sys.argv[1]]))
    sys.argv, sys.path[0] = ["job.py", sys.argv[1]], str(folder)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    sys.modules["__main__"].__file__ = str(folder / "job.py")
    exec(compile(Path("job.py").read_text(), folder / "job.py", "exec"), vars(sys.modules["__main__"]))
    break
