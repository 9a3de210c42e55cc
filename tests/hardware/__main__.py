"""Ask a GPU and the fake the same questions, and print where they disagree.

With a GPU, this records its answers first. Without one, it compares with the committed recording.
"""

from __future__ import annotations

import argparse
import collections
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tests.hardware import comparison, pool, probes, recording, targets

_NEW_RECORDING = Path("build/hardware")


def _apart(function: Callable[..., Any], *args: object) -> Any:
    """Call in a child, since a process that has started CUDA cannot fork workers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function, *args).result()


def _cuda() -> targets.Target:
    torch.set_num_threads(1)
    return targets.Cuda()


def _fake() -> targets.Target:
    import fakeaccel

    torch.set_num_threads(1)
    fakeaccel.install(profile="cuda")
    return targets.Fake()


def _tasks(subjects: list[str], pattern: str) -> list[pool.Task]:
    every = [(subject, name) for subject in subjects for name in probes.names(subject)]
    return [task for task in every if re.search(pattern, "/".join(task))]


def record(folder: Path, tasks: list[pool.Task], workers: int) -> None:
    recording.write_about(folder, _apart(recording.describe_gpu))
    answers: dict[str, recording.Answers] = collections.defaultdict(dict)
    try:
        for (subject, probe), answered in pool.run(tasks, _cuda, workers):
            answers[subject][probe] = answered
    finally:
        for subject, each in answers.items():
            recording.write(folder, subject, each)


def compare(folder: Path, tasks: list[pool.Task], workers: int, *, show_known: bool) -> int:
    """Print each new disagreement and a table of counts. Returns how many things need attention."""
    about = recording.read_about(folder)
    print(f"{about['gpu']} with torch {about['torch']}, against the fake with torch {torch.__version__}")
    subjects = [each for each in probes.SUBJECTS if (folder / f"{each}.json").exists()]
    recorded = {subject: recording.read(folder, subject) for subject in subjects}
    tasks = [(subject, probe) for subject, probe in tasks if probe in recorded.get(subject, ())]
    if not tasks:
        print(f"{folder} holds none of the chosen probes")
        return 1
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    open_gaps = set()
    for (subject, probe), fake in pool.run(tasks, _fake, workers):
        gpu = recorded[subject][probe]
        counts[subject]["compared"] += len(comparison.comparable(gpu, fake))
        for found in comparison.disagreements(subject, probe, gpu, fake):
            gap = comparison.gap_of(found)
            open_gaps.add(gap)
            counts[subject].update([found.kind] if gap else [found.kind, "new"])
            if gap is None:
                print(found, flush=True)
            elif show_known:
                print(f"{found}\n    known: {gap.reason}", flush=True)
    columns = ("compared", comparison.FALSE_ALARM, comparison.MISS, comparison.DIFFERENCE, "new")
    print(f"{'subject':16}", *(f"{column:>12}" for column in columns))
    for subject in filter(counts.__contains__, subjects):
        print(f"{subject:16}", *(f"{counts[subject][column]:12}" for column in columns))
    closed = []
    if folder == recording.COMMITTED and len(tasks) == sum(map(len, recorded.values())):
        closed = [gap for gap in comparison.known_gaps() if gap not in open_gaps]
    for gap in closed:
        print(f"No {gap.kind} matches {gap.pattern!r} any more: remove it from tests/hardware/gaps.toml.")
    return len(closed) + sum(each["new"] for each in counts.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/hardware", description=__doc__)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=", ".join(probes.SUBJECTS))
    parser.add_argument("-k", default="", metavar="REGEX", help="only the probes whose subject/name matches")
    parser.add_argument("-n", type=int, default=min(os.cpu_count() or 1, 8), help="worker processes")
    parser.add_argument("--known", action="store_true", help="print the known gaps too")
    step = parser.add_mutually_exclusive_group()
    step.add_argument("--record", type=Path, metavar="FOLDER", help="only record, which needs no fake")
    step.add_argument("--compare", type=Path, metavar="FOLDER", help="only compare, with this recording")
    options = parser.parse_args()
    if unknown := set(options.subjects) - set(probes.SUBJECTS):
        parser.error(f"unknown subject {min(unknown)!r}: choose from {', '.join(probes.SUBJECTS)}")
    if options.n < 1:
        parser.error("-n must be at least 1")
    has_gpu = _apart(torch.cuda.is_available)
    if options.record and not has_gpu:
        parser.error(f"--record needs a CUDA device, and torch {torch.__version__} sees none")
    folder = options.compare or options.record or (_NEW_RECORDING if has_gpu else recording.COMMITTED)
    if (options.compare or not has_gpu) and not (folder / "about.json").exists():
        parser.error(f"{folder} holds no recording: make one with --record, on a machine with a GPU")

    tasks = _apart(_tasks, options.subjects or list(probes.SUBJECTS), options.k)
    if has_gpu and not options.compare:
        record(folder, tasks, options.n)
        print(f"Recorded {len(tasks)} probes in {folder}")
    if options.record:
        return 0
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch has room for one accelerator
    return 1 if compare(folder, tasks, options.n, show_known=options.known) else 0


if __name__ == "__main__":
    sys.exit(main())
