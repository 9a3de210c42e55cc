"""The command line."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType

from harness._errors import NEEDS_EXTRA, HarnessError
from harness._ranks.watchdog import DEFAULT_LIMIT
from harness._report.results import Run
from harness._run.options import Options

_NEEDED = ("pytest", "xdist", "expecttest", "faker")
_MAX_DEFAULT_WORKERS = 4  # each holds a context on the device


def main(argv: Sequence[str] | None = None) -> int:
    """0 if nothing unexpected happened, 1 if something did, and 2 for a wrong call."""
    arguments = _parser().parse_args(argv)
    try:
        return 0 if _run(arguments).succeeded else 1
    except HarnessError as error:
        print(f"harness: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("harness: interrupted", file=sys.stderr)
        return 1


def _run(arguments: argparse.Namespace) -> Run:
    if missing := [module for module in _NEEDED if importlib.util.find_spec(module) is None]:
        raise HarnessError(NEEDS_EXTRA.format(missing[0]))

    from harness._report import gap_file, junit, page, results, terminal
    from harness._run import controller

    wanted = {
        results.to_json: arguments.json,
        junit.to_junit: arguments.junit,
        page.to_html: arguments.html,
        gap_file.to_gaps: arguments.write_gaps,
    }
    reports = {render: path for render, path in wanted.items() if path}
    for path in reports.values():
        _check_writable(path)

    bar = terminal.ProgressBar(sys.stderr)
    try:
        with _handling(signal.SIGTERM, signal.default_int_handler):  # as at a CI job's time limit
            run = controller.run(_options(arguments), bar)
    finally:
        bar.close()
    if not run.results:  # then nothing is known of the earlier gaps, which must not be lost
        reports.pop(gap_file.to_gaps, None)
    try:
        with _handling(signal.SIGINT, signal.SIG_IGN):  # a second Ctrl-C must not cut a report short
            for render, path in reports.items():
                _write(path, render(run))
    finally:
        _print(terminal.to_text(run))
    return run


@contextlib.contextmanager
def _handling(
    number: int, handler: Callable[[int, FrameType | None], object] | signal.Handlers
) -> Iterator[None]:
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as with `| head`; Python would try again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _options(arguments: argparse.Namespace) -> Options:
    gap_files = [*arguments.gaps, *filter(None, [arguments.write_gaps])]
    return Options(
        target=arguments.target,
        level=arguments.level,
        workers=arguments.workers,
        keyword=arguments.keyword,
        ids=tuple(arguments.ids),
        shard=arguments.shard,
        timeout=arguments.timeout,
        max_crashes=arguments.max_crashes,
        gap_files=tuple(map(str, gap_files)),
        rewriting_gaps=arguments.write_gaps is not None,
    )


def _check_writable(path: Path) -> None:
    """Refuse a bad path before the run, so that its results are not lost."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise HarnessError(
            f"cannot write {path}: {'it is a directory' if path.is_dir() else 'no permission'}"
        )


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m harness", description="Test a PyTorch device against CPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("run", help="run the suites on a device").add_argument
    add(
        "target",
        metavar="TARGET",
        help="module:Class, file.py:Class, or a registered name such as cpu or hpu",
    )
    add("--level", choices=["quick", "full"], default="quick", help="default: quick")
    add("-n", dest="workers", metavar="N", type=_workers, default="auto", help="default: the cores, up to 4")
    add("-k", dest="keyword", metavar="EXPR", default="", help="a pytest expression over the tests' ids")
    add("--id", dest="ids", metavar="ID", action="append", default=[], help="an id or pattern, at any level")
    add("--shard", metavar="I/N", type=_shard, default=(1, 1), help="run the I-th of N parts, from 1")
    add(
        "--timeout",
        metavar="S",
        type=_seconds,
        default=DEFAULT_LIMIT,
        help="for one test; default: %(default)g",
    )
    add(
        "--max-crashes",
        metavar="N",
        type=_count,
        default=20,
        help="crashes and hangs to survive; default: 20",
    )
    add("--gaps", metavar="FILE", type=Path, action="append", default=[], help="more known gaps, in TOML")
    add("--write-gaps", metavar="FILE", type=Path, help="write or update the known gaps from this run")
    for report in ("json", "junit", "html"):
        add(f"--{report}", metavar="FILE", type=Path, help=f"write the results as {report}")
    return parser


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
    # Even for 0 there is one worker, so that a crash does not end the controller.
    return min(cores, _MAX_DEFAULT_WORKERS) if text == "auto" else max(_count(text), 1)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, such as 1/4, not {text!r}")
    return int(found[1]), int(found[2])
