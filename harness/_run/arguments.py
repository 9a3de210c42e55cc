"""The options of each command."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

from harness._ranks.watchdog import DEFAULT_LIMIT
from harness._run.options import LEVELS
from harness._vendor.form_names import FORMS, PLAIN

_MAX_DEFAULT_WORKERS = 4  # each holds a context on the device
_MAX_WORKERS = 32  # or twice the cores, if that is more: each imports torch, and takes about 0.7 GB


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(prog="python -m harness", description="Test a PyTorch device against CPU.")
    commands = main.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    _add_run(command("run", "run the suites on a device"))

    repro = command(
        "repro", "print a script that fails as one test does, and needs only torch and your package"
    )
    _add_target(repro)
    repro.add_argument("id", metavar="ID", help="the id of a test that fails")
    repro.add_argument("--level", choices=LEVELS, default="quick", help="that of the run; default: quick")
    repro.add_argument(
        "--form", metavar="FORM", choices=[PLAIN, *FORMS], help="show the failure of this form"
    )

    compare = command("compare", "say what broke and what was mended between two reports")
    compare.add_argument("old", metavar="OLD", type=Path, help="the earlier JSON report")
    compare.add_argument("new", metavar="NEW", type=Path, help="the later one")

    merge = command("merge", "make one report from those of a run's shards")
    merge.add_argument("reports", metavar="FILE", type=Path, nargs="+", help="a JSON report")
    _add_reports(merge)

    _add_target(command("coverage", "list the ops that are native, composite, left to a fallback or missing"))
    return main


def _add_target(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "target", metavar="TARGET", help="module:Class, file.py:Class, or a name: cpu, cuda, xpu, mps, hpu"
    )
    command.add_argument(
        "--timeout",
        metavar="S",
        type=_seconds,
        default=DEFAULT_LIMIT,
        help="for one test; default: %(default)g",
    )


def _add_reports(command: argparse.ArgumentParser) -> None:
    for report in ("json", "junit", "html"):
        command.add_argument(f"--{report}", metavar="FILE", type=Path, help=f"write the results as {report}")


def _add_run(command: argparse.ArgumentParser) -> None:
    _add_target(command)
    add = command.add_argument
    add("--level", choices=LEVELS, default="quick", help="default: quick")
    add("-n", dest="workers", metavar="N", type=_workers, default="auto", help="default: the cores, up to 4")
    add("-k", dest="keyword", metavar="EXPR", default="", help="a pytest expression over the tests' ids")
    add("--id", dest="ids", metavar="ID", action="append", default=[], help="an id or pattern, at any level")
    add("--shard", metavar="I/N", type=_shard, default=(1, 1), help="run the I-th of N parts, from 1")
    add("--resume", metavar="FILE", type=Path, help="run what this JSON report has as not_run")
    add(
        "--max-crashes",
        metavar="N",
        type=_count,
        default=20,
        help="crashes and hangs to survive; default: 20",
    )
    add("--gaps", metavar="FILE", type=Path, action="append", default=[], help="more known gaps, in TOML")
    add("--write-gaps", metavar="FILE", type=Path, help="write or update the known gaps from this run")
    _add_reports(command)


def _number(convert: Callable[[str], float], text: str, lowest: float, what: str) -> float:
    try:
        if lowest <= (value := convert(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected {what}, not {text!r}")


def _count(text: str) -> int:
    return int(_number(int, text, 0, "a whole number"))


def _seconds(text: str) -> float:
    return min(_number(float, text, 0.001, "a positive number of seconds"), 1e6)


def _workers(text: str) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if text == "auto":
        return min(cores, _MAX_DEFAULT_WORKERS)
    if _count(text) > (most := max(_MAX_WORKERS, 2 * cores)):
        raise argparse.ArgumentTypeError(f"expected at most {most} workers on {cores} cores, not {text!r}")
    return max(_count(text), 1)  # even for 0 there is a worker, so that a crash does not end the controller


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, such as 1/4, not {text!r}")
    return int(found[1]), int(found[2])
