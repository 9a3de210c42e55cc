"""The commands."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from harness._errors import NEEDS_EXTRA, HarnessError, headline
from harness._report import changes, combine, op_coverage, stored, terminal
from harness._report.results import Result, Run, to_json
from harness._run import child
from harness._run.arguments import parser
from harness._run.options import Options

if TYPE_CHECKING:
    from harness._report.files import Output

_NEEDED = ("pytest", "xdist", "expecttest", "faker", "tomlkit", "tqdm")
_SAVE_EVERY = 60.0  # seconds


def main(argv: Sequence[str] | None = None) -> int:
    """0 if nothing unexpected happened, 1 if something did, and 2 for a wrong call."""
    arguments = parser().parse_args(argv)
    commands = {"run": _run, "merge": _merge, "compare": _compare, "repro": _repro, "coverage": _coverage}
    try:
        if missing := [module for module in _NEEDED if importlib.util.find_spec(module) is None]:
            raise HarnessError(NEEDS_EXTRA.format(missing[0]))
        with _interrupts(signal.default_int_handler):
            return commands[arguments.command](arguments)
    except HarnessError as error:
        _complain(str(error))
        return 2
    except KeyboardInterrupt:
        _complain("interrupted")
        return 1


def _run(arguments: argparse.Namespace) -> int:
    earlier = _to_resume(arguments) if arguments.resume else None
    outputs = _checked_outputs(arguments, arguments.gaps)
    if earlier is None:
        run = _tested(arguments, None)
    elif arguments.write_gaps or any(result.outcome == "not_run" for result in earlier.results):
        run = combine.resumed(earlier, _tested(arguments, earlier))
    else:
        run = earlier
    if not run.results or not run.gaps_are_known:  # then the earlier gaps would be lost
        outputs = [output for output in outputs if output.path is not arguments.write_gaps]
    if arguments.html and run.results and not run.stopped and not run.coverage and run is not earlier:
        _save(arguments.json, run)
        try:
            run.coverage = child.coverage(arguments.target, arguments.timeout, thorough=False)
        except (Exception, KeyboardInterrupt) as error:
            _complain(f"the HTML report will lack the coverage of ops: {headline(error)}")
    return _publish(outputs, run)


def _to_resume(arguments: argparse.Namespace) -> Run:
    earlier = stored.read(arguments.resume)
    stored.require_alike(arguments.resume, earlier, arguments.target, arguments.level, "this run")
    if not earlier.results:
        raise HarnessError(f"{arguments.resume} lists no test, so there is nothing to resume")
    return earlier


def _tested(arguments: argparse.Namespace, earlier: Run | None) -> Run:
    from harness._report.progress import ProgressBar
    from harness._run import controller

    bar, saved = ProgressBar(sys.stderr), time.monotonic()

    def progress(run: Run, result: Result | None) -> None:
        nonlocal saved
        bar(run, result)
        if arguments.json and time.monotonic() - saved > _SAVE_EVERY:
            so_far = Run(run.about, run.results, stopped="this report was saved while the run went on")
            _save(arguments.json, combine.resumed(earlier, so_far) if earlier else so_far)
            saved = time.monotonic()

    with contextlib.closing(bar):
        return controller.run(_options(arguments, earlier), progress)


def _save(path: Path | None, run: Run) -> None:
    """Keep the results so far, for `--resume` after a kill. The last write says if the path has gone bad."""
    from harness._report import files

    with contextlib.suppress(OSError):
        if path and files.is_replaceable(path):
            files.write_whole(path, to_json(run))


def _options(arguments: argparse.Namespace, earlier: Run | None) -> Options:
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
        only=tuple(each.id for each in earlier.results if each.outcome == "not_run") if earlier else None,
    )


def _merge(arguments: argparse.Namespace) -> int:
    run = combine.merged([(path, stored.read(path)) for path in arguments.reports])
    return _publish(_checked_outputs(arguments, arguments.reports), run)


def _compare(arguments: argparse.Namespace) -> int:
    old, new = stored.read(arguments.old), stored.read(arguments.new)
    stored.require_alike(arguments.new, new, old.about["target"], old.about["level"], arguments.old)
    found = changes.between(old, new)
    _print(changes.to_text(found))
    return 1 if found.broke else 0


def _repro(arguments: argparse.Namespace) -> int:
    script, remark = child.repro(
        arguments.target, arguments.id, arguments.level, arguments.form, arguments.timeout
    )
    if script:
        _print(script)
    if remark:
        _complain(remark)
    return 1 if remark else 0


def _coverage(arguments: argparse.Namespace) -> int:
    _print(op_coverage.to_text(child.coverage(arguments.target, arguments.timeout, thorough=True)))
    return 0


def _checked_outputs(arguments: argparse.Namespace, inputs: Sequence[Path]) -> list[Output]:
    from harness._report import files

    paths = {"--write-gaps": getattr(arguments, "write_gaps", None)}
    paths |= {f"--{name}": getattr(arguments, name) for name in ("json", "junit", "html")}
    outputs = [files.Output(option, path) for option, path in paths.items() if path]
    files.check(outputs, inputs)
    return outputs


def _publish(outputs: Sequence[Output], run: Run) -> int:
    from harness._report import files

    with _interrupts(signal.SIG_IGN):  # a second Ctrl-C must not cost the reports
        problems = files.write_all(outputs, run)
    try:
        _print(terminal.to_text(run))
    finally:
        for problem in problems:
            _complain(problem)
    return 2 if problems else 0 if run.succeeded else 1


@contextlib.contextmanager
def _interrupts(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> Iterator[None]:
    """Handle Ctrl-C, a CI job's time limit and a lost terminal alike. Under nohup, the last stays ignored."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    earlier = {
        each: signal.signal(each, handler) for each in numbers if signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, was in earlier.items():
            signal.signal(number, was)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again at exit
        if not isinstance(error, BrokenPipeError):  # as with `| head`
            raise HarnessError(f"cannot write the output: {error.strerror}") from None


def _complain(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"harness: {terminal.printable(text)}", file=sys.stderr)
