"""Plant each defect in a fork of one process, and run the quick level there until a test fails."""

from __future__ import annotations

import argparse
import fnmatch
import gc
import multiprocessing
import sys
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from harness._errors import headline
from harness._run import torch_faults
from harness._testing.entry import Entry
from harness._testing.execute import execute
from harness._vendor.device import DeviceHarness
from harness._vendor.targets import load_target

_PATIENCE = 120  # seconds for one test


def _work(
    device: DeviceHarness, plant: Callable[[], None], entries: Sequence[Entry], pipe: Connection
) -> None:
    warnings.simplefilter("ignore")  # overriding a kernel warns
    plant()
    pipe.send("planted")
    for entry in entries:
        try:
            execute(device, entry)
            pipe.send(None)
        except unittest.SkipTest:
            pipe.send(None)
        except Exception as error:
            pipe.send(None if torch_faults.explain(entry.id, error) else headline(error))


def failures(
    device: DeviceHarness, plant: Callable[[], None], entries: Sequence[Entry]
) -> Iterator[tuple[Entry, str]]:
    """The tests that fail once `plant` has run, up to the first that kills or hangs the process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(device, plant, entries, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()  # a defect that cannot be planted must not count as caught
        for entry in entries:
            try:
                message = ours.recv() if ours.poll(_PATIENCE) else "timed out"
            except EOFError:
                message = "crashed"
            if message:
                yield entry, message
            if message in ("timed out", "crashed"):
                return
    finally:
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/mutants", description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["*"], help="patterns of the mutants' names; default: all"
    )
    parser.add_argument(
        "--likely", action="store_true", help="give up after the tests of the defect's subject"
    )
    parser.add_argument("--control", action="store_true", help="run a correct device that rounds otherwise")
    parser.add_argument("--level", choices=["quick", "full"], default="quick", help="for the control")
    arguments = parser.parse_args()

    device = load_target("hpu")

    from harness._run.catalog import at_level, catalog

    everything = catalog(device)
    quick = at_level(everything, "quick")

    from ci.mutation import controls, kernels, runtime  # noqa: F401 (they register themselves)
    from ci.mutation.planting import MUTANTS

    gc.freeze()
    if arguments.control:
        false_alarms = 0
        for entry, message in failures(
            device, controls.round_otherwise, at_level(everything, arguments.level)
        ):
            print(f"FALSE ALARM  {entry.id}: {message}", flush=True)
            false_alarms += 1
        print(f"{false_alarms} false alarms")
        return 1 if false_alarms else 0

    chosen = [name for name in MUTANTS if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.names)]
    caught = 0
    for name in chosen:
        area, likely, plant = MUTANTS[name]
        ordered = [entry for entry in quick if fnmatch.fnmatch(entry.id, likely)]
        ordered += (
            [] if arguments.likely else [entry for entry in quick if not fnmatch.fnmatch(entry.id, likely)]
        )
        verdict = "SURVIVED"
        for entry, message in failures(device, plant, ordered):
            if not any(failures(device, lambda: None, [entry])):  # or it fails without the defect too
                verdict, caught = f"caught by {entry.id}: {message[:70]}", caught + 1
                break
        print(f"{area:14}{name}\n{'':14}  {verdict}", flush=True)
    print(f"{caught} of {len(chosen)} mutants caught by the quick level")
    return 0 if chosen and caught == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
