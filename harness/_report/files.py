"""Writing reports so that no mistyped path or failed write costs a file or a run's results."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness._errors import HarnessError, headline
from harness._report import gap_file, junit, page, results
from harness._report.results import Run

_HEAD = 1 << 16  # bytes


class Output(NamedTuple):
    option: str
    path: Path

    def render(self, run: Run) -> str:
        if self.option == "--write-gaps":
            return gap_file.to_gaps(run, self.path)
        return _REPORTS[self.option].render(run)


class _Kind(NamedTuple):
    render: Callable[[Run], str]
    mark: bytes  # an expression that the beginning of such a report matches, of any release


_REPORTS = {
    "--json": _Kind(
        results.to_json, rb'(?s)\A\W*(?=.*"(?:counts|causes)":)(?=.*"(?:format|ids|known_gap)":)'
    ),
    "--junit": _Kind(junit.to_junit, rb"\A\W*(?:xml[^>]*>\s*<)?testsuite"),
    "--html": _Kind(page.to_html, rb"<title>Conformance report</title>"),
}


def check(outputs: Sequence[Output], inputs: Sequence[Path] = ()) -> None:
    """Refuse a bad path before the run."""
    taken = {os.path.realpath(path): "an input of this command" for path in inputs}
    for option, path in outputs:
        try:
            if path.is_dir():
                raise HarnessError(f"cannot write {path}: it is a directory")
            if not is_replaceable(path):
                continue
            if option in _REPORTS and (holder := taken.get(os.path.realpath(path))):
                raise HarnessError(f"cannot write {path} for {option}: it is {holder}")
            taken[os.path.realpath(path)] = f"also given to {option}"
            if option in _REPORTS and path.exists() and not _may_replace(path, _REPORTS[option]):
                raise HarnessError(
                    f"cannot write {path}: it holds something other than a report of {option}. "
                    "Remove it, or give another path."
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=path.resolve().parent):
                if path.exists() and not os.access(path, os.W_OK):
                    raise HarnessError(f"cannot write {path}: no permission")
        except (OSError, RuntimeError) as error:  # the latter for a loop of links
            raise HarnessError(f"cannot write {path}: {_why(error)}") from None


def write_all(outputs: Sequence[Output], run: Run) -> list[str]:
    """Write each file that can be written, and say what became of the others."""
    problems = []
    for output in outputs:
        try:
            write_whole(output.path, output.render(run))
        except Exception as error:
            problems.append(f"cannot write {output.path}: {_why(error)}")
    if problems:
        with contextlib.suppress(OSError):
            handle, name = tempfile.mkstemp(prefix="harness-", suffix=".json")
            os.close(handle)
            try:
                write_whole(Path(name), results.to_json(run))
                problems.append(f"the results are kept in {name}, from which `merge` writes any report")
            except OSError:
                os.unlink(name)
    return problems


def is_replaceable(path: Path) -> bool:
    """Whether a new file may take its place. A pipe or a device, such as /dev/stdout, must be written to."""
    stream = re.fullmatch(r"/dev/std\w+|/dev/fd/\d+|/proc/\w+/fd/\d+", str(path))
    return not stream and (path.is_file() or not path.exists())


def write_whole(path: Path, text: str) -> None:
    """Leave the old contents or the new, and never a part. Permissions and symbolic links are kept."""
    data = text.encode(errors="backslashreplace")
    if not is_replaceable(path):
        with path.open("ab") as stream:
            stream.write(data)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".harness-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # a network file system reports a full disk only now
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _may_replace(path: Path, kind: _Kind) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    return not head.strip() or re.search(kind.mark, head) is not None


def _why(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else headline(error)
